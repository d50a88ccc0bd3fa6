"""`onceward keys`: the subcommands and their options. key_admin.py does the work."""

import enum
from typing import TYPE_CHECKING, Annotated

import typer

from onceward.cli.options import Json, Store, Yes, moment, span

if TYPE_CHECKING:
    from onceward.cli.key_admin import KeyAdmin

app = typer.Typer(
    help="Inspect idempotency keys, and settle unknown ones.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


class StateFilter(enum.StrEnum):
    running = enum.auto()
    done = enum.auto()
    unknown = enum.auto()


Key = Annotated[str | None, typer.Argument(help="The key, whole or as `list` prints it.")]
Id = Annotated[str | None, typer.Option("--id", help="The record's id, in place of KEY.")]
Name = Annotated[str | None, typer.Option(help="Only keys of this function or middleware.")]
Error = Annotated[str | None, typer.Option(help="Only unknown keys whose error contains this.")]
Since = Annotated[
    str | None, typer.Option(metavar="WHEN", help="Only keys changed since: 2h, or an ISO time.")
]
Force = Annotated[bool, typer.Option("--force", help="Even if the key is running or done.")]


def _admin(store: str | None, as_json: bool) -> "KeyAdmin":
    from onceward.cli.key_admin import KeyAdmin

    return KeyAdmin(store, as_json=as_json)


@app.command("list")
def list_keys(
    store: Store = None,
    name: Name = None,
    state: Annotated[StateFilter | None, typer.Option(help="Only keys in this state.")] = None,
    error: Error = None,
    since: Since = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="The most to print. [default: 100; all with --json]")
    ] = None,
    as_json: Json = False,
) -> None:
    """List keys.

    Running ones come first, from the oldest, then unknown and done ones, from the newest.
    """
    _admin(store, as_json).list(
        name=name,
        state=state,
        error=error,
        since=None if since is None else moment(since, "--since"),
        limit=limit or (None if as_json else 100),
    )


@app.command()
def show(
    key: Key = None, store: Store = None, name: Name = None, id_: Id = None, as_json: Json = False
) -> None:
    """Show one key, with its stored result."""
    admin = _admin(store, as_json)
    admin.show(admin.one(key, name, id_))


@app.command()
def release(
    key: Key = None,
    store: Store = None,
    name: Name = None,
    id_: Id = None,
    error: Error = None,
    since: Since = None,
    force: Force = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Say that an unknown key's effect did NOT happen.

    A repeat then runs again. Without KEY or --id, release every unknown key that matches --name,
    --error and --since.
    """
    if key is not None or id_ is not None:
        if error is not None or since is not None:
            raise typer.BadParameter("--error and --since select many keys: drop KEY and --id")
        admin = _admin(store, as_json)
        admin.release_one(admin.one(key, name, id_), force=force)
    elif force:
        raise typer.BadParameter("--force takes one key at a time: give KEY or --id")
    elif not (name or error or since):
        raise typer.BadParameter("give KEY or --id, or select many with --name, --error or --since")
    else:
        cutoff = None if since is None else moment(since, "--since")
        _admin(store, as_json).release_many(name=name, error=error, since=cutoff, ask=not yes)


@app.command()
def resolve(
    key: Key = None,
    store: Store = None,
    name: Name = None,
    id_: Id = None,
    result: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="What repeats get: a result, or a response's body."),
    ] = None,
    status: Annotated[
        int | None, typer.Option(min=200, max=599, help="The status, for an HTTP key.")
    ] = None,
    ttl: Annotated[
        str, typer.Option(metavar="SPAN", help="How long to replay it: 7d, or forever.")
    ] = "forever",  # the handler's own ttl is not stored, and a shorter one would let the key run
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Say that an unknown key's effect DID happen.

    It then never runs again. Without --result or --status, repeats are told that the result is not
    stored.
    """
    keep = float("inf") if ttl == "forever" else span(ttl, "--ttl").total_seconds()
    if keep == 0:
        raise typer.BadParameter("give a span of more than 0", param_hint="--ttl")
    admin = _admin(store, as_json)
    admin.resolve(admin.one(key, name, id_), result, status, keep, force=force)
