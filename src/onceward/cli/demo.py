"""`onceward demo`: the options."""

from typing import Annotated

import typer

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def demo(
    context: typer.Context,
    store: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Where to keep the keys. [default: a temporary SQLite]"),
    ] = None,
) -> None:
    """Buy from a checkout API through lost replies, duplicates and kill -9, and count charges."""
    if not context.invoked_subcommand:
        from onceward.demo.show import show

        raise typer.Exit(0 if show(store) else 1)
    if store:
        raise typer.BadParameter("only the checkout demo takes a store", param_hint="--store")


@app.command()
def config(
    nodes: Annotated[int, typer.Option(metavar="N", min=10, max=5000, help="How many.")] = 1000,
) -> None:
    """Publish to many nodes through a bad canary, dead links and kill -9, and see them converge."""
    from onceward.demo.config import show

    raise typer.Exit(0 if show(nodes) else 1)


@app.command()
def messages() -> None:
    """Kill consumers of each delivery, and count the lost and the doubled effects."""
    from onceward.demo.messages import show

    raise typer.Exit(0 if show() else 1)
