"""The `onceward` command. Each subcommand imports what it needs only when it runs."""

from typing import Annotated

import typer

from onceward.cli import keys, proxy
from onceward.cli.options import Store, fail
from onceward.errors import OncewardError

app = typer.Typer(
    help="Make things happen once on networks that lose replies.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.add_typer(keys.app, name="keys")
app.command()(proxy.proxy)


@app.command()
def migrate(store: Store = None) -> None:
    """Make or upgrade onceward's tables. On Redis this does nothing."""
    from onceward import storage

    storage.migrate(store)
    typer.echo("The store is ready.")


@app.command()
def demo(
    store: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Where to keep the keys. [default: a temporary SQLite]"),
    ] = None,
) -> None:
    """Buy from a checkout API through lost replies, duplicates and kill -9, and count charges."""
    from onceward.demo.show import show

    raise typer.Exit(0 if show(store) else 1)


def main() -> None:
    try:
        app(prog_name="onceward")
    except OncewardError as error:
        fail(str(error))
