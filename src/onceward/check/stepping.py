"""Lets stopped processes run for some microseconds at a time, and measures how long they ran.

SIGCONT, a sleep and SIGSTOP are not enough on a busy machine, where a step then lasts for
milliseconds. So on Linux this process keeps a CPU to itself and spins through the step, and it
signals each thread: a SIGSTOP for a whole process has no effect until its main thread gets a CPU.

psutil has no state for a thread, and counts CPU time in ticks of 10 ms, so this reads /proc.
"""

import contextlib
import ctypes
import math
import os
import random
import re
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import psutil

from onceward.check.jobs import CheckError, Job, status, wait_until

_STOP_TIMEOUT = 3.0
_MAX_SPIN = 0.002
_MIN_SHORT_STEP, _MAX_SHORT_STEP = 30e-6, 120e-6
_SHORT_PROGRESS = 70e-6
_CHILD_FAULTS = 8  # the place of cminflt in /proc/PID/stat, counted from the state
_tgkill = getattr(ctypes.CDLL(None), "tgkill", None)


@contextlib.contextmanager
def frozen(job: Job) -> Iterator[None]:
    job.living()  # which finds the processes that have left its session
    try:
        job.signal(signal.SIGSTOP)
        _wait_for_stop(job)
        yield
    finally:
        job.signal(signal.SIGCONT)


@contextlib.contextmanager
def stepping(job: Job) -> Iterator["Stepper"]:
    with frozen(job), _on_other_cpus(job) as can_spin:
        yield Stepper(job, can_spin)


@dataclass(frozen=True)
class _Usage:
    """The CPU time that a process has used so far, in nanoseconds."""

    total: int
    """This includes the threads that have ended."""
    threads: dict[int, int]
    child_faults: int
    """The page faults of its finished children, which rise whenever it reaps one."""


class Stepper:
    def __init__(self, job: Job, can_spin: bool) -> None:
        self._job, self._can_spin = job, can_spin
        self._usage = {pid: _usage(pid) for pid in job.pids()}
        self._threads = _threads_of(self._usage)
        """Each with its process, the busiest of the last step first."""
        self._short = _SHORT_PROGRESS

    def step(self, seconds: float) -> float:
        """Let the job run for about that long, and return the longest that a thread can have run.

        That is the lesser of its CPU time and the time between the two signals.
        """
        job, groups, began = self._job, self._job.groups(), time.perf_counter()
        job.signal(signal.SIGCONT, groups)
        until = time.perf_counter() + seconds
        if not self._can_spin or seconds > _MAX_SPIN:
            time.sleep(seconds)
        while time.perf_counter() < until:
            pass
        _stop_threads(self._threads)
        job.signal(signal.SIGSTOP, groups)
        ended = time.perf_counter()
        if new := set(_threads_of(self._usage)) - set(self._threads):
            _stop_threads(new)
            ended = time.perf_counter()
        _wait_for_stop(job)
        if sys.platform == "linux" and not _tgkill:  # as with musl
            ended = time.perf_counter()
        return min(self._measure({pid: _usage(pid) for pid in job.pids()}), ended - began)

    def short_step(self) -> float:
        """Take a step that is just long enough for the job to wake up and get on a little."""
        ran = self.step(self._short)
        change = 1.15 if ran < _SHORT_PROGRESS else 0.8
        self._short = min(max(self._short * change, _MIN_SHORT_STEP), _MAX_SHORT_STEP)
        return ran

    def _measure(self, after: Mapping[int, _Usage | None]) -> float:
        """Return the most seconds that one thread can have run, or infinity if that is not known.

        The sum would not do, because each idle thread spends some time on the signals.
        """
        before, self._usage = self._usage, dict(after)
        if not after or before.keys() - after.keys():
            return math.inf
        used: dict[tuple[int, int], int] = {}
        by_ended_threads = 0
        for pid, now in after.items():
            then = before.get(pid, _Usage(0, {}, 0))
            if not (now and then) or now.child_faults != then.child_faults:
                return math.inf
            own = {(pid, each): ns - then.threads.get(each, 0) for each, ns in now.threads.items()}
            by_ended_threads += now.total - then.total - sum(own.values())
            used |= own
        self._threads = sorted(used, key=lambda thread: -used[thread])
        return max(by_ended_threads, *used.values()) / 1e9


def _stop_threads(threads: Iterable[tuple[int, int]]) -> None:
    if _tgkill:
        for pid, thread in threads:
            _tgkill(pid, thread, signal.SIGSTOP)


def _wait_for_stop(job: Job) -> None:
    """Wait for every thread, since a signal is only on its way when `kill` returns."""

    def is_stopped() -> bool:
        if all(map(_is_stopped, job.pids())):
            return True
        job.signal(signal.SIGSTOP)  # a process may have moved to a new group meanwhile
        return False

    if not wait_until(is_stopped, _STOP_TIMEOUT, pause=0.0001):
        raise CheckError("SIGSTOP does not stop the server. Run it as your user, without sudo.")


@contextlib.contextmanager
def _on_other_cpus(job: Job) -> Iterator[bool]:
    """Keep one CPU for this thread and the rest for the job. Yield whether that could be done."""
    if sys.platform != "linux" or not _tgkill or len(cpus := os.sched_getaffinity(0)) < 2:
        yield False
        return

    def assign(ours: set[int], theirs: set[int]) -> bool:
        for _, thread in _threads_of(job.pids()):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread, theirs)
        try:
            os.sched_setaffinity(0, ours)
        except OSError:  # a sandbox may forbid it
            return False
        return True

    own = {random.choice(list(cpus))}  # so that checks that run side by side are spread out
    try:
        yield assign(own, cpus - own)
    finally:
        assign(cpus, cpus)


def _usage(pid: int) -> _Usage | None:
    """Return the usage of a stopped process, or None where the system does not tell it."""
    try:
        faults = int(_stat(f"/proc/{pid}")[_CHILD_FAULTS])
        threads = {
            thread: int(_read(f"/proc/{pid}/task/{thread}/schedstat").split()[0])
            for thread in _threads(pid)
        }
        total = time.clock_gettime_ns(~pid << 3 | 2)  # the id that clock_getcpuclockid(3) gives
    except (OSError, IndexError):
        return None
    return _Usage(total, threads, faults) if any(threads.values()) else None


def _is_stopped(pid: int) -> bool:
    if not (threads := _threads(pid)):
        return status(pid) in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    return all(_is_thread_stopped(f"/proc/{pid}/task/{thread}") for thread in threads)


def _is_thread_stopped(folder: str) -> bool:
    state = (_stat(folder) or [b"X"])[0]
    # A thread in vfork() cannot stop, and cannot go on either while its child is stopped.
    if state == b"D":
        return bool(re.search(rb"fork|clone", _read(f"{folder}/wchan")))
    return state in b"TtZX"


def _threads(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def _threads_of(pids: Iterable[int]) -> list[tuple[int, int]]:
    return [(pid, thread) for pid in pids for thread in _threads(pid)]


def _stat(folder: str) -> list[bytes]:
    return _read(f"{folder}/stat").rpartition(b") ")[2].split()


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
