"""`onceward config`: what it prints."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec
import typer

from onceward.cli.printing import counted, print_json, print_rows, short_span
from onceward.config.answers import (
    STATES,
    Canary,
    Diff,
    Entry,
    Node,
    Order,
    Outcome,
    Promote,
    Status,
    Summary,
    visible,
)
from onceward.config.publishing.waiting import Progress

T = TypeVar("T")

_COLOURS = {"rejected": "red", "pending": "yellow", "offline": "bright_black"}
_MARKS = {"+": "green", "-": "red", "@": "cyan"}
_WORST_FIRST = ("rejected", "pending", "offline", "applied")
_MAX_APPLIED = 50


def show(answer: T, view: Callable[[T], None], *, as_json: bool) -> None:
    print_json(msgspec.to_builtins(answer)) if as_json else view(answer)


def outcome(its: Outcome, order: Order) -> None:
    version = f"version {its.version} of {its.name}"
    if isinstance(order, Promote):
        said = f"Promoted {version}." if its.changed else f"There is no canary: {version} is out."
    elif not its.changed:
        said = f"Unchanged files: they are {version}. Any node that rejected it tries again."
    else:
        said = f"Published {version}{f', a copy of version {its.copy_of}' if its.copy_of else ''}."
    typer.echo(said)
    if its.canaries:
        share = counted(its.canaries, "node")
        typer.echo(f"It is a canary on {share}; `onceward config promote` sends it to the rest.")


def result(progress: Progress) -> None:
    offline = progress.nodes("offline")
    if not progress.failure:
        typer.secho(f"Applied on {counted(progress.online, 'node')}.", fg="green")
        if offline:
            typer.echo(f"{counted(len(offline), 'offline node')} will get it on returning.")
    elif behind := progress.nodes("rejected", "pending", "offline"):
        _nodes(behind)


def status(its: Status, everything: bool) -> None:
    typer.secho(f"{its.name}: " + (f"version {its.version}" if its.version else "no version yet"))
    if its.canary:
        typer.echo(f"Canary: {_canary(its.canary)}. The rest get version {its.stable_version}.")
    typer.echo(", ".join(f"{count} {state}" for state, count in its.counts.items()))
    is_short = everything or its.counts["applied"] <= _MAX_APPLIED
    if listed := [node for node in its.nodes if is_short or node.state != "applied"]:
        typer.echo()
        _nodes(listed)
    if not is_short:
        typer.echo("\n--all lists the applied nodes too.")
    if its.events:
        typer.echo()
        rows = [(event["at"][:19], event["type"], event["message"]) for event in its.events[:10]]
        print_rows(("WHEN (UTC)", "EVENT", ""), rows)


def configs(summaries: list[Summary]) -> None:
    rows = [
        (its.name, str(its.version), *(str(its.counts[s]) for s in STATES), _canary(its.canary))
        for its in summaries
    ]
    head = ("CONFIG", "VERSION", *map(str.upper, STATES), "CANARY")
    print_rows(head, rows) if rows else typer.echo("There are no configs yet.")


def history(entries: list[Entry]) -> None:
    rows = [
        (
            *(str(its.version), its.published_at[:19], its.hash[:12], str(its.files)),
            *(f"{its.size:,}", its.author, its.note),
        )
        for its in entries
    ]
    print_rows(("VERSION", "PUBLISHED (UTC)", "HASH", "FILES", "BYTES", "BY", "NOTE"), rows)


def diff(its: Diff) -> None:
    if not its.files:
        typer.echo(f"Versions {its.old} and {its.new} are the same.", err=True)
    for file in its.files:
        old = "/dev/null" if file.change == "added" else f"{its.old}/{file.path}"
        new = "/dev/null" if file.change == "deleted" else f"{its.new}/{file.path}"
        if file.omitted:
            kind = "Binary files" if file.omitted == "binary" else "Too large to show: files"
            typer.secho(visible(f"{kind} {old} and {new} differ"), bold=True)
            continue
        typer.secho(f"--- {visible(old)}\n+++ {visible(new)}", bold=True)
        for line in file.lines:
            typer.secho(visible(line), fg=_MARKS.get(line[0]))


def forgotten(nodes: list[str]) -> None:
    typer.echo(f"Forgot {counted(len(nodes), 'node')}.")


def _canary(canary: Canary | None) -> str:
    if not canary:
        return ""
    why = f" ({canary.reason})" if canary.reason else ""
    return f"{canary.state} on {counted(canary.nodes, 'node')}{why}"


def _nodes(nodes: Sequence[Node]) -> None:
    rows = [
        (
            node.node,
            node.state,
            str(node.ack_version or "-"),
            str(node.due_version or "-"),
            _note(node),
        )
        for node in sorted(nodes, key=lambda node: _WORST_FIRST.index(node.state))
    ]
    print_rows(("NODE", "STATE", "RUNS", "DUE", "NOTE"), rows, lambda row: _COLOURS.get(row[1]))


def _note(node: Node) -> str:
    is_gone = node.state == "offline"
    seen = f"last seen {short_span(max(time.time() - node.seen_at, 0))} ago" if is_gone else None
    return ", ".join(filter(None, ("canary" if node.canary else None, seen, node.error)))
