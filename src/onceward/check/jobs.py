"""Runs a shell line, and signals only the processes that descend from it."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO

import psutil

from onceward.errors import OncewardError

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_KILL_TIMEOUT = 2.0


class CheckError(OncewardError):
    """The server or the count does not behave in a way that lets the check go on."""


@contextlib.contextmanager
def _handling_signals(handler: Callable[[int, object], object]) -> Iterator[None]:
    """Give the signals that end a process to `handler`, except those that are ignored."""
    is_main = threading.current_thread() is threading.main_thread()
    caught = [n for n in _ENDING_SIGNALS if is_main and signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in caught}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def exiting_on_signals() -> contextlib.AbstractContextManager[None]:
    """Raise SystemExit at the first such signal. Later ones must not cut the cleanup short."""
    received: list[int] = []

    def exit_once(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise SystemExit(128 + number)

    return _handling_signals(exit_once)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off those signals, so that no process is started unrecorded or left half ended."""
    received: list[int] = []
    try:
        with _handling_signals(lambda number, _: received.append(number)):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


def wait_until(condition: Callable[[], object], timeout: float, pause: float = 0.01) -> bool:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True


def status(pid: int) -> str:
    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return psutil.STATUS_ZOMBIE


class Job:
    """A shell line in a session of its own, with every process that descends from it."""

    def __init__(self, line: str, stdout: IO[bytes], stderr: IO[bytes]) -> None:
        self.shell = subprocess.Popen(
            line,
            shell=True,
            stdin=subprocess.PIPE,  # some servers end when their input does
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        self._sessions = {self.shell.pid}

    def pids(self) -> list[int]:
        """Return the processes in the sessions that are known so far, zombies included."""
        members = {}
        for pid in psutil.pids() if self._sessions else ():
            with contextlib.suppress(OSError):
                if (session := os.getsid(pid)) in self._sessions:
                    members[pid] = session
        self._sessions = set(members.values())  # the id of an empty one may be given to a stranger
        return list(members)

    def living(self) -> list[int]:
        """Return the processes that have not ended, with those that have left the session."""
        self.shell.poll()
        for pid in self.pids():
            with contextlib.suppress(psutil.Error, OSError):
                for child in psutil.Process(pid).children(recursive=True):
                    self._sessions.add(os.getsid(child.pid))
        return [pid for pid in self.pids() if status(pid) != psutil.STATUS_ZOMBIE]

    def groups(self) -> set[int]:
        found = set()
        for pid in self.pids():
            with contextlib.suppress(OSError):
                found.add(os.getpgid(pid))
        return found

    def signal(self, number: int, groups: set[int] | None = None) -> None:
        for group in self.groups() if groups is None else groups:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)

    def kill(self) -> None:
        def is_gone() -> bool:
            if living := self.living():
                self.signal(signal.SIGKILL)
            return not living

        wait_until(is_gone, _KILL_TIMEOUT, pause=0.002)
        self.shell.poll()
        if self.shell.stdin:
            self.shell.stdin.close()
