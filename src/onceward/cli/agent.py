"""`onceward agent`."""

from typing import Annotated, Literal

import typer

from onceward.cli.options import Center, log_to_stderr, option, span


def agent(
    name: Annotated[str, typer.Argument(help="The config.")],
    node: Annotated[str, option("ID", "This node's name. No two may share one.")],
    dir: Annotated[str, typer.Option("--dir", metavar="DIR", help="Where the files go.")],
    check: Annotated[
        str | None, option("CMD", "A shell line, run among the new files before they go live.")
    ] = None,
    reload: Annotated[
        str | None, option("CMD", "A shell line, run in DIR after they went live.")
    ] = None,
    health: Annotated[
        str | None,
        option("CMD", "A shell line, run in DIR at each heartbeat. It may halt a rollout."),
    ] = None,
    label: Annotated[
        list[str] | None, option("KEY=VALUE", "For publish --where. Repeat it, or use commas.")
    ] = None,
    mode: Annotated[
        Literal["push", "pull"], typer.Option(help="A WebSocket, or HTTP long polls.")
    ] = "push",
    heartbeat: Annotated[
        str, option("SPAN", "How often it reports. Three missed mean offline.")
    ] = "4",
    hook_timeout: Annotated[str, option("SPAN", "A hook that takes longer is ended.")] = "30",
    file_mode: Annotated[
        str | None,
        option(
            "OCTAL",
            "The files' mode. [default: the replaced file's, or 0600, or 0640 with a group]",
        ),
    ] = None,
    file_group: Annotated[str | None, option("GROUP", "The files' group.")] = None,
    center: Center = None,
) -> None:
    """Keep a config's files in a folder on this node.

    It tells the center which version runs here. The token comes from $ONCEWARD_TOKEN.
    """
    import asyncio
    import signal

    from onceward.config import labels
    from onceward.config.access import Access
    from onceward.config.node.connection import ConnectionSettings
    from onceward.config.node.folder import AgentFolder
    from onceward.config.node.follower import Follower
    from onceward.config.node.hooks import ShellHooks
    from onceward.config.node.installer import FolderInstaller
    from onceward.config.node.permissions import FileOptions
    from onceward.runtime.durations import seconds

    try:
        octal = None if file_mode is None else int(file_mode, 8)
    except ValueError:
        raise typer.BadParameter("give it in octal, as 0640", param_hint="--file-mode") from None
    timeout = seconds("--hook-timeout", span(hook_timeout, "--hook-timeout"))
    interval = span(heartbeat, "--heartbeat").total_seconds()
    its_labels = labels.of(pair for text in label or () for pair in labels.parse(text))
    settings = ConnectionSettings(Access(center, None), name, node, mode, interval, its_labels)
    log = log_to_stderr()
    folder = AgentFolder(dir, name, FileOptions.of(octal, file_group))
    variables = {
        "ONCEWARD_CONFIG": name,
        "ONCEWARD_NODE": node,
        "ONCEWARD_DIR": str(folder.state.root),
    }
    hooks = ShellHooks(check, reload, health, timeout, variables)
    follower = Follower(settings, FolderInstaller(name, hooks, folder))

    async def follow() -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, follower.stop)
        log.info("Following %s at %s as %s", name, settings.access.url, node)
        await follower.run()

    asyncio.run(follow())
