"""`onceward config token`, which manages the tokens that are limited to some configs."""

from typing import Annotated

import typer

from onceward.cli.options import Center, Json, option
from onceward.cli.printing import print_rows

app = typer.Typer(
    help="Manage named tokens. This needs the admin's token.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Name = Annotated[str, typer.Argument(metavar="TOKEN_NAME", help="The name that history shows.")]


@app.command()
def create(
    name: Name,
    read: Annotated[
        list[str] | None,
        option(
            "CONFIG", "It may follow this config and see its status. Repeat it, or end it in *."
        ),
    ] = None,
    publish: Annotated[
        list[str] | None, option("CONFIG", "It may also change this config, and see its diffs.")
    ] = None,
    center: Center = None,
) -> None:
    """Make a token, and print it.

    The center keeps only its digest, so it cannot be shown again.
    """
    from onceward.cli import config_admin as admin

    with admin.client(center) as client:
        token = client.create_token(name, read or [], publish or [])
    typer.echo(f"Made the token {name}. Keep it now, for it cannot be shown again.", err=True)
    typer.echo(token)


@app.command("list")
def list_tokens(center: Center = None, json: Json = False) -> None:
    """List the named tokens."""
    from onceward.cli import config_admin as admin
    from onceward.config.answers import TokenEntry

    def print_tokens(tokens: list[TokenEntry]) -> None:
        rows = [
            (t.name, t.created_at[:19], ", ".join(t.read), ", ".join(t.publish)) for t in tokens
        ]
        head = ("TOKEN", "MADE (UTC)", "READS", "PUBLISHES")
        print_rows(head, rows) if rows else typer.echo("There are no named tokens.")

    with admin.client(center) as client:
        admin.show(client.tokens(), print_tokens, as_json=json)


@app.command()
def revoke(name: Name, center: Center = None) -> None:
    """Revoke a token on every replica.

    Its agents are disconnected and keep their files, and its logins to the page end.
    """
    from onceward.cli import config_admin as admin

    with admin.client(center) as client:
        client.revoke_token(name)
    typer.echo(f"Revoked the token {name}.")
