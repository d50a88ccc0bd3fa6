"""Runs each case against the server, and judges it."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from onceward.check.client import Reply
from onceward.check.jobs import CheckError, exiting_on_signals
from onceward.check.kills import Killer, Miscounted, Missed
from onceward.check.processes import Counter, Server
from onceward.check.redaction import Redactor
from onceward.check.report import CASES, Report, Result, Verdict
from onceward.check.request import Request, shell_word
from onceward.check.trials import MAX_EFFECT_DELAY, OutOfTime, Target, Trial

_DUPLICATES = 5  # which is the shortest listen queue among common servers
_ROUNDS = 5
_TIME_FOR_ROUNDS = 1.5
_KILLS = ("kill-after", "kill-before", "kill-after", "kill-after", "kill-after")
# A killed request's key is often held for 30 s, and only a retry after that shows what it does.
_TIME_FOR_A_LEASE = 37.0
_TIME_FOR_A_KILL = 12.0


@dataclass(frozen=True)
class Plan:
    request: Request
    start: str
    count: str
    within: float
    other_body: Request | None = None
    other_caller: Request | None = None
    skip: Collection[str] = ()


def check(plan: Plan, progress: Callable[[str], None]) -> Report:
    """Start the server, run the cases, and end the server. A faulty setup raises CheckError."""
    began = time.monotonic()
    requests = [each for each in (plan.request, plan.other_body, plan.other_caller) if each]
    redact = Redactor(requests, [plan.start, plan.count])
    with tempfile.TemporaryFile("a+b") as log, exiting_on_signals():
        server = Server(plan.start, plan.request, redact, log)
        target = Target(plan.request, server, Counter(plan.count, redact), redact, plan.within)
        try:
            progress("Starting the server")
            server.start(plan.within / 2)
            progress("Sending ordinary requests")
            target.calibrate()
            results = _Cases(plan, target, progress).run()
        finally:
            server.stop()
            if server.has_left_a_listener():
                progress(f"{plan.request.address} still answers: end what --start left running")
    return Report(results, time.monotonic() - began)


class _Cases:
    def __init__(self, plan: Plan, target: Target, progress: Callable[[str], None]) -> None:
        self._plan, self._target, self._progress = plan, target, progress
        self._results: dict[str, list[Result]] = {case: [] for case in CASES}
        self._open: list[tuple[str, Trial]] = []
        """The trials that a good client would still retry, each with its case."""
        self._killed: list[tuple[str, Trial]] = []
        """These are graded together at the end."""
        self._if_ok: dict[str, str] = {}
        self._latenesses: list[float] = []
        self._killer = Killer(target)
        self._last_case = ""

    def run(self) -> list[Result]:
        for case in self._plan.skip:
            self._add(Result(case, Verdict.SKIPPED, "You gave --skip."))
        for case, exercise in (
            ("repeat", self._repeat),
            ("concurrent", self._concurrent),
            ("other-body", self._other_body),
            ("other-credentials", self._other_credentials),
            ("lost-reply", self._lost_reply),
        ):
            if case not in self._plan.skip:
                self._progress(CASES[case])
                with self._exercising(case):
                    exercise(case)
        if kills := [case for case in _KILLS if case not in self._plan.skip]:
            self._kill(kills)
        self._retry_open_trials()
        self._reconcile()
        for case, trial in self._killed:
            self._add(self._target.grade(case, trial, self._if_ok[case]))
        if Report(self._worst(), 0).outcome == "passed":
            with self._exercising(self._last_case):
                self._count_late_effects(self._last_case)
        return self._worst()

    def _worst(self) -> list[Result]:
        return [min(each, key=lambda r: r.verdict.rank) for each in self._results.values()]

    def _add(self, result: Result) -> None:
        self._results[result.case].append(result)

    def _has_failed(self, case: str) -> bool:
        return any(result.verdict.is_failure for result in self._results[case])

    @contextlib.contextmanager
    def _exercising(self, case: str) -> Iterator[None]:
        self._last_case = case
        try:
            yield
        except CheckError as error:
            self._abandon(case, error)

    def _abandon(self, case: str, error: CheckError) -> None:
        self._target.is_total_stale = True
        reason = str(error if self._target.time_left > 0 else OutOfTime())
        self._add(Result(case, Verdict.NOT_SHOWN, reason))

    def _conclude(self, case: str, trial: Trial) -> None:
        """Count a trial that has been retried, and grade it unless it is still open."""
        self._target.settle(trial, expects_effect=bool(trial.success) and not trial.is_open)
        may_hold_anothers = case in _KILLS and any(not each.effects for _, each in self._killed)
        if trial.is_open and (trial.effects <= self._target.unit or may_hold_anothers):
            self._open.append((case, trial))
        else:
            self._grade(case, trial)

    def _grade(self, case: str, trial: Trial) -> None:
        if case not in _KILLS:
            self._add(self._target.grade(case, trial, self._if_ok[case]))

    def _repeat(self, case: str) -> None:
        target = self._target
        trial, first = target.ordinary()
        # A server with several processes may remember a key in only one of them.
        replies: list[Reply] = []
        until = time.monotonic() + _TIME_FOR_ROUNDS
        while len(replies) < 2 * _ROUNDS and (not replies or time.monotonic() < until):
            trial.retry_at = 0
            replies.append(target.retry(trial))
        target.settle(trial, expects_effect=True)
        trial.steps.append(f"Send it again{_times(len(replies))}. It gets {_listed(replies)}.")
        if trial.effects > target.unit:
            verdict, detail = Verdict.DOUBLED, f"One key had {target.in_words(trial.effects)}."
        elif trial.effects < target.unit:
            verdict, detail = Verdict.LOST, "A repeat took the effect away."
        elif all(reply.repeats(first) for reply in replies):
            verdict, detail = Verdict.OK, "One effect, and each repeat got the first response."
        elif all(reply.is_success for reply in replies):
            verdict, detail = Verdict.OK, "One effect, though a repeat's response was not the same."
        else:
            target.timeout()
            verdict, detail = Verdict.NO_ANSWER, f"One effect, but repeats got {_listed(replies)}."
        self._add(target.result(case, trial, verdict, detail))

    def _concurrent(self, case: str) -> None:
        target, until = self._target, time.monotonic() + _TIME_FOR_ROUNDS
        self._if_ok[case] = f"{_DUPLICATES} at once had one effect."
        for _ in range(_ROUNDS):
            trial = Trial(target.request)
            with contextlib.ExitStack() as stack:
                connections = [
                    stack.enter_context(target.connect(trial.request, trial.key))
                    for _ in range(_DUPLICATES)
                ]
                with target.server.frozen():  # so that all have arrived before any is answered
                    for connection in connections:
                        connection.send()
                replies = [connection.read(target.time_left) for connection in connections]
            trial.note(*replies)
            if sum(bool(reply.status) for reply in replies) < 2:
                raise CheckError(f"The duplicates got {_listed(replies)}.")
            trial.steps.append(
                f"Send the request {_DUPLICATES} times at once. They get {_listed(replies)}."
            )
            target.retry(trial)
            self._conclude(case, trial)
            if self._has_failed(case) or time.monotonic() > until:
                return

    def _lost_reply(self, case: str) -> None:
        target = self._target
        self._if_ok[case] = "One effect, and the retry got an answer."
        for wait, when in (
            (None, "throw its response away"),
            (target.latency / 2, f"reset the connection after {target.latency * 500:.1f} ms"),
            (0.0, "close the connection at once"),
        ):
            trial = Trial(target.request)
            with target.connect(trial.request, trial.key) as connection:
                connection.send()
                if connection.reply:
                    raise CheckError(f"The request got {connection.reply}.")
                trial.note(connection.poll(target.time_left if wait is None else wait))
                connection.close(reset=wait != 0)
            trial.steps.append(f"Send the request, and {when}.")
            target.retry(trial)
            target.pause(target.latency)  # the first attempt may still be running
            self._conclude(case, trial)
            if self._has_failed(case):
                return

    def _try_alone(self, request: Request) -> Reply | None:
        """Send a variant with a key of its own, and return its refusal if it has no effect.

        Without this, an invalid body or token would pass for a reused key that was noticed.
        """
        reply = self._target.retry(trial := Trial(request))
        self._target.settle(trial, expects_effect=reply.is_success)
        return None if trial.effects > 0 else reply

    def _reuse(self, original: Request, variant: Request, how: str) -> tuple[Trial, Reply, Reply]:
        """Send a request, and then a variant with its key. Return the two replies."""
        target = self._target
        trial, first = target.ordinary(original)
        trial.request = variant
        second = target.retry(trial, patience=0.5)
        trial.request = original
        if second.is_success:
            target.pause(target.latency)
        target.settle(trial, expects_effect=True)
        if not second.status or (second.status >= 500 and trial.effects == target.unit):
            raise CheckError(f"The second request got {target.describe(second)}.")
        trial.steps.append(f"Send it with the same key and {how}. It gets {second}.")
        return trial, first, second

    def _other_body(self, case: str) -> None:
        target, given = self._target, self._plan.other_body
        for variant in [given] if given else target.request.with_other_bodies():
            if not (refusal := self._try_alone(variant)):
                break
        how = f"the body {shell_word(target.redact(variant.body))}"
        trial, first, second = self._reuse(target.request, variant, how)
        if trial.effects > target.unit:
            verdict, detail = Verdict.DOUBLED, "The other body ran too, so one key had two effects."
        elif second.repeats(first) or (second.is_success and not refusal):
            verdict = Verdict.LOST
            got = "the first one's response" if second.repeats(first) else second
            detail = f"The other body got {got}, and was never carried out."
        elif refusal and _is_same_refusal(refusal, second):
            verdict = Verdict.NOT_SHOWN if given else Verdict.SKIPPED
            detail = f"The other body gets {refusal} with any key. Give a valid --other-data."
        else:
            verdict, detail = Verdict.OK, f"It was refused with {second}."
        self._add(target.result(case, trial, verdict, detail))

    def _other_credentials(self, case: str) -> None:
        target, original, given = self._target, self._target.request, self._plan.other_caller
        is_anonymous = not (given or original.has_credentials)
        variant = given or original.with_made_up_credentials()
        refusal = self._try_alone(variant)
        names = ", ".join(
            name for name, value in variant.headers if (name, value) not in original.headers
        )
        how = f"{'another caller' if given else 'a made-up value'} in {names}"
        trial, first, second = self._reuse(original, variant, how)
        if trial.effects > target.unit:
            verdict, detail = Verdict.OK, "It ran as the other caller's own request."
        elif is_anonymous and (second.is_success or second.repeats(first) or refusal):
            verdict = Verdict.SKIPPED
            detail = "The request has no credentials. If the API has callers, give --header."
        elif second.repeats(first):
            verdict, detail = Verdict.LEAKED, "The other caller was given the first one's response."
        elif refusal and _is_same_refusal(refusal, second):
            verdict = Verdict.NOT_SHOWN if given else Verdict.SKIPPED
            detail = f"The other caller gets {refusal} with any key. Give a valid --other-header."
        elif second.is_success:
            verdict, detail = Verdict.LOST, f"The other caller got {second}, but had no effect."
        else:
            verdict, detail = Verdict.OK, f"It was refused with {second}."
        self._add(target.result(case, trial, verdict, detail))

    def _kill(self, wanted: list[str]) -> None:
        """Make the kills first and the retries afterwards, so that the leases run out together."""
        target, killer = self._target, self._killer
        killer.resumable = next((trial for _, trial in self._open if not trial.effects), None)
        cases, killed = list(dict.fromkeys(wanted)), set[str]()
        self._if_ok["kill-before"] = "One effect, and the retry got an answer."
        reason = str(OutOfTime())
        try:
            killer.check_setup()
        except CheckError as error:
            wanted, reason = [], str(error) if target.time_left > 0 else reason
        for case in wanted:
            if case in killed and target.time_left < _TIME_FOR_A_LEASE:
                self._retry_open_trials()
                if target.time_left < _TIME_FOR_A_KILL:
                    break
            if self._has_failed(case):
                continue
            self._progress(CASES[case] + ", again" * (case in killed))
            try:
                self._kill_once(case, is_first=case not in killed)
                killed.add(case)
            except Missed as miss:
                reason = str(miss)
            except CheckError as error:
                if target.time_left > 0:
                    self._abandon(case, error)
                    reason = str(error)
                break
        for case in cases:
            if case not in killed:
                self._add(Result(case, Verdict.NOT_SHOWN, reason))

    def _kill_once(self, case: str, *, is_first: bool) -> None:
        target = self._target
        patience = target.time_left / 2 if is_first else min(target.time_left / 2, 5)
        try:
            kill = self._killer.kill(before=case == "kill-before", patience=patience)
        except Miscounted as wrong:
            effects = wrong.trial.effects
            verdict = Verdict.DOUBLED if effects > target.unit else Verdict.LOST
            detail = f"A request that was not killed had {target.in_words(effects)}."
            self._add(target.result(case, wrong.trial, verdict, detail))
            return
        if kill.vanished:
            detail = (
                f"The count fell by {kill.vanished} in the restart. The effects are not durable, "
                "or --start resets them."
            )
            self._add(target.result(case, kill.trial, Verdict.LOST, detail))
            return
        self._open.append((case, kill.trial))
        self._killed.append((case, kill.trial))
        if case == "kill-after":
            self._latenesses.append(kill.lateness)
            self._if_ok[case] = (
                f"One effect. Killed{_times(len(self._latenesses)) or ' once'}, within "
                f"{max(self._latenesses) * 1000:.2f} ms of it."
            )

    def _retry_open_trials(self) -> None:
        """Retry them in turn, until each has a final answer or the time is up."""
        target, announced = self._target, 0.0
        while self._open:
            self._open.sort(key=lambda entry: entry[1].retry_at)
            case, trial = self._open.pop(0)
            if self._has_failed(case):
                continue
            if target.time_left <= max(trial.retry_at - time.monotonic(), 0):
                self._grade(case, trial)
                continue
            if time.monotonic() > announced + 10:
                announced = time.monotonic()
                self._progress(
                    f"Retrying until each key has an answer, for up to {target.time_left:.0f} s"
                )
            with self._exercising(case):
                try:
                    target.retry_once(trial)
                    self._conclude(case, trial)
                except CheckError:
                    if trial.effects < target.unit:  # its effect may only be uncounted
                        self._killed = [entry for entry in self._killed if entry[1] is not trial]
                    raise

    def _reconcile(self) -> None:
        """Give each killed request the effect that it made while another key was being counted.

        A server may resume a killed request in the background. One key then seems to lack its
        effect, and another seems to have two. A loss and a double look the same, so the kill is
        made once more while no other key is open.
        """
        unit, killed = self._target.unit, list(self._killed)
        for case, trial in killed:
            other = next((each for _, each in killed if each.effects >= 2 * unit), None)
            if other and trial.success and not trial.effects and not self._fails_alone(case):
                other.effects, trial.effects = other.effects - unit, unit

    def _fails_alone(self, case: str) -> bool:
        """Run the case once more. If it cannot be finished, that leaves it undecided."""
        target, earlier = self._target, len(self._killed)
        self._progress(f"{CASES[case]}, with no other key open")
        with self._exercising(case):
            self._kill_once(case, is_first=True)
            self._retry_open_trials()
        alone = [target.grade(case, trial, "") for _, trial in self._killed[earlier:]]
        return self._has_failed(case) or any(result.verdict.is_failure for result in alone)

    def _count_late_effects(self, case: str) -> None:
        """Wait for the effects of the last requests, which no later trial would count."""
        target, trial, before = self._target, self._target.last_counted, self._target.total
        if target.time_left <= 0:  # a request may have been abandoned with its effect uncounted
            return
        self._progress("Waiting for late effects")
        owed = sum(max(target.unit - each.effects, 0) for _, each in self._killed)
        target.pause(MAX_EFFECT_DELAY)
        target.count(trial)
        if not 0 <= (moved := target.total - before) <= owed:
            verdict = Verdict.DOUBLED if moved > 0 else Verdict.LOST
            detail = f"The count moved by {moved} more after the last response."
            self._add(
                target.result(case, trial, verdict, detail, f"Wait {MAX_EFFECT_DELAY:.0f} s.")
            )


def _is_same_refusal(one: Reply, other: Reply) -> bool:
    types = [reply.headers.get("content-type") for reply in (one, other)]
    return one.status == other.status and types[0] == types[1]


def _listed(replies: list[Reply]) -> str:
    return " and ".join(dict.fromkeys(map(str, replies)))


def _times(number: int) -> str:
    return "" if number == 1 else f" {number} times"
