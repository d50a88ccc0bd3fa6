"""The agent for blocking programs."""

import asyncio
from concurrent.futures import Future
from typing import Self

from onceward.config.agent import DEFAULT_WAIT, BaseAgent
from onceward.config.bundle import Config
from onceward.runtime import background
from onceward.runtime.durations import Duration
from onceward.runtime.flow import run


class Agent(BaseAgent):
    """Keeps a config's files in memory, from a thread of its own.

    As a context manager, it starts, waits for the first version, and stops at the end.
    """

    _job: Future[None] | None = None

    def start(self) -> Self:
        follower = self._new_follower()
        self._job = background.in_thread(lambda: asyncio.run(self._follow(follower)))
        return self

    def wait(self, timeout: Duration = DEFAULT_WAIT) -> Config:
        """Wait until there is a version, from the center or from `dir`."""
        return run(self._wait(timeout))

    def stop(self) -> None:
        if self._ask_to_stop() and self._job:
            self._job.result()

    def __enter__(self) -> Self:
        self.start()
        try:
            self.wait()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
