"""What `onceward config` does and prints. It is imported only when such a command runs."""

import contextlib
import getpass
import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec
import typer
from rich import progress as bars
from rich.console import Console

from onceward.cli.options import fail
from onceward.cli.printing import counted, print_json, print_rows, short_span
from onceward.config.access import Access
from onceward.config.answers import (
    STATES,
    Canary,
    ChangeResult,
    Command,
    ConfigSummary,
    Diff,
    HistoryEntry,
    NodeStatus,
    Promote,
    Publish,
    RollBack,
    Status,
    visible,
)
from onceward.config.publishing import waiting
from onceward.config.publishing.client import AdminClient
from onceward.config.publishing.waiting import Progress
from onceward.errors import CenterUnavailable, InvalidConfig
from onceward.runtime import hints

T = TypeVar("T")

_MAX_MESSAGE_LENGTH = 1000

_COLOURS = {"rejected": "red", "pending": "yellow", "offline": "bright_black"}
_MARKS = {"+": "green", "-": "red", "@": "cyan"}
_WORST_FIRST = ("rejected", "pending", "offline", "applied")
_MAX_LISTED_APPLIED = 50


def client(center: str | None) -> AdminClient:
    return AdminClient(Access(center, None))


def history_text(text: str) -> str:
    """Return a command-line argument as valid text for the history."""
    if len(text) > _MAX_MESSAGE_LENGTH:
        raise InvalidConfig(f"the message is over {_MAX_MESSAGE_LENGTH:,} characters long")
    return os.fsencode(text).decode(errors="replace")


def change(
    center: str | None,
    name: str,
    command: Publish | RollBack | Promote,
    wait_timeout: float | None,
    *,
    as_json: bool,
) -> None:
    """Send a change, print its result, and wait for the nodes unless `wait_timeout` is None."""
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        command.author = history_text(f"{getpass.getuser()}@{socket.gethostname()}")
    with client(center) as admin:
        try:
            result = admin.change(name, command)
        except CenterUnavailable as error:
            history = hints.command("config history")
            fail(f"{error}. If the request got through, {history} shows it")
        if not as_json:
            _print_result(result, command)
        progress = failure = None
        try:
            if wait_timeout is not None:
                progress = _watch(admin, result, wait_timeout)
                failure = progress.failure
        except CenterUnavailable as error:
            failure = str(error)
    if as_json:
        waited = {"error": failure, "status": progress and progress.status}
        fields = msgspec.structs.asdict(result) | ({} if wait_timeout is None else waited)
        print_json(msgspec.to_builtins(fields))
    elif progress:
        _print_progress(progress)
    if failure:
        fail(f"version {result.version} of {name} is published, but not confirmed: {failure}")


def _watch(admin: AdminClient, result: ChangeResult, wait_timeout: float) -> Progress:
    console = Console(stderr=True)
    columns = "Applied", bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn()
    with bars.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)

        def show(progress: Progress) -> None:
            bar.update(task, total=progress.online or None, completed=progress.applied)

        return waiting.watch(admin, result.name, result.version, wait_timeout, show)


def show(answer: T, view: Callable[[T], None], *, as_json: bool) -> None:
    print_json(msgspec.to_builtins(answer)) if as_json else view(answer)


def _print_result(result: ChangeResult, command: Command) -> None:
    version = f"version {result.version} of {result.name}"
    if isinstance(command, Promote):
        text = (
            f"Promoted {version}." if result.changed else f"There is no canary: {version} is out."
        )
    elif not result.changed:
        text = f"Unchanged files: they are {version}. Any node that rejected it tries again."
    else:
        copy = f", a copy of version {result.copy_of}" if result.copy_of else ""
        text = f"Published {version}{copy}."
    typer.echo(text)
    if result.canaries:
        share = counted(result.canaries, "node")
        promote = hints.command("config promote")
        typer.echo(f"It is a canary on {share}; {promote} sends it to the rest.")


def _print_progress(progress: Progress) -> None:
    offline = progress.nodes("offline")
    if not progress.failure:
        typer.secho(f"Applied on {counted(progress.online, 'node')}.", fg="green")
        if offline:
            typer.echo(f"{counted(len(offline), 'offline node')} will get it on returning.")
    elif behind := progress.nodes("rejected", "pending", "offline"):
        _print_nodes(behind)


def print_status(status: Status, everything: bool) -> None:
    typer.secho(
        f"{status.name}: " + (f"version {status.version}" if status.version else "no version yet")
    )
    if status.canary:
        typer.echo(
            f"Canary: {_canary(status.canary)}. The rest get version {status.stable_version}."
        )
    typer.echo(", ".join(f"{count} {state}" for state, count in status.counts.items()))
    lists_all = everything or status.counts["applied"] <= _MAX_LISTED_APPLIED
    if listed := [node for node in status.nodes if lists_all or node.state != "applied"]:
        typer.echo()
        _print_nodes(listed)
    if not lists_all:
        typer.echo("\n--all lists the applied nodes too.")
    if status.events:
        typer.echo()
        rows = [(event["at"][:19], event["type"], event["message"]) for event in status.events[:10]]
        print_rows(("WHEN (UTC)", "EVENT", ""), rows)


def print_configs(summaries: list[ConfigSummary]) -> None:
    rows = [
        (each.name, str(each.version), *(str(each.counts[s]) for s in STATES), _canary(each.canary))
        for each in summaries
    ]
    head = ("CONFIG", "VERSION", *map(str.upper, STATES), "CANARY")
    print_rows(head, rows) if rows else typer.echo("There are no configs yet.")


def print_history(entries: list[HistoryEntry]) -> None:
    rows = [
        (
            *(str(each.version), each.published_at[:19], each.hash[:12], str(each.files)),
            *(f"{each.size:,}", each.author, each.note),
        )
        for each in entries
    ]
    print_rows(("VERSION", "PUBLISHED (UTC)", "HASH", "FILES", "BYTES", "BY", "NOTE"), rows)


def print_diff(diff: Diff) -> None:
    if not diff.files:
        typer.echo(f"Versions {diff.old} and {diff.new} are the same.", err=True)
    for file in diff.files:
        old = "/dev/null" if file.change == "added" else f"{diff.old}/{file.path}"
        new = "/dev/null" if file.change == "deleted" else f"{diff.new}/{file.path}"
        if file.omitted:
            kind = "Binary files" if file.omitted == "binary" else "Too large to show: files"
            typer.secho(visible(f"{kind} {old} and {new} differ"), bold=True)
            continue
        typer.secho(f"--- {visible(old)}\n+++ {visible(new)}", bold=True)
        for line in file.lines:
            typer.secho(visible(line), fg=_MARKS.get(line[0]))


def print_forgotten(nodes: list[str]) -> None:
    typer.echo(f"Forgot {counted(len(nodes), 'node')}.")


def _canary(canary: Canary | None) -> str:
    if not canary:
        return ""
    why = f" ({canary.reason})" if canary.reason else ""
    return f"{canary.state} on {counted(canary.nodes, 'node')}{why}"


def _print_nodes(nodes: Sequence[NodeStatus]) -> None:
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


def _note(node: NodeStatus) -> str:
    is_offline = node.state == "offline"
    seen = f"last seen {short_span(max(time.time() - node.seen_at, 0))} ago" if is_offline else None
    return ", ".join(filter(None, ("canary" if node.canary else None, seen, node.error)))
