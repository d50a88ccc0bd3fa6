"""The options and state that the blocking and the async `Agent` share."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Literal

from onceward.config import labels as node_labels
from onceward.config.access import Access
from onceward.config.bundle import Config, Files
from onceward.config.node import forks
from onceward.config.node.connection import ConnectionSettings
from onceward.config.node.folder import AgentFolder
from onceward.config.node.follower import Follower
from onceward.config.node.hooks import DEFAULT_HOOK_TIMEOUT, CallbackHooks
from onceward.config.node.installer import FolderInstaller, Installer, MemoryInstaller
from onceward.config.node.permissions import FileOptions
from onceward.config.reader import Folder
from onceward.config.wire import DEFAULT_HEARTBEAT
from onceward.errors import CenterUnavailable, ConfigurationError
from onceward.runtime import background
from onceward.runtime.durations import Duration, seconds
from onceward.runtime.flow import Flow

DEFAULT_WAIT = 30.0
_FOLDER_POLL_INTERVAL = 0.05


class BaseAgent:
    def __init__(
        self,
        name: str,
        *,
        node: str,
        on_change: Callable[[Config], object] | None = None,
        check: Callable[[Config], object] | None = None,
        health: Callable[[Config], object] | None = None,
        labels: Mapping[str, str] | None = None,
        dir: str | os.PathLike[str] | None = None,
        center: str | None = None,
        token: str | None = None,
        ca_file: str | None = None,
        mode: Literal["push", "pull"] = "push",
        heartbeat: Duration = DEFAULT_HEARTBEAT,
        hook_timeout: Duration = DEFAULT_HOOK_TIMEOUT,
        file_mode: int | None = None,
        file_group: str | int | None = None,
    ) -> None:
        """Follow the config `name`. Durations are seconds or timedeltas.

        Args:
            node: This process's name in the status. No two processes may share one.
            on_change: Is called with each new version. If it raises, the version is rejected.
            check: Is called first, and rejects the version by raising or by returning False.
            health: Is called at each heartbeat, and fails by raising or by returning False.
            labels: What `publish --where` selects this node by, as {"region": "eu"}.
            dir: A folder that also keeps the files, so that the agent can start without a center.
            center: The center's URL. The default is $ONCEWARD_CENTER, or http://127.0.0.1:8750.
            token: A token of the center's. The default is $ONCEWARD_TOKEN.
            ca_file: The certificates to trust. The default is $ONCEWARD_CA_FILE, or the system's.
            mode: "push" uses a WebSocket, and "pull" uses long polls.
            heartbeat: How often the agent reports to the center.
            hook_timeout: How long each call of `check`, `on_change` or `health` may take.
            file_mode: The mode of the files in `dir`: 0o600, or 0o640 if there is a group.
            file_group: The group of the files in `dir`.
        """
        if not (labels is None or isinstance(labels, Mapping)):
            raise ConfigurationError('labels is a dict, as {"region": "eu"}')
        access, interval = Access(center, token, ca_file), seconds("heartbeat", heartbeat)
        self._settings = ConnectionSettings(
            access, name, node, mode, interval, node_labels.of(labels or {})
        )
        self._hooks = CallbackHooks(check, on_change, health, seconds("hook_timeout", hook_timeout))
        self._file_options = FileOptions.of(file_mode, file_group)
        self._dir = dir
        self._config: Config | None = None
        self._has_config: Future[None] = Future()
        self._follower: Follower | None = None
        self._running = threading.Lock()
        self._pid = 0
        """The process in which the agent runs, or 0 while it does not."""
        self._folder: Folder | None = None

    @property
    def config(self) -> Config:
        """The version in use. Read it once if several files must come from the same version."""
        if self._is_inherited:
            return self._parents_folder().config
        if not self._config:
            raise self._no_config()
        return self._config

    @property
    def files(self) -> Files:
        return self.config.files

    @property
    def version(self) -> int:
        """The number of the version in use, or 0 until the first one is applied."""
        if self._is_inherited:
            return self._parents_folder().version
        return self._config.version if self._config else 0

    @property
    def _is_inherited(self) -> bool:
        """Whether this process was forked while the agent ran, so that it does not run here."""
        return self._pid not in (0, os.getpid())

    def _parents_folder(self) -> Folder:
        if forks.has_exited(self._pid):
            raise ConfigurationError(
                "the process that started this Agent has exited, as when a program makes itself a "
                "daemon, so no new version comes. Make and start the Agent after the last fork."
            )
        if self._folder and not self._hooks.has_on_change:
            return self._folder
        raise self._forked()

    def _forked(self) -> ConfigurationError:
        return ConfigurationError(
            "this Agent was started before the process forked, as under gunicorn --preload, and "
            "gets no new version here. Make an Agent in each process after the fork, with its own "
            "node, or give the parent's dir= and no on_change=, or read onceward.config.Folder(dir)"
            ". To use one version, read agent.config before the fork."
        )

    def _ask_to_stop(self) -> bool:
        """Ask the agent to stop, and return whether the caller can wait for that."""
        if self._is_inherited:
            forks.release(self._settings.name)
            return False
        if self._follower:
            self._follower.stop()
        # A callback cannot wait for the agent that is waiting for it.
        return not self._hooks.is_inside_callback

    def _new_follower(self) -> Follower:
        if self._is_inherited:
            raise self._forked()
        if not self._running.acquire(blocking=False):
            raise ConfigurationError("this Agent is running already")
        try:
            installer = self._installer(self._settings.name)
        except BaseException:
            self._running.release()
            raise
        self._hooks.open(self._settings.name)
        self._follower, self._pid = Follower(self._settings, installer), os.getpid()
        return self._follower

    def _installer(self, name: str) -> Installer:
        if self._dir is None:
            return MemoryInstaller(name, self._hooks, self._set_config)
        folder = AgentFolder(self._dir, name, self._file_options)
        self._folder = Folder(folder.state.root)
        return FolderInstaller(name, self._hooks, folder, self._set_config)

    async def _follow(self, follower: Follower) -> None:
        try:
            await follower.run()
        finally:
            self._pid = 0
            self._running.release()

    def _set_config(self, config: Config) -> None:
        is_first, self._config = self._config is None, config
        if is_first:
            self._has_config.set_result(None)

    def _wait(self, timeout: Duration) -> Flow[Config]:
        limit = seconds("timeout", timeout, zero=True)
        if self._is_inherited:
            deadline = time.monotonic() + limit
            while not self.version and time.monotonic() < deadline:
                yield background.finished(Future(), _FOLDER_POLL_INTERVAL)
        else:
            yield background.finished(self._has_config, limit)
        return self.config

    def _no_config(self) -> CenterUnavailable:
        why = self._follower.why_empty() if self._follower else "it has not been started"
        return CenterUnavailable(f"the agent has no version of {self._settings.name} yet: {why}")
