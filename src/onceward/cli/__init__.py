"""The `onceward` command. Each subcommand imports what it needs only when it runs."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from onceward.cli import agent, center, check, config, demo, keys, messages, proxy, runs
from onceward.cli.options import Failure, Store, fail, without_passwords
from onceward.errors import OncewardError


class _Root(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # A usage error quotes the arguments, which may include a URL with a password.
            if isinstance(message := getattr(error, "message", None), str):
                vars(error)["message"] = without_passwords(message)
            raise


app = typer.Typer(
    cls=_Root,
    help="Make things happen once on networks that lose replies.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.add_typer(keys.app, name="keys")
app.command()(runs.finish)
app.add_typer(runs.app, name="runs")
app.command()(proxy.proxy)
app.command()(check.check)
app.command()(messages.consume)
app.command()(messages.relay)
app.add_typer(messages.app, name="messages")
app.add_typer(messages.dead_letters_app, name="dead-letters")
app.command()(center.center)
app.command()(agent.agent)
app.add_typer(config.app, name="config")
app.add_typer(demo.app, name="demo")


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        typer.echo(f"onceward {version('onceward')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", help="Show the version and exit.", callback=_show_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


@app.command()
def migrate(store: Store = None) -> None:
    """Make or upgrade onceward's tables. On Redis, keep 0.5.0's unknown keys from expiring."""
    from onceward import storage

    storage.migrate(store)
    typer.echo("The store is ready.")


def main() -> None:
    run(app, None, "onceward")


def run(command: Callable[..., object], words: list[str] | None, name: str) -> None:
    """Run `app`, or a command made of it, and raise SystemExit with its exit code."""
    try:
        command(args=words, prog_name=name)
    except OncewardError as error:
        fail(str(error))
    except OSError as error:  # such as a full disk under the output
        fail(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}")


def reason_for(ending: SystemExit) -> str:
    """Return what a command that has failed printed as its error."""
    if isinstance(ending, Failure):
        return ending.message
    if describe := getattr(ending.__context__, "format_message", None):  # a usage error
        return str(describe())
    is_aborted = isinstance(ending.__context__, typer.Abort)
    return "Aborted!" if is_aborted else f"the command exited with {ending.code}"
