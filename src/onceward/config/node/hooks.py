"""The user's check and reload hooks, as shell commands or as Python functions."""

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
from onceward.errors import ConfigurationError
from onceward.runtime import background

logger = logging.getLogger("onceward")

DEFAULT_HOOK_TIMEOUT = 30.0
_SIGTERM_GRACE = 0.5
_SECRETS = (access.TOKEN, access.ADMIN_TOKEN, access.NODE_TOKEN)

_calling: ContextVar["CallbackHooks | None"] = ContextVar("onceward.callback", default=None)

Callback = Callable[[Config], object]


class Rejection(Exception):
    """A version was rejected. The text goes to the center, so it quotes no file or hook output."""


class Hooks(ABC):
    """The user's check and reload. Each raises `Rejection` if it fails."""

    identity: str | None = None
    """A rejection survives a restart while this stays the same. With None, no rejection does."""
    run_at_start = False
    """Whether the hooks must be run on the saved version when the agent starts."""

    @abstractmethod
    async def check(self, config: Config, staged: Path | None) -> None: ...

    @abstractmethod
    async def reload(self, config: Config) -> None:
        """Make the program use this version. Version 0 means the files from before the first."""


class ShellHooks(Hooks):
    """Hooks that are shell commands. `variables` are added to their environment."""

    def __init__(
        self, check: str | None, reload: str | None, timeout: float, variables: dict[str, str]
    ) -> None:
        self._check, self._reload, self._timeout = check, reload, timeout
        self._variables = variables
        self.identity = bundle.sha256(ascii((check, reload, timeout)).encode())

    async def check(self, config: Config, staged: Path | None) -> None:
        if self._check:
            await self._run("check", self._check, config, staged)

    async def reload(self, config: Config) -> None:
        if self._reload:
            await self._run("reload", self._reload, config, Path(self._variables["ONCEWARD_DIR"]))

    async def _run(self, hook: str, command: str, config: Config, folder: Path | None) -> None:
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
                code = await _wait_or_end(process, group, self._timeout)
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


async def _wait_or_end(process: subprocess.Popen[bytes], group: int, timeout: float) -> int:
    try:
        async with asyncio.timeout(timeout):
            return await background.off_loop(process.wait)
    except BaseException:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGTERM)
            async with asyncio.timeout(_SIGTERM_GRACE):
                await background.off_loop(process.wait)
        raise


class CallbackHooks(Hooks):
    """Hooks that are Python functions, either `def` or `async def`."""

    run_at_start = True

    def __init__(self, check: Callback | None, on_change: Callback | None, timeout: float) -> None:
        for name, given in (("check", check), ("on_change", on_change)):
            if not (given is None or callable(given)):
                raise ConfigurationError(f"{name} must be a function of the config")
        self._check, self._on_change, self._timeout = check, on_change, timeout
        self._last_call: list[concurrent.futures.Future[object]] = []

    @property
    def is_inside_callback(self) -> bool:
        """Whether the current code was called from one of these callbacks."""
        return _calling.get() is self

    async def check(self, config: Config, staged: Path | None) -> None:
        if self._check:
            await self._call("check", self._check, config)

    async def reload(self, config: Config) -> None:
        if self._on_change and config.version:
            await self._call("on_change", self._on_change, config)

    async def _call(self, name: str, callback: Callback, config: Config) -> None:
        deadline, task = asyncio.timeout(self._timeout), asyncio.current_task()
        assert task
        cancellations, token = task.cancelling(), _calling.set(self)
        try:
            async with deadline:
                is_async = inspect.iscoroutinefunction(callback)
                result = callback(config) if is_async else await self._in_thread(callback, config)
                if inspect.isawaitable(result):
                    result = await result
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if task.cancelling() > cancellations:  # otherwise it awaited a task that was cancelled
                raise
            if deadline.expired():
                raise Rejection(f"{name} timed out after {self._timeout:g} s") from None
            # The exception's message is not logged, because a parser's message quotes the file.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.warning("%s raised %s:\n%s", name, type(error).__name__, frames.rstrip())
            raise Rejection(f"{name} raised {type(error).__name__}") from None
        finally:
            _calling.reset(token)
        if result is False and name == "check":
            raise Rejection("check returned False")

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
