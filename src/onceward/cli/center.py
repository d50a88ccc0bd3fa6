"""`onceward center`."""

from pathlib import Path
from typing import Annotated

import typer

from onceward.cli.options import log_to_stderr, option


def center(
    store: Annotated[
        str | None,
        option(
            "URL",
            "The SQL database for its configs. [default: $ONCEWARD_STORE, or sqlite:///onceward.db]",
        ),
    ] = None,
    host: Annotated[str, option("ADDRESS", "Where to listen.")] = "127.0.0.1",
    port: Annotated[int, option("N", "0 takes a free one.", min=0, max=65535)] = 8750,
    tls_cert: Annotated[Path | None, option("FILE", "Serve HTTPS with this PEM chain.")] = None,
    tls_key: Annotated[Path | None, option("FILE", "Its key, if that is another file.")] = None,
    behind_tls_proxy: Annotated[
        bool,
        typer.Option(
            "--behind-tls-proxy", help="A proxy does TLS, so serve plain HTTP off loopback."
        ),
    ] = False,
    no_node_token: Annotated[
        bool,
        typer.Option("--no-node-token", help="Refuse the shared token that reads every config."),
    ] = False,
) -> None:
    """Keep configs, send them to nodes, and serve the status page.

    Tokens come from $ONCEWARD_ADMIN_TOKEN and $ONCEWARD_NODE_TOKEN, or are made and kept in a file.
    """
    from onceward.config.center import server

    if tls_key and not tls_cert:
        raise typer.BadParameter("give --tls-cert too", param_hint="--tls-key")
    log_to_stderr()
    tls = (tls_cert, tls_key) if tls_cert else None
    server.serve(
        store,
        host,
        port,
        tls,
        typer.echo,
        is_behind_tls_proxy=behind_tls_proxy,
        has_node_token=not no_node_token,
    )
