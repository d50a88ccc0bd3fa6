"""Sends the requests of one key, retries them as a good client would, and counts their effects.

--count gives one number for the whole server, so only one key is in flight at a time, and each
change of that number belongs to that key's trial. The exception is a server that finishes a killed
request by itself, which kills.py and cases.py allow for.
"""

import time
import uuid
from dataclasses import dataclass, field

from onceward.check.client import Connection, Reply
from onceward.check.jobs import CheckError
from onceward.check.processes import Counter, Server
from onceward.check.redaction import Redactor
from onceward.check.report import Result, Verdict
from onceward.check.request import PLACEHOLDER, Request
from onceward.http.client.replies import retry_after

MAX_EFFECT_DELAY = 2.0
_FIRST_PAUSE, _MAX_PAUSE = 0.05, 2.0
_MAX_RETRY_AFTER = 5.0  # a longer pause could outlast the check, though the key is free
_FINAL_COUNT_TIME = 1.0
_RECOUNTS = 5


class OutOfTime(CheckError):
    def __init__(self) -> None:
        super().__init__("The time ran out. Raise --within.")


@dataclass
class Trial:
    """What was done with one key, and what came of it."""

    request: Request
    key: str = field(default_factory=lambda: str(uuid.uuid4()))
    steps: list[str] = field(default_factory=list)
    effects: int = 0
    """How far the count has moved."""
    retries: list[Reply] = field(default_factory=list)
    retry_at: float = 0.0
    success: Reply | None = None
    """The latest success that any attempt got, which promises the effect."""

    @property
    def is_open(self) -> bool:
        """Whether a good client would send the request again."""
        if not self.retries or (last := self.retries[-1]).asks_for_retry:
            return True
        # Some guards answer 500 while the key is locked, and run it again when the lock expires.
        is_stored = last.headers.get("idempotent-replayed", "").lower() == "true"
        return last.status >= 500 and not (is_stored or b"outcome-unknown" in last.body)

    def note(self, *replies: Reply | None) -> None:
        self.success = next((each for each in replies if each and each.is_success), self.success)

    def record(self, reply: Reply) -> None:
        self.note(reply)
        backoff = min(_FIRST_PAUSE * 2 ** min(len(self.retries), 10), _MAX_PAUSE)
        asked = min(retry_after(reply.headers), _MAX_RETRY_AFTER)
        self.retry_at = time.monotonic() + max(asked, backoff)
        self.retries.append(reply)


class Target:
    """The running server, with what is known of how it treats an ordinary request."""

    def __init__(
        self, request: Request, server: Server, counter: Counter, redact: Redactor, within: float
    ) -> None:
        self.request, self.server, self.counter, self.redact = request, server, counter, redact
        self._deadline = time.monotonic() + within
        self.total = 0
        """The latest count."""
        self.is_total_stale = False
        """Whether a request was abandoned before its effects were counted."""
        self.last_counted = Trial(request)
        self.unit = 1
        """How far one request moves the count."""
        self.latency = 0.0
        self._effect_delay = 0.0

    @property
    def time_left(self) -> float:
        return self._deadline - time.monotonic()

    def timeout(self) -> float:
        if (left := self.time_left) <= 0:
            raise OutOfTime
        return left

    def pause(self, seconds: float) -> None:
        time.sleep(max(min(seconds, self.time_left), 0))

    def connect(self, request: Request, key: str) -> Connection:
        if self.is_total_stale:  # or this key would be blamed for those effects
            self.settle(Trial(self.request), expects_effect=False)
            self.is_total_stale = False
        return Connection(request, key, self.timeout())

    def send(self, request: Request, key: str, timeout: float = float("inf")) -> Reply:
        with self.connect(request, key) as connection:
            connection.send()
            return connection.read(min(timeout, self.time_left))

    def retry_once(self, trial: Trial, timeout: float = float("inf")) -> None:
        self.pause(trial.retry_at - time.monotonic())
        reply = self.send(trial.request, trial.key, timeout)
        if reply.status or self.time_left > 0 or not trial.retries:
            trial.record(reply)
        if not reply.status and not self.server.is_running:
            trial.steps.append("The server ends by itself. Start it again.")
            self.restart()

    def retry(self, trial: Trial, patience: float | None = None) -> Reply:
        """Send the request until it has a final answer, or until the patience is used up."""
        patience = 2 + 3 * self.latency if patience is None else patience
        until = time.monotonic() + patience
        self.retry_once(trial, max(patience, 10))
        while trial.is_open and trial.retry_at < min(until, self._deadline):
            self.retry_once(trial, max(patience, 10))
        return trial.retries[-1]

    def restart(self) -> None:
        self.server.kill()
        self.server.start(self.timeout())

    def count(self, trial: Trial) -> None:
        for _ in range(_RECOUNTS):
            latest = self.counter.read(max(self.time_left, 0) + _FINAL_COUNT_TIME)
            # A pipeline such as `sqlite3 ... | wc -l` prints 0 when it meets a lock.
            if latest >= self.total:
                break
            self.timeout()
            self.pause(0.1)
        trial.effects += latest - self.total
        self.total, self.last_counted = latest, trial

    def settle(self, trial: Trial, *, expects_effect: bool) -> None:
        """Count once the effects have had time to show. A missing one is given longer."""
        self.pause(2 * self._effect_delay)
        self.count(trial)
        until = time.monotonic() + MAX_EFFECT_DELAY + 2 * self._effect_delay
        while expects_effect and trial.effects < self.unit and time.monotonic() < until:
            self.timeout()
            self.pause(0.05)
            self.count(trial)

    def ordinary(self, request: Request | None = None) -> tuple[Trial, Reply]:
        """Send a request with a new key, which must succeed and have its effect."""
        trial = Trial(request or self.request)
        reply = self.retry(trial)
        self.settle(trial, expects_effect=reply.is_success)
        if not reply.is_success or trial.effects != self.unit:
            self.timeout()
            raise CheckError(
                f"An ordinary request with a new key got {self.describe(reply)}, and moved the "
                f"count by {trial.effects} where earlier ones moved it by {self.unit}."
            )
        trial.steps.append(f"Send the request. It gets {reply}.")
        trial.retries.clear()
        trial.retry_at = 0
        return trial, reply

    def calibrate(self) -> None:
        """Learn how long a request takes and how far it moves the count, or say what is wrong."""
        try:
            self.total = self.counter.read(self.timeout())
        except CheckError:  # the first effect may be what makes the table or the file
            if self.time_left <= 0:
                raise
            self._succeed(Trial(self.request), is_first=True)
            self.total = self.counter.read(self.timeout())
        moves = []
        for is_first in (True, False):
            self._succeed(trial := Trial(self.request), is_first=is_first)
            answered = time.monotonic()
            self.count(trial)
            if trial.effects <= 0:
                self.settle(trial, expects_effect=True)
                if trial.effects > 0:
                    self._effect_delay = max(self._effect_delay, time.monotonic() - answered)
            self.pause(0.1)
            self.count(trial)
            if trial.effects <= 0:
                raise self._no_effect(trial, is_first=is_first)
            moves.append(trial.effects)
        if moves[0] != moves[1]:
            raise CheckError(
                f"one request moved --count by {moves[0]}, and the next by {moves[1]}. It must "
                "count only this request's effects, and nothing else may make them meanwhile."
            )
        self.unit = moves[0]

    def _succeed(self, trial: Trial, *, is_first: bool) -> None:
        began = time.monotonic()
        # A server may listen before it is ready, or before the one behind it does.
        reply = self.retry(trial, min(10, self.time_left / 3) if is_first else None)
        self.latency = time.monotonic() - began
        if reply.is_success:
            return
        if not is_first:
            hint = _UNIQUE_VALUES
        elif 300 <= reply.status < 400:
            hint = "The check follows no redirect, so give the final URL."
        else:
            hint = _HINTS.get(reply.status, "It must succeed before anything can be checked.")
        which = "the first request" if is_first else "a second request, with a new key,"
        raise self.server.error(f"{which} got {self.describe(reply)}. {hint}")

    def _no_effect(self, trial: Trial, *, is_first: bool) -> CheckError:
        hint = "It must count what the request makes, in the database that the server uses."
        return CheckError(
            f"a request with a new key got {self.describe(trial.retries[-1])}, but --count went "
            f"from {self.total - trial.effects} to {self.total}. "
            f"{hint if is_first else _UNIQUE_VALUES}"
        )

    def describe(self, reply: Reply) -> str:
        """Return the status, with the start of an error's body. A success may hold a secret."""
        said = reply.headers.get("location", "").encode() or reply.body
        text = "" if 200 <= reply.status < 300 else " ".join(self.redact.output(said).split())
        return f"{reply} ({text[:200]}{'...' * (len(text) > 200)})" if text else str(reply)

    def result(
        self, case: str, trial: Trial, verdict: Verdict, detail: str, last_step: str = ""
    ) -> Result:
        if verdict in (Verdict.OK, Verdict.SKIPPED):
            return Result(case, verdict, detail)
        steps = [
            "Start the server, run your --count, and set KEY=$(uuidgen).",
            f"The request is: {trial.request.as_curl(self.redact)}",
            *trial.steps,
            *filter(None, [last_step]),
            f"Run your --count. It has moved by {trial.effects}; one request moves it by "
            f"{self.unit}.",
        ]
        return Result(case, verdict, detail, steps)

    def grade(self, case: str, trial: Trial, if_ok: str) -> Result:
        """Judge a trial in which one request was sent several times."""
        if not trial.retries:
            return Result(case, Verdict.NOT_SHOWN, str(OutOfTime()))
        last, effects = trial.retries[-1], self.in_words(trial.effects)
        if trial.effects > self.unit:
            verdict, detail = Verdict.DOUBLED, f"One key had {effects}."
        elif trial.is_open:
            verdict, detail = Verdict.BLOCKED, f"Retries still got {last}, with {effects} so far."
        elif trial.effects < (self.unit if trial.success else 0):
            told = trial.success or last
            verdict, detail = Verdict.LOST, f"The client got {told}, but there was {effects}."
        elif last.is_success:
            verdict, detail = Verdict.OK, if_ok
        else:
            verdict, detail = Verdict.NO_ANSWER, f"Retries ended in {last}, with {effects}."
        earlier = ", ".join(dict.fromkeys(map(str, trial.retries[:-1])))
        got = f"{earlier}, and in the end " if earlier not in ("", str(last)) else ""
        step = f"Send the request again, and retry if told to. It gets {got}{self.describe(last)}."
        return self.result(case, trial, verdict, detail, step)

    def in_words(self, moved: int) -> str:
        whole, part = divmod(moved, self.unit)
        if part or moved < 0:
            return f"a count of {moved} where one request makes {self.unit}"
        return {0: "no effect", 1: "one effect"}.get(whole, f"{whole} effects")


_UNIQUE_VALUES = (
    f"If a value must be new in each request, write {PLACEHOLDER} for it in --data or the URL."
)
_HINTS = {
    **dict.fromkeys((401, 403), "Give valid credentials with --header."),
    **dict.fromkeys((400, 415, 422), "Give a body that the API accepts with --data."),
    404: "Check the URL's path.",
    405: "Check the URL's path, or give another --method.",
    409: _UNIQUE_VALUES,
}
