"""The user's check, reload and health hooks, as shell commands or as Python functions."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import logging
import os
import signal
import subprocess
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

from onceward.config import access, bundle
from onceward.config.bundle import Config
from onceward.config.node import forks
from onceward.errors import ConfigurationError
from onceward.runtime import background, flow

logger = logging.getLogger("onceward")

DEFAULT_HOOK_TIMEOUT = 30.0
_SIGTERM_GRACE = 0.5
_SECRETS = (access.TOKEN, access.ADMIN_TOKEN, access.NODE_TOKEN)
_FORKED = (
    "on_change is not called in processes that were forked before it: start an Agent in each "
    "after the fork, or read a Folder in place of on_change. A process that needs no config can "
    "call agent.stop()"
)

_calling: ContextVar["CallbackHooks | None"] = ContextVar("onceward.callback", default=None)

Callback = Callable[[Config], object]


class Rejection(Exception):
    """A version was rejected. The text goes to the center, so it quotes no file or hook output."""


class Hooks(ABC):
    """The user's check, reload and health hooks. Each raises `Rejection` if it fails."""

    identity: str | None = None
    """A rejection survives a restart while this stays the same. With None, no rejection does."""
    run_at_start = False
    """Whether the hooks must be run on the saved version when the agent starts."""
    has_health = False
    checks_on_disk = True
    """Whether `check` needs the version's files in a folder."""

    @abstractmethod
    async def check(self, config: Config, staged: Path | None) -> None: ...

    @abstractmethod
    async def reload(self, config: Config) -> None:
        """Make the program use this version. Version 0 means the files from before the first."""

    async def health(self, config: Config) -> None:  # noqa: B027
        """Ask whether the program works with this version. A cancellation must end it at once."""

    def trouble(self, applied: Config) -> str:
        """Return why part of the program does not use the applied version, if that is so."""
        return ""

    def close(self) -> None:  # noqa: B027
        """Release what the hooks have held since the agent's start."""


class ShellHooks(Hooks):
    """Hooks that are shell commands. `variables` are added to their environment."""

    def __init__(
        self,
        check: str | None,
        reload: str | None,
        health: str | None,
        timeout: float,
        variables: dict[str, str],
    ) -> None:
        self._check, self._reload, self._timeout = check, reload, timeout
        self._health, self.has_health = health, bool(health)
        self.checks_on_disk = bool(check)
        self._variables, self._dir = variables, Path(variables["ONCEWARD_DIR"])
        self.identity = bundle.sha256(ascii((check, reload, timeout)).encode())

    async def check(self, config: Config, staged: Path | None) -> None:
        if self._check:
            await self._run("check", self._check, config, staged)

    async def reload(self, config: Config) -> None:
        if self._reload:
            await self._run("reload", self._reload, config, self._dir)

    async def health(self, config: Config) -> None:
        if self._health:
            await self._run("health", self._health, config, self._dir, grace=0)

    async def _run(
        self,
        hook: str,
        command: str,
        config: Config,
        folder: Path | None,
        grace: float = _SIGTERM_GRACE,
    ) -> None:
        environment = {name: value for name, value in os.environ.items() if name not in _SECRETS}
        environment |= self._variables | {"ONCEWARD_VERSION": str(config.version)}
        try:
            with _process_group() as group:
                # The hook inherits our output, since a daemon that it starts would hold a pipe
                # open.
                process = subprocess.Popen(
                    command,
                    shell=True,
                    cwd=folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    process_group=group,
                )
                code = await _wait_or_end(process, group, self._timeout, grace)
        except TimeoutError:
            raise Rejection(f"the {hook} hook timed out after {self._timeout:g} s") from None
        except OSError as error:
            raise Rejection(f"the {hook} hook could not start: {error.strerror}") from None
        if code:
            how = f"exited with {code}" if code > 0 else f"was ended by signal {-code}"
            raise Rejection(f"the {hook} hook {how}")


@contextlib.contextmanager
def _process_group() -> Iterator[int]:
    """Yield a process group that is killed unless the block ends normally.

    The group's leader does the killing, so this works even if the agent itself is killed. Otherwise
    an orphaned reload could finish after the reload of a later version.
    """
    with subprocess.Popen(
        "trap '' TERM; read -r _ || kill -s KILL 0",
        shell=True,
        stdin=subprocess.PIPE,
        process_group=0,
    ) as leader:
        try:
            yield leader.pid
        except BaseException:
            with contextlib.suppress(OSError):
                os.killpg(leader.pid, signal.SIGKILL)
            raise
        leader.kill()


async def _wait_or_end(
    process: subprocess.Popen[bytes], group: int, timeout: float, grace: float
) -> int:
    try:
        async with asyncio.timeout(timeout):
            return await background.off_loop(process.wait)
    except BaseException:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGTERM)
            async with asyncio.timeout(grace):
                await background.off_loop(process.wait)
        raise


class CallbackHooks(Hooks):
    """Hooks that are Python functions, either `def` or `async def`."""

    run_at_start = True
    checks_on_disk = False

    def __init__(
        self,
        check: Callback | None,
        on_change: Callback | None,
        health: Callback | None,
        timeout: float,
    ) -> None:
        callbacks = {"check": check, "on_change": on_change, "health": health}
        for name, given in callbacks.items():
            if not (given is None or callable(given)):
                raise ConfigurationError(f"{name} must be a function of the config")
        self._callbacks = {name: given for name, given in callbacks.items() if given is not None}
        self._async = {name for name, its in callbacks.items() if inspect.iscoroutinefunction(its)}
        self._timeout = timeout
        self.has_health, self.has_on_change = health is not None, on_change is not None
        self._last_call: list[concurrent.futures.Future[object]] = []
        self._last_health_call: concurrent.futures.Future[object] | None = None
        self._children: forks.Children | None = None
        self._given_hash = self._giving_hash = self._warned_hash = ""

    @property
    def is_inside_callback(self) -> bool:
        """Whether the current code was called from one of these callbacks."""
        return _calling.get() is self

    def open(self, name: str) -> None:
        """Begin to watch for forks, whose copy of what `on_change` has stored goes stale."""
        if self.has_on_change:
            forks.release(name)
            self._children = forks.Children(name, self._hash_for_child)
            self._children.settle(self._given_hash)

    def close(self) -> None:
        if self._children:
            self._children.close()

    def trouble(self, applied: Config) -> str:
        workers, helpers = self._children.outdated(applied.hash) if self._children else (0, 0)
        if (workers or helpers) and applied.version and self._warned_hash != applied.hash:
            self._warned_hash = applied.hash
            logger.warning("Version %d is in use only here, as %s", applied.version, _FORKED)
        # multiprocessing's children are mostly there for other work, and must not stop a rollout.
        return _FORKED if workers and applied.version else ""

    async def check(self, config: Config, staged: Path | None) -> None:
        if "check" in self._callbacks:
            await self._call("check", config)

    async def reload(self, config: Config) -> None:
        if self.has_on_change and config.version:
            if self._given_hash != config.hash:
                self._set_given("")
            self._giving_hash = config.hash
            await self._call("on_change", config)
            self._set_given(config.hash)

    async def health(self, config: Config) -> None:
        await self._call("health", config)

    def _set_given(self, its_hash: str) -> None:
        self._given_hash = its_hash
        if self._children:
            self._children.settle(its_hash)

    def _hash_for_child(self) -> str:
        """Return the version that a child which is forked now has, or "" if that is not known.

        While `on_change` runs, only it can know that it has stored the new version.
        """
        return self._giving_hash if self.is_inside_callback else self._given_hash

    async def _call(self, name: str, config: Config) -> None:
        deadline, task = asyncio.timeout(self._timeout), asyncio.current_task()
        assert task
        callback, cancellations, token = (
            self._callbacks[name],
            task.cancelling(),
            _calling.set(self),
        )
        try:
            async with deadline:
                if name in self._async:
                    result = callback(config)
                elif name == "health":
                    result = await self._in_thread_of_its_own(callback, config)
                else:
                    result = await self._in_thread(callback, config)
                if inspect.isawaitable(result):
                    result = await result
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if task.cancelling() > cancellations:  # otherwise it awaited a task that was cancelled
                raise
            if deadline.expired():
                raise Rejection(f"{name} timed out after {self._timeout:g} s") from None
            # The exception's message is not logged, because a parser's message quotes the file.
            frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            rejection = Rejection(f"{name} raised {type(error).__name__}")
            if name == "health":  # it runs again and again, so only a change is logged
                rejection.add_note(frames)
            else:
                logger.warning("%s:\n%s", rejection, frames)
            raise rejection from None
        finally:
            _calling.reset(token)
        if result is False and name != "on_change":
            raise Rejection(f"{name} returned False")

    async def _in_thread(self, callback: Callback, config: Config) -> object:
        """Call a `def` in a thread, once the previous call has returned.

        A thread cannot be stopped, so the call that undoes a late one must wait for it.
        """
        earlier = self._last_call

        def call() -> object:
            concurrent.futures.wait(earlier)
            return callback(config)

        self._last_call = [background.in_thread(call)]
        return await background.outcome_of(self._last_call[0])

    async def _in_thread_of_its_own(self, callback: Callback, config: Config) -> object:
        """Call a health `def`. No update waits for it, and one that hangs takes one thread."""
        if self._last_health_call:
            await flow.arun(background.until_done(self._last_health_call))
        self._last_health_call = background.in_thread(lambda: callback(config))
        return await background.outcome_of(self._last_health_call)
