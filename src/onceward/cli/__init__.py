"""The `onceward` command. Each subcommand imports what it needs only when it runs."""

import typer

from onceward.cli import center, config, demo, keys, messages, proxy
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
app.command()(messages.consume)
app.command()(messages.relay)
app.add_typer(messages.app, name="messages")
app.add_typer(messages.letters_app, name="dead-letters")
app.command()(center.center)
app.command()(center.agent)
app.add_typer(config.app, name="config")
app.add_typer(demo.app, name="demo")


@app.command()
def migrate(store: Store = None) -> None:
    """Make or upgrade onceward's tables. On Redis this does nothing."""
    from onceward import storage

    storage.migrate(store)
    typer.echo("The store is ready.")


def main() -> None:
    try:
        app(prog_name="onceward")
    except OncewardError as error:
        fail(str(error))
