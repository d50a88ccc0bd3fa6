"""`onceward config`: the subcommands and their options. config_admin.py does the work."""

from pathlib import Path
from typing import Annotated

import typer

from onceward.cli import config_tokens
from onceward.cli.config_files import PublishCommand, read_files
from onceward.cli.options import Center, Json, Yes, option, span

app = typer.Typer(
    help="Publish configs, and see which nodes run them. The token comes from $ONCEWARD_TOKEN.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
app.add_typer(config_tokens.app, name="token")

_MAX_VERSION = 999_999_999
Name = Annotated[str, typer.Argument(help="The config.")]
Expect = Annotated[
    int | None,
    option("VERSION", "Fail unless this is the newest; 0 for none.", min=0, max=_MAX_VERSION),
]
Wait = Annotated[
    bool, typer.Option("--wait", help="Fail unless every online node that is due it applies it.")
]
Timeout = Annotated[
    str | None, option("SPAN", "How long to --wait. [default: 120s, and as long as stages take]")
]
Where = Annotated[
    list[str] | None,
    option("KEY=VALUE", "Only for the nodes that have this label, and each other given."),
]
Message = Annotated[str, typer.Option("--message", "-m", metavar="TEXT", help="For the history.")]


def _seconds(text: str | None, hint: str) -> float | None:
    return None if text is None else span(text, hint).total_seconds()


def _selector(where: list[str]) -> str:
    from onceward.config import labels

    # An unset shell variable must not send a version to every node.
    if not all(where):
        raise typer.BadParameter("it is empty: give KEY=VALUE", param_hint="--where")
    return labels.text_of(labels.parse(",".join(where)))


def _percentage(text: str, hint: str) -> float:
    try:
        if 0 < (percent := float(text.strip().removesuffix("%"))) <= 100:
            return percent
    except ValueError:
        pass
    raise typer.BadParameter("give a percentage over 0, up to 100", param_hint=hint)


@app.command(cls=PublishCommand)
def publish(
    name: Name,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH", help="Files and folders.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Let named files take the place of all the others.")
    ] = False,
    where: Where = None,
    stages: Annotated[
        str | None,
        option("PERCENTS", "Widen by itself, as 1,10,50,100, and roll back if a node fails."),
    ] = None,
    bake: Annotated[
        str | None, option("SPAN", "How long each stage must stay healthy. [default: 60s]")
    ] = None,
    expect: Expect = None,
    canary: Annotated[
        str | None, option("PERCENT", "Send it to this share of the nodes, until promote.")
    ] = None,
    wait: Wait = False,
    timeout: Timeout = None,
    message: Message = "",
    no_check: Annotated[
        list[str] | None,
        typer.Option(
            "--no-check",
            metavar="[=FILE]",
            help="Do not parse this file, folder or glob; may be repeated. Alone, parse no file.",
        ),
    ] = None,
    follow_links: Annotated[
        bool, typer.Option("--follow-links", help="Follow links that lead out of a folder too.")
    ] = False,
    center: Center = None,
    json: Json = False,
) -> None:
    """Make these files the config's next version.

    A folder takes the place of all that it had.
    """
    from onceward.cli import config_admin as admin
    from onceward.config.answers import DEFAULT_BAKE, Publish

    if bake is not None and stages is None:
        raise typer.BadParameter("it goes with --stages, such as 100", param_hint="--bake")
    bake_seconds, wait_seconds = _seconds(bake, "--bake"), _seconds(timeout, "--timeout")
    command = Publish(
        files={},
        expect=expect,
        message=admin.history_text(message),
        where=_selector(where or []),
        canary=None if canary is None else _percentage(canary, "--canary"),
        stages=[] if stages is None else [_percentage(s, "--stages") for s in stages.split(",")],
        bake=DEFAULT_BAKE if bake_seconds is None else bake_seconds,
    )
    sources = read_files(paths, no_check=no_check or (), follow_links=follow_links)
    command.files, command.replace = sources.files, replace or not sources.names_files
    command.executable, command.folders = [*sources.layout.executable], [*sources.layout.folders]
    admin.change(center, name, command, wait=wait, timeout=wait_seconds, as_json=json)


@app.command()
def rollback(
    name: Name,
    version: Annotated[
        int | None,
        typer.Argument(
            help="Which one. [default: the last good one with other files]", min=1, max=_MAX_VERSION
        ),
    ] = None,
    where: Annotated[
        list[str] | None, option("KEY=VALUE", "The nodes to roll back, as publish was given them.")
    ] = None,
    expect: Expect = None,
    wait: Wait = False,
    timeout: Timeout = None,
    message: Message = "",
    center: Center = None,
    json: Json = False,
) -> None:
    """Go back to the last good version, or a given one."""
    from onceward.cli import config_admin as admin
    from onceward.config.answers import RollBack

    command = RollBack(to=version, expect=expect, message=admin.history_text(message))
    command.where = _selector(where) if where else None
    admin.change(
        center, name, command, wait=wait, timeout=_seconds(timeout, "--timeout"), as_json=json
    )


@app.command()
def promote(
    name: Name,
    force: Annotated[
        bool, typer.Option("--force", help="Even if the canary has not passed.")
    ] = False,
    expect: Expect = None,
    wait: Wait = False,
    timeout: Timeout = None,
    center: Center = None,
    json: Json = False,
) -> None:
    """Send the canary's version to the rest of the nodes."""
    from onceward.cli import config_admin as admin
    from onceward.config.answers import Promote

    command = Promote(force=force, expect=expect)
    admin.change(
        center, name, command, wait=wait, timeout=_seconds(timeout, "--timeout"), as_json=json
    )


@app.command()
def purge(
    name: Name,
    version: Annotated[int, typer.Argument(help="The version.", min=1, max=_MAX_VERSION)],
    yes: Yes = False,
    center: Center = None,
    json: Json = False,
) -> None:
    """Erase a version's files for good.

    The nodes delete their old copies too. This needs the admin's token.
    """
    from onceward.cli import config_admin as admin

    admin.purge(center, name, version, ask=not yes, as_json=json)


@app.command()
def status(
    name: Name,
    everything: Annotated[
        bool, typer.Option("--all", help="List the applied nodes, however many.")
    ] = False,
    center: Center = None,
    json: Json = False,
) -> None:
    """Show which version each node runs."""
    from onceward.cli import config_admin as admin

    with admin.client(center) as client:
        admin.show(
            client.status(name), lambda found: admin.print_status(found, everything), as_json=json
        )


@app.command()
def history(
    name: Name,
    limit: Annotated[int, option("N", "How many, from the newest.", min=1, max=10_000)] = 50,
    center: Center = None,
    json: Json = False,
) -> None:
    """List the versions."""
    from onceward.cli import config_admin as admin

    with admin.client(center) as client:
        admin.show(client.history(name, limit), admin.print_history, as_json=json)


@app.command()
def diff(
    name: Name,
    old: Annotated[
        int | None,
        typer.Argument(
            help="From this version. [default: the one before NEW]", min=0, max=_MAX_VERSION
        ),
    ] = None,
    new: Annotated[
        int | None,
        typer.Argument(help="To this one. [default: the newest]", min=1, max=_MAX_VERSION),
    ] = None,
    center: Center = None,
    json: Json = False,
) -> None:
    """Show what changed from one version to another."""
    from onceward.cli import config_admin as admin

    with admin.client(center) as client:
        admin.show(client.diff(name, old, new), admin.print_diff, as_json=json)


@app.command("list")
def list_configs(center: Center = None, json: Json = False) -> None:
    """List the configs."""
    from onceward.cli import config_admin as admin

    with admin.client(center) as client:
        admin.show(client.configs(), admin.print_configs, as_json=json)


@app.command()
def forget(
    name: Name,
    nodes: Annotated[
        list[str] | None,
        typer.Argument(metavar="NODE", help="The nodes, unless --offline-for picks them."),
    ] = None,
    offline_for: Annotated[
        str | None, option("SPAN", "All nodes that have been offline this long, as 30d.")
    ] = None,
    center: Center = None,
    json: Json = False,
) -> None:
    """Take retired nodes out of the status."""
    from onceward.cli import config_admin as admin
    from onceward.config.answers import Forget
    from onceward.config.bundle import check_name

    named = [check_name("a node's name", node) for node in nodes or ()]
    seconds = _seconds(offline_for, "--offline-for")
    with admin.client(center) as client:
        admin.show(client.forget(name, Forget(named, seconds)), admin.print_forgotten, as_json=json)
