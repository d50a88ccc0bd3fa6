"""The user's two shell lines: the server of --start, and the counter of --count."""

import contextlib
import os
import re
import signal
import tempfile
import time
from contextlib import AbstractContextManager
from typing import IO

import psutil

from onceward.check.client import is_listening
from onceward.check.jobs import CheckError, Job, status, uninterrupted, wait_until
from onceward.check.redaction import Redactor
from onceward.check.request import Request
from onceward.check.stepping import Stepper, frozen, stepping

_GRACE = 2.0
_COUNT_TIMEOUT = 15.0
_COUNT_RETRY_TIME = 1.0
_OUTPUT_BYTES, _OUTPUT_LINES = 1 << 16, 12


def _tail(file: IO[bytes], redact: Redactor) -> str:
    """Return the end of a program's output, indented."""
    start = max(os.fstat(file.fileno()).st_size - _OUTPUT_BYTES, 0)
    printed = os.pread(file.fileno(), _OUTPUT_BYTES, start)
    whole_lines = printed.partition(b"\n")[2] if start else printed
    lines = redact.output(whole_lines).splitlines()[-_OUTPUT_LINES:]
    return "".join(f"\n    {line[:300]}" for line in lines)


def _ending(code: int) -> str:
    return f"was ended by signal {-code}" if code < 0 else f"exited with {code}"


class Server:
    """The processes of --start."""

    def __init__(self, line: str, request: Request, redact: Redactor, log: IO[bytes]) -> None:
        self._line, self._request, self._redact, self._log = line, request, redact, log
        self._job: Job | None = None

    @property
    def is_running(self) -> bool:
        return bool(self._job and self._job.living())

    def error(self, message: str) -> CheckError:
        output = _tail(self._log, self._redact)
        return CheckError(f"{message}\nThe server's last output:{output}" if output else message)

    def start(self, timeout: float) -> None:
        address = self._request.address
        if is_listening(self._request):
            raise CheckError(
                f"something already answers at {address}. The check runs a server of its own, so "
                "stop that one, or use another port in the URL and in --start."
            )
        with uninterrupted():
            job = self._job = Job(self._line, self._log, self._log)

        def is_up() -> bool:
            if not job.living():
                code = job.shell.wait()
                hint = "" if code else " It must keep the server in the foreground."
                raise self.error(f"--start {_ending(code)}, and left no server running.{hint}")
            return is_listening(self._request)

        if not wait_until(is_up, timeout, pause=0.05):
            ports = ", ".join(map(str, sorted(self._ports() - {self._request.port})))
            hint = f"It listens on port {ports}." if ports else "If it is slow, raise --within."
            raise self.error(f"--start did not listen at {address} within {timeout:.0f} s. {hint}")

    def _ports(self) -> set[int]:
        ports = set()
        for pid in self._job.living() if self._job else ():
            with contextlib.suppress(psutil.Error):
                sockets = psutil.Process(pid).net_connections("tcp")
                ports |= {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
        return ports

    def owns_port(self) -> bool:
        """Whether a process of ours is what listens, which it is not under `docker run`."""
        return self._request.port in self._ports()

    def frozen(self) -> AbstractContextManager[None]:
        assert self._job
        return frozen(self._job)

    def stepping(self) -> AbstractContextManager[Stepper]:
        assert self._job
        return stepping(self._job)

    def kill(self) -> None:
        if self._job:
            self._job.kill()
        if not wait_until(lambda: not is_listening(self._request), _GRACE):
            raise CheckError(f"{self._request.address} still answers after --start was killed.")

    def stop(self) -> None:
        """End the server, and give it a moment to end what it runs elsewhere, as Docker does."""
        with uninterrupted():
            if job := self._job:
                job.living()
                job.signal(signal.SIGTERM)
                job.signal(signal.SIGCONT)
                wait_until(lambda: not job.living(), _GRACE)
                job.kill()

    def has_left_a_listener(self) -> bool:
        return bool(self._job) and not wait_until(lambda: not is_listening(self._request), 0.5)


class Counter:
    """Runs --count."""

    def __init__(self, line: str, redact: Redactor) -> None:
        self._line, self._redact = line, redact
        self._durations: list[float] = []

    def read(self, timeout: float) -> int:
        """Return the count. A failure is tried again, since the server may have held a lock."""
        began = time.monotonic()
        while True:
            tried = time.monotonic()
            try:
                number = self._run(min(timeout - (tried - began), _COUNT_TIMEOUT))
            except CheckError:
                if time.monotonic() - began > min(_COUNT_RETRY_TIME, timeout / 2):
                    raise
                time.sleep(0.1)
            else:
                self._durations.append(time.monotonic() - tried)
                return number

    def read_unless_blocked(self, timeout: float) -> int | None:
        """Return the count, or None if it fails or waits, as for a lock of the frozen server."""
        usual = sorted(self._durations)[len(self._durations) // 2]
        try:
            return self._run(min(timeout, _COUNT_TIMEOUT), blocked_after=2 * usual + 0.05)
        except CheckError:
            return None

    def _run(self, timeout: float, blocked_after: float | None = None) -> int:
        with contextlib.ExitStack() as stack:
            out, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            with uninterrupted():
                job = Job(self._line, out, errors)
                stack.callback(uninterrupted()(job.kill))
            assert job.shell.stdin
            job.shell.stdin.close()
            began = time.monotonic()

            def is_flooding() -> bool:
                return any(os.fstat(f.fileno()).st_size > _OUTPUT_BYTES for f in (out, errors))

            def is_over() -> bool:
                if job.shell.poll() is not None or is_flooding():
                    return True
                if blocked_after is None or time.monotonic() - began < blocked_after:
                    return False
                # On a busy machine a count is late without being blocked.
                busy = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
                return not any(status(pid) in busy for pid in job.pids())

            wait_until(is_over, timeout, pause=0.001)
            if is_flooding():  # which would soon fill the disk
                raise CheckError(
                    f"--count printed more than {_OUTPUT_BYTES >> 10} KB. It must print one number."
                )
            code = job.shell.poll()
            printed = os.pread(out.fileno(), _OUTPUT_BYTES, 0).decode(errors="replace")
            number, complaint = _number_in(printed), _tail(errors, self._redact)
            # `grep -c` exits with 1 when it counts nothing.
            if number is not None and (code == 0 or (code, number, complaint) == (1, 0, "")):
                return number
            if code is None:
                problem = f"did not end within {timeout:.0f} s"
            else:
                problem = _ending(code) if code else "must print one whole number"
            output = _tail(out, self._redact) + complaint
            raise CheckError(
                f"--count {problem}. It printed{':' + output if output else ' nothing.'}"
            )


def _number_in(printed: str) -> int | None:
    """Find the one line that is a number, as in psql's table, or the number of `wc -l FILE`."""
    numbers = re.findall(r"^[ \t|]*(\d{1,18})[ \t|\r]*$", printed, re.MULTILINE | re.ASCII)
    numbers = numbers or re.findall(r"\A\s*(\d{1,18}) \S+\s*\Z", printed, re.ASCII)
    return int(numbers[0]) if len(numbers) == 1 else None
