"""`onceward config`: making a change, and waiting for it."""

import contextlib
import getpass
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import msgspec
import typer
from rich import progress as bars
from rich.console import Console

from onceward.cli import config_views as views
from onceward.cli.options import fail
from onceward.cli.printing import print_json
from onceward.config.access import Access
from onceward.config.answers import Outcome, Promote, Publish, RollBack
from onceward.config.publishing import checks, waiting
from onceward.config.publishing.client import Client
from onceward.config.publishing.sources import Sources
from onceward.errors import CenterUnavailable, InvalidConfig
from onceward.keys.identity import readable

_MAX_MESSAGE = 1000


def client(center: str | None) -> Client:
    return Client(Access(center, None))


def remark(text: str) -> str:
    if len(text) > _MAX_MESSAGE:
        raise InvalidConfig(f"the message is over {_MAX_MESSAGE:,} characters long")
    return os.fsencode(text).decode(errors="replace")


def gather(paths: Sequence[Path], *, check: bool, follow_links: bool) -> dict[str, bytes]:
    try:
        sources = Sources(paths, follow_links=follow_links)
        if check:
            checks.check(sources.files, sources.origins)
    except InvalidConfig as error:
        raise InvalidConfig(readable(os.fsencode(str(error)))) from None
    for path in sources.left_out:
        typer.echo(f"Left out {readable(os.fsencode(path))}", err=True)
    return sources.files


def change(
    center: str | None,
    name: str,
    order: Publish | RollBack | Promote,
    patience: float | None,
    *,
    as_json: bool,
) -> None:
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        order.author = remark(f"{getpass.getuser()}@{socket.gethostname()}")
    with client(center) as asking:
        try:
            outcome = asking.change(name, order)
        except CenterUnavailable as error:
            fail(f"{error}. If the request got through, `onceward config history` shows it")
        if not as_json:
            views.outcome(outcome, order)
        progress = failure = None
        try:
            if patience is not None:
                progress = _watch(asking, outcome, patience)
                failure = progress.failure
        except CenterUnavailable as error:
            failure = str(error)
    if as_json:
        waited = {"error": failure, "status": progress and progress.status}
        said = msgspec.structs.asdict(outcome) | ({} if patience is None else waited)
        print_json(msgspec.to_builtins(said))
    elif progress:
        views.result(progress)
    if failure:
        fail(f"version {outcome.version} of {name} is published, but not confirmed: {failure}")


def _watch(asking: Client, outcome: Outcome, patience: float) -> waiting.Progress:
    console = Console(stderr=True)
    columns = "Applied", bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn()
    with bars.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)

        def show(progress: waiting.Progress) -> None:
            bar.update(task, total=progress.online or None, completed=progress.applied)

        return waiting.watch(asking, outcome.name, outcome.version, patience, show)
