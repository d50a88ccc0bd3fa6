"""What the blocking and the async `Agent` share."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal, Required, TypedDict, Unpack

from onceward.config.access import Access
from onceward.config.bundle import Config, Files
from onceward.config.node.callbacks import Callbacks
from onceward.config.node.folder import Folder
from onceward.config.node.folder_installer import FolderInstaller
from onceward.config.node.follower import Follower
from onceward.config.node.hooks import DEFAULT_LIMIT
from onceward.config.node.installer import Installer, MemoryInstaller
from onceward.config.node.line import Route
from onceward.config.node.permissions import Permissions
from onceward.config.wire import DEFAULT_HEARTBEAT
from onceward.errors import CenterUnavailable, ConfigurationError
from onceward.runtime import background
from onceward.runtime.durations import Duration, seconds
from onceward.runtime.flow import Flow
from onceward.runtime.options import refuse_unknown

DEFAULT_WAIT = 30.0


class AgentOptions(TypedDict, total=False):
    """Durations are seconds or timedeltas."""

    node: Required[str]
    """This process's name in the status. No two may share one."""
    on_change: Callable[[Config], object] | None
    """Puts a version to use. If it raises, the version is rejected."""
    check: Callable[[Config], object] | None
    """Raises to reject a version before anything has changed."""
    dir: str | os.PathLike[str] | None
    """Where to keep the files too, so that a start needs no center: nowhere."""
    center: str | None
    """$ONCEWARD_CENTER."""
    token: str | None
    """$ONCEWARD_TOKEN."""
    ca_file: str | None
    """$ONCEWARD_CA_FILE, or the system's certificates."""
    mode: Literal["push", "pull"]
    """push."""
    heartbeat: Duration
    """4 s."""
    hook_timeout: Duration
    """For each call of `check` and `on_change`: 30 s."""
    file_mode: int | None
    """0o600, or 0o640 with a group."""
    file_group: str | int | None


class BaseAgent:
    def __init__(self, name: str, **options: Unpack[AgentOptions]) -> None:
        refuse_unknown(options, AgentOptions, "an Agent has")
        self._route = Route(
            Access(options.get("center"), options.get("token"), options.get("ca_file")),
            name,
            options.get("node", ""),
            options.get("mode", "push"),
            seconds("heartbeat", options.get("heartbeat", DEFAULT_HEARTBEAT)),
        )
        limit = seconds("hook_timeout", options.get("hook_timeout", DEFAULT_LIMIT))
        self._hooks = Callbacks(options.get("check"), options.get("on_change"), limit)
        self._permissions = Permissions.of(options.get("file_mode"), options.get("file_group"))
        self._dir = options.get("dir")
        self._config: Config | None = None
        self._first: Future[None] = Future()
        self._follower: Follower | None = None
        self._running = threading.Lock()

    @property
    def config(self) -> Config:
        """The version in use. Read this once where several files must be of one version."""
        if not self._config:
            raise self._no_config()
        return self._config

    @property
    def files(self) -> Files:
        return self.config.files

    @property
    def version(self) -> int:
        """0 until the first one is applied."""
        return self._config.version if self._config else 0

    def _begin(self) -> Follower:
        if not self._running.acquire(blocking=False):
            raise ConfigurationError("this Agent is running already")
        try:
            installer = self._installer(self._route.name)
        except BaseException:
            self._running.release()
            raise
        self._follower = Follower(self._route, installer)
        return self._follower

    def _installer(self, name: str) -> Installer:
        if self._dir is None:
            return MemoryInstaller(name, self._hooks, self._take)
        folder = Folder(self._dir, name, self._permissions)
        return FolderInstaller(name, self._hooks, folder, self._take)

    async def _follow(self, follower: Follower) -> None:
        try:
            await follower.run()
        finally:
            self._running.release()

    def _take(self, config: Config) -> None:
        self._config = config
        if not self._first.done():
            self._first.set_result(None)

    def _wait(self, timeout: Duration) -> Flow[Config]:
        yield background.finished(self._first, seconds("timeout", timeout, zero=True))
        return self.config

    def _no_config(self) -> CenterUnavailable:
        why = self._follower.why_empty() if self._follower else "it has not been started"
        return CenterUnavailable(f"the agent has no version of {self._route.name} yet: {why}")
