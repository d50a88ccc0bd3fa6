"""The agent for async programs."""

import asyncio
from typing import Self

from onceward.config.agent import DEFAULT_WAIT, BaseAgent
from onceward.config.bundle import Config
from onceward.runtime import background
from onceward.runtime.durations import Duration
from onceward.runtime.flow import arun


class Agent(BaseAgent):
    """Keeps a config's files in memory, from a task on the caller's loop.

    As a context manager, it starts, waits for the first version, and stops at the end.
    """

    _job: asyncio.Task[None] | None = None

    async def start(self) -> Self:
        self._job = background.in_task(self._follow(self._new_follower()))
        return self

    async def wait(self, timeout: Duration = DEFAULT_WAIT) -> Config:
        """Wait until there is a version, from the center or from `dir`."""
        return await arun(self._wait(timeout))

    async def stop(self) -> None:
        if self._ask_to_stop() and self._job:
            await background.to_the_end(self._job)

    async def __aenter__(self) -> Self:
        await self.start()
        try:
            await self.wait()
        except BaseException:
            await self.stop()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()
