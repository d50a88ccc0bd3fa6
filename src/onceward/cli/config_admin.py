"""What `onceward config` does and prints. It is imported only when such a command runs."""

import contextlib
import getpass
import os
import socket
import sys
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
    ChangeResult,
    Command,
    ConfigSummary,
    Diff,
    FileDiff,
    HistoryEntry,
    NodeStatus,
    Promote,
    Publish,
    Purge,
    PurgeResult,
    RollBack,
    Status,
    visible,
)
from onceward.config.center import diffs
from onceward.config.publishing import waiting
from onceward.config.publishing.client import AdminClient
from onceward.config.publishing.waiting import Progress, Withdrawal
from onceward.errors import CenterUnavailable, InvalidConfig
from onceward.runtime import hints

T = TypeVar("T")

_MAX_MESSAGE_LENGTH = 1000

_COLOURS = {"rejected": "red", "unhealthy": "red", "pending": "yellow", "offline": "bright_black"}
_MARKS = {"+": "green", "-": "red", "@": "cyan"}
_WORST_FIRST = ("rejected", "unhealthy", "pending", "offline", "applied")
_MAX_LISTED_APPLIED = 50
_MAX_LISTED_PATHS = 20


def client(center: str | None) -> AdminClient:
    return AdminClient(Access(center, None))


def history_text(text: str) -> str:
    """Return a command-line argument as valid text for the history."""
    if len(text) > _MAX_MESSAGE_LENGTH:
        raise InvalidConfig(f"the message is over {_MAX_MESSAGE_LENGTH:,} characters long")
    return os.fsencode(text).decode(errors="replace")


def _sign(command: Command) -> None:
    """Name the author. The center puts a named token's name in its place."""
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        command.author = history_text(f"{getpass.getuser()}@{socket.gethostname()}")


def change(
    center: str | None,
    name: str,
    command: Publish | RollBack | Promote,
    *,
    wait: bool,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Send a change, print its result, and wait for the nodes if that is asked for."""
    _sign(command)
    with client(center) as admin:
        try:
            result = admin.change(name, command)
        except CenterUnavailable as error:
            history = hints.command("config history")
            fail(f"{error}. If the request got through, {history} shows it")
        if not as_json:
            _print_result(result, command)
        progress = failure = None
        outcome = f"is {'rolled back' if result.withdrawn else 'published'}, but not confirmed"
        try:
            if wait:
                progress = _watch(admin, result, timeout, is_going_back=result.withdrawn)
                failure = progress.failure
            if progress and progress.was_rolled_back and not result.withdrawn:
                outcome, progress = "failed", _watch(admin, result, timeout, is_going_back=True)
        except CenterUnavailable as error:
            failure = failure or str(error)
    if as_json:
        waited = {"error": failure, "status": progress and progress.status}
        print_json(msgspec.to_builtins(msgspec.structs.asdict(result) | (waited if wait else {})))
    elif progress:
        _print_progress(progress)
    if failure:
        fail(f"version {result.version} of {name} {outcome}: {failure}")


def _watch(
    admin: AdminClient, result: ChangeResult, timeout: float | None, *, is_going_back: bool
) -> Progress:
    """Wait with a bar on a terminal, and print a line at each move of a staged rollout."""
    console, moves = Console(stderr=True, markup=False, highlight=False, soft_wrap=True), set()
    columns = (
        "{task.description}",
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Applied", total=None)

        def show(progress: Progress) -> None:
            label, rollout = "Going back" if is_going_back else "Applied", progress.rollout
            if rollout and rollout.is_running:
                label = (
                    f"Baking, {rollout.bake_left:.0f} s left"
                    if rollout.state == "baking"
                    else label
                )
                if (move := (rollout.stage, rollout.state)) not in moves:
                    moves.add(move)
                    console.print(rollout.progress.capitalize())
            bar.update(
                task, description=label, total=progress.online or None, completed=progress.applied
            )

        def read(status: Status) -> Progress:
            version = result.version
            return (
                Withdrawal(status, version, result.where)
                if is_going_back
                else Progress(status, version)
            )

        return waiting.watch(admin, result.name, read, timeout, show)


def purge(center: str | None, name: str, version: int, *, ask: bool, as_json: bool) -> None:
    _sign(command := Purge(version=version))
    with client(center) as admin:
        if ask:
            plan = admin.purge(name, Purge(version=version, dry_run=True))
            typer.echo(f"Only in this version: {_some(plan.erased) or 'no file'}", err=True)
            typer.confirm(f"Erase version {version} of {name} for good?", abort=True, err=True)
        show(admin.purge(name, command), _print_purged, as_json=as_json)


def show(answer: T, view: Callable[[T], None], *, as_json: bool) -> None:
    print_json(msgspec.to_builtins(answer)) if as_json else view(answer)


def _print_result(result: ChangeResult, command: Command) -> None:
    version = f"version {result.version} of {result.name}"
    if isinstance(command, Promote):
        text = (
            f"Promoted {version}." if result.changed else f"There is no canary: {version} is out."
        )
    elif result.withdrawn and not result.changed:
        text = f"Nothing to do: {version} was rolled back already. To go further, name a version."
    elif result.withdrawn:
        text = f"Rolled back {version}. Its nodes are due the last good version for their labels."
    elif not result.changed:
        retry = "" if result.staged else " Any node that rejected it tries again."
        text = f"Unchanged files: they are {version}.{retry}"
    else:
        copy = f", a copy of version {result.copy_of}" if result.copy_of else ""
        text = f"Published {version}{copy}."
    typer.echo(text)
    _print_paths(result)
    if result.matches is not None:
        nodes = f"{counted(result.matches, 'node')} so far"
        typer.secho(f"It is for {result.where}: {nodes}.", fg=None if result.matches else "yellow")
    if result.staged:
        typer.echo(f"It rolls out in stages, and is on {counted(result.canaries, 'node')} now.")
    elif result.canaries:
        share = counted(result.canaries, "node")
        promote = hints.command("config promote")
        typer.echo(f"It is a canary on {share}; {promote} sends it to the rest.")


def _print_paths(result: ChangeResult) -> None:
    for verb, paths, colour in (
        ("adds", result.added, "green"),
        ("changes", result.modified, "yellow"),
        ("deletes", result.deleted, "red"),
    ):
        for path in paths[:_MAX_LISTED_PATHS]:
            typer.secho(f"  {verb:<8}{visible(path)}", fg=colour)
        if rest := paths[_MAX_LISTED_PATHS:]:
            typer.secho(f"  {verb:<8}{len(rest):,} more, which --json lists", fg=colour)


def _print_purged(result: PurgeResult) -> None:
    version = f"version {result.version} of {result.name}"
    typer.echo(f"Purged {version}." if result.changed else f"There is nothing left of {version}.")
    if result.erased:
        typer.echo(f"Erased: {_some(result.erased)}")
    for shared in result.shared:
        holders = "version" + "s" * (len(shared.versions) > 1)
        numbers = ", ".join(map(str, shared.versions))
        typer.secho(f"Still in {holders} {numbers}: {_some(shared.paths)}", fg="yellow")
    if result.running:
        typer.secho(f"Still on the nodes that run it: {_some(result.running)}", fg="yellow")


def _some(names: Sequence[str]) -> str:
    rest = len(names[_MAX_LISTED_PATHS:])
    return visible(", ".join(names[:_MAX_LISTED_PATHS])) + (f" and {rest:,} more" if rest else "")


def _print_progress(progress: Progress) -> None:
    if not progress.failure:
        done, later = f"Applied on {counted(progress.online, 'node')}.", "get it"
        if isinstance(progress, Withdrawal):
            done, later = "Every online node is back on a good version.", "go back"
        typer.secho(done, fg="green")
        if offline := progress.count("offline"):
            typer.echo(f"{counted(offline, 'offline node')} will {later} on returning.")
    elif behind := progress.nodes(*_WORST_FIRST[:-1]):
        _print_nodes(behind)


def print_status(status: Status, everything: bool) -> None:
    typer.secho(
        f"{status.name}: " + (f"version {status.version}" if status.version else "no version yet")
    )
    if status.canary:
        typer.echo(f"Canary: {_trial(status)}.")
    elif status.rollout and status.rollout.state != "done":
        typer.echo(f"Rollout: {_trial(status)}.")
    if [(due.version, due.where) for due in status.due] not in ([], [(status.version, "")]):
        for due in status.due:
            nodes = counted(sum(due.counts.values()), "node")
            typer.echo(
                f"Version {due.version} is due on {nodes}{due.where and f' with {due.where}'}."
            )
    typer.echo(", ".join(f"{status.counts[state]} {state}" for state in _states_of([status])))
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
    states = _states_of(summaries)
    rows = [
        (each.name, str(each.version), *(str(each.counts[s]) for s in states), _trial(each))
        for each in summaries
    ]
    head = ("CONFIG", "VERSION", *map(str.upper, states), "ROLLOUT")
    print_rows(head, rows) if rows else typer.echo("There are no configs yet.")


def _states_of(configs: Sequence[Status | ConfigSummary]) -> list[str]:
    """Return the states to show. A fleet with no health check has no use for `unhealthy`."""
    is_shown = any(each.counts.get("unhealthy") for each in configs)
    return [state for state in STATES if is_shown or state != "unhealthy"]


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
        if file.note:
            path = old if file.change == "deleted" else new
            typer.secho(visible(f"{file.change.capitalize()} {path}: {file.note}"), bold=True)
        if file.omitted:
            kind = "Binary files" if file.omitted == "binary" else "Too large to show: files"
            typer.secho(visible(f"{kind} {old} and {new} differ"), bold=True)
        elif file.lines or not file.note:
            typer.secho(f"--- {visible(old)}\n+++ {visible(new)}", bold=True)
            _print_lines(file)


def _print_lines(file: FileDiff) -> None:
    """Mark the changes and shorten long lines on a terminal. Elsewhere, `patch` may read them."""
    is_terminal = sys.stdout.isatty()
    for index, line in enumerate(file.lines):
        colour = _MARKS.get(line[0])
        styled = (
            typer.style(visible(text), fg=colour, reverse=kind == "marked", dim=kind == "gap")
            for kind, text in diffs.pieces(file, index)
        )
        typer.echo("".join(styled) if is_terminal else visible(line))


def print_forgotten(nodes: list[str]) -> None:
    typer.echo(f"Forgot {counted(len(nodes), 'node')}.")


def _trial(config: Status | ConfigSummary) -> str:
    """Return how a config's canary or staged rollout stands."""
    if not (canary := config.canary):
        return config.rollout.progress if config.rollout and config.rollout.state != "done" else ""
    why = f" ({canary.reason})" if canary.reason else ""
    return f"{canary.state} on {counted(canary.nodes, 'node')}{why}"


def _print_nodes(nodes: Sequence[NodeStatus]) -> None:
    has_labels = any(node.labels for node in nodes)
    rows = [
        (
            node.node,
            node.state,
            str(node.ack_version or "-"),
            str(node.due_version or "-"),
            *[",".join(f"{key}={value}" for key, value in node.labels.items())] * has_labels,
            _note(node),
        )
        for node in sorted(nodes, key=lambda node: _WORST_FIRST.index(node.state))
    ]
    head = ("NODE", "STATE", "RUNS", "DUE", *["LABELS"] * has_labels, "NOTE")
    print_rows(head, rows, lambda row: _COLOURS.get(row[1]))


def _note(node: NodeStatus) -> str:
    is_offline = node.state == "offline"
    seen = f"last seen {short_span(max(time.time() - node.seen_at, 0))} ago" if is_offline else None
    return ", ".join(filter(None, ("canary" if node.canary else None, seen, node.error)))
