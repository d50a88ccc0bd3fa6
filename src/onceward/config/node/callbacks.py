"""Hooks that are Python functions."""

import asyncio
import concurrent.futures
import inspect
import logging
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path

from onceward.config.bundle import Config
from onceward.config.node.hooks import Hooks, Rejection
from onceward.errors import ConfigurationError
from onceward.runtime import background

logger = logging.getLogger("onceward")

_calling: ContextVar["Callbacks | None"] = ContextVar("onceward.callback", default=None)

Callback = Callable[[Config], object]


class Callbacks(Hooks):
    need_the_saved_copy = True

    def __init__(self, check: Callback | None, on_change: Callback | None, limit: float) -> None:
        for name, given in (("check", check), ("on_change", on_change)):
            if not (given is None or callable(given)):
                raise ConfigurationError(f"{name} must be a function of the config")
        self._check, self._on_change, self._limit = check, on_change, limit
        self._latest: list[concurrent.futures.Future[object]] = []

    @property
    def is_the_caller(self) -> bool:
        return _calling.get() is self

    async def check(self, config: Config, staged: Path | None) -> None:
        if self._check:
            await self._call("check", self._check, config)

    async def reload(self, config: Config) -> None:
        if self._on_change and config.version:
            await self._call("on_change", self._on_change, config)

    async def _call(self, name: str, callback: Callback, config: Config) -> None:
        deadline, task = asyncio.timeout(self._limit), asyncio.current_task()
        assert task
        cancellations, inside = task.cancelling(), _calling.set(self)
        try:
            async with deadline:
                is_async = inspect.iscoroutinefunction(callback)
                result = callback(config) if is_async else await self._in_turn(callback, config)
                if inspect.isawaitable(result):
                    result = await result
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if task.cancelling() > cancellations:  # otherwise it awaited a task that was cancelled
                raise
            if deadline.expired():
                raise Rejection(f"{name} timed out after {self._limit:g} s") from None
            # Where, but not its message: a parser's quotes the file.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.warning("%s raised %s:\n%s", name, type(error).__name__, frames.rstrip())
            raise Rejection(f"{name} raised {type(error).__name__}") from None
        finally:
            _calling.reset(inside)
        if result is False and name == "check":
            raise Rejection("check returned False")

    async def _in_turn(self, callback: Callback, config: Config) -> object:
        """A thread cannot be ended. If one is late, the call that undoes it must come later."""
        earlier = self._latest

        def call() -> object:
            concurrent.futures.wait(earlier)
            return callback(config)

        self._latest = [background.in_thread(call)]
        return await background.outcome_of(self._latest[0])
