"""The user's check and reload, as the installer sees them, and as shell lines."""

import asyncio
import contextlib
import os
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from onceward.config import access, bundle
from onceward.config.bundle import Config
from onceward.runtime import background

DEFAULT_LIMIT = 30.0
_TIME_TO_TIDY = 0.5
_SECRETS = (access.TOKEN, access.ADMIN_TOKEN, access.NODE_TOKEN)


class Rejection(Exception):
    """Its text goes to the center, so it quotes no file and no hook's output."""


class Hooks(ABC):
    identity: str | None = None
    """A rejection outlasts a restart while this stays the same. With None, none does."""
    need_the_saved_copy = False
    """Whether a start must hand them the version on disk."""

    @abstractmethod
    async def check(self, config: Config, staged: Path | None) -> None: ...

    @abstractmethod
    async def reload(self, config: Config) -> None:
        """Version 0 stands for the files that were there before the first."""


class Shell(Hooks):
    def __init__(
        self, check: str | None, reload: str | None, limit: float, facts: dict[str, str]
    ) -> None:
        self._check, self._reload, self._limit, self._facts = check, reload, limit, facts
        self.identity = bundle.sha256(ascii((check, reload, limit)).encode())

    async def check(self, config: Config, staged: Path | None) -> None:
        if self._check:
            await self._run("check", self._check, config, staged)

    async def reload(self, config: Config) -> None:
        if self._reload:
            await self._run("reload", self._reload, config, Path(self._facts["ONCEWARD_DIR"]))

    async def _run(self, hook: str, line: str, config: Config, folder: Path | None) -> None:
        environment = {name: value for name, value in os.environ.items() if name not in _SECRETS}
        environment |= self._facts | {"ONCEWARD_VERSION": str(config.version)}
        try:
            with _process_group() as group:
                # Its output is ours. Through a pipe, a daemon that it starts would keep us waiting.
                process = subprocess.Popen(
                    line,
                    shell=True,
                    cwd=folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    process_group=group,
                )
                code = await _wait_or_end(process, group, self._limit)
        except TimeoutError:
            raise Rejection(f"the {hook} hook timed out after {self._limit:g} s") from None
        except OSError as error:
            raise Rejection(f"the {hook} hook could not start: {error.strerror}") from None
        if code:
            how = f"exited with {code}" if code > 0 else f"was ended by signal {-code}"
            raise Rejection(f"the {hook} hook {how}")


@contextlib.contextmanager
def _process_group() -> Iterator[int]:
    """Its leader kills it unless the block ends well, even if the agent is killed meanwhile.

    An orphaned reload could otherwise finish after a later version's.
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


async def _wait_or_end(process: subprocess.Popen[bytes], group: int, limit: float) -> int:
    try:
        async with asyncio.timeout(limit):
            return await background.off_loop(process.wait)
    except BaseException:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGTERM)
            async with asyncio.timeout(_TIME_TO_TIDY):
                await background.off_loop(process.wait)
        raise
