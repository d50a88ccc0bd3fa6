"""Kills the server at a chosen point of a request.

The gap between an effect and the record of its key can be shorter than a millisecond, and a count
takes many. So the server is frozen with SIGSTOP, let run for a moment, frozen again and counted.

Each step is measured. If the effect shows after a long one, the server may be past the gap, and a
kill would prove nothing. That request is left to finish, and a new one is tried. Each try shows how
much work comes before the effect, so the next one runs through most of that work without counting.
"""

import time
from dataclasses import dataclass

from onceward.check.client import Connection
from onceward.check.jobs import CheckError
from onceward.check.stepping import Stepper
from onceward.check.trials import Target, Trial

_LONG_STEP = 200e-6
# How far the server runs between two counts. It is further for a long request, to save time.
_MIN_SPACING, _MAX_SPACING, _SPACING_SHARE = 50e-6, 250e-6, 1 / 200
_MAX_LATENESS, _RELAXED_LATENESS = 200e-6, 500e-6
_MISSES_BEFORE_RELAXING = 12
_MANY_COUNTS = 30
_WARM_UPS, _TIME_FOR_WARM_UPS = 4, 0.2


class Missed(CheckError):
    """No request could be stopped at the point that was wanted."""


class Miscounted(Exception):
    """A request that was not killed had more effects than one, or fewer."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial


@dataclass
class Kill:
    trial: Trial
    lateness: float
    """The longest that a thread ran unobserved around the moment of the effect."""
    vanished: int = 0
    """How much of what earlier requests added to the count was gone after the restart."""


class Killer:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._lead: float | None = None
        """How long the server may run uncounted, which is until shortly before the effect."""
        self._misses = 0
        self.resumable: Trial | None = None
        """The latest request that was cut short, which the server may yet finish by itself."""

    def check_setup(self) -> None:
        target = self._target
        if not target.server.owns_port():
            raise CheckError(
                "No process of --start is what listens, so it cannot be killed. Run the server "
                "itself in the foreground, and not in a container or through a service manager."
            )
        with target.server.frozen():
            if all(target.counter.read_unless_blocked(target.timeout()) is None for _ in range(3)):
                raise CheckError(
                    "--count does not work while the server is frozen. It must read the database "
                    "or the file itself, and --start must not be what runs that database."
                )

    def kill(self, *, before: bool, patience: float) -> Kill:
        """Kill the server in a request and start it again. The request is left to be retried."""
        target, until = self._target, time.monotonic() + patience
        self._warm_up()
        while time.monotonic() < until:
            trial = Trial(target.request)
            with target.connect(trial.request, trial.key) as connection:
                with target.server.stepping() as stepper:
                    connection.send()
                    lateness = self._advance(stepper, connection, before, until)
                    if lateness is not None:
                        target.server.kill()
                if lateness is not None:
                    self._misses = 0
                    trial.note(connection.poll())
                    return self._restart(trial, lateness, before)
                self._misses += 1
                reply = connection.read(target.time_left)
            trial.record(reply)
            trial.steps.append("During the next step, pause the server with SIGSTOP many times.")
            self._settle_unkilled(trial)
        raise Missed(
            "The server could not be stopped close enough to the effect in time. Use a faster "
            "--count or a quieter machine, or raise --within."
        )

    def _warm_up(self) -> None:
        """A server's first requests take more work than the rest, so they are not stepped."""
        until = time.monotonic() + _TIME_FOR_WARM_UPS
        for _ in range(_WARM_UPS):
            reply = self._target.retry(trial := Trial(self._target.request))
            self._settle_unkilled(trial)
            if not reply.is_success:
                self._target.timeout()
                raise CheckError(f"A request with a new key got {self._target.describe(reply)}.")
            if time.monotonic() > until:
                return

    def _settle_unkilled(self, trial: Trial) -> None:
        """Count a request that was not killed. An extra effect may be from one that resumed."""
        target = self._target
        target.settle(trial, expects_effect=bool(trial.success))
        extra = trial.effects - target.unit
        if extra > 0 and self.resumable:
            self.resumable.effects += extra
        elif extra > 0 or trial.effects < (target.unit if trial.success else 0):
            trial.steps.append(f"Send the request. It gets {trial.retries[-1]}.")
            raise Miscounted(trial)

    def _count(self) -> int | None:
        """Return how far the count has moved, or None if a lock of the frozen server blocks it."""
        target = self._target
        count = target.counter.read_unless_blocked(target.timeout())
        # A pipeline such as `sqlite3 ... | wc -l` prints 0 when it meets a lock.
        return None if count is None or count < target.total else count - target.total

    def _search(self, stepper: Stepper, connection: Connection, until: float) -> None:
        """Learn in long steps about how much work comes before the effect."""
        ran = 0.0
        while time.monotonic() < until and not _is_refused(connection):
            step = stepper.step(max(_LONG_STEP, ran / 5))
            if self._count():
                self._lead = 0.7 * ran
                return
            ran += step

    def _advance(
        self, stepper: Stepper, connection: Connection, before: bool, until: float
    ) -> float | None:
        """Step to the point of the kill and return its lateness, or return None for a miss."""
        if (lead := self._lead) is None:
            self._search(stepper, connection, until)
            return None
        spacing = min(max(lead * _SPACING_SHARE, _MIN_SPACING), _MAX_SPACING)
        is_relaxed = self._misses >= _MISSES_BEFORE_RELAXING
        allowed = _RELAXED_LATENESS if is_relaxed else max(_MAX_LATENESS, 2 * spacing)
        ran = counted = lateness = 0.0
        counts, is_early = 0, False
        while time.monotonic() < until:
            if lead - ran > _LONG_STEP / 2:
                ran += stepper.step(max((lead - ran) / 2, _LONG_STEP))
                continue
            if counts and ran - counted < spacing:
                ran += stepper.short_step()
                continue
            moved, lateness = self._count(), max(lateness, ran - counted)
            if moved:
                if not is_early or counts > _MANY_COUNTS:
                    self._lead = lead * (1.15 if is_early else 0.8)
                return lateness if lateness <= allowed and not before else None
            if moved is not None:  # the whole gap can lie between two counts that are blocked
                lateness, is_early = 0.0, True
                if before:
                    return lateness
            if _is_refused(connection):
                return None
            counted, counts = ran, counts + 1
        return None

    def _restart(self, trial: Trial, lateness: float, before: bool) -> Kill:
        target = self._target
        point = "just before it makes its effect" if before else "right after its effect commits"
        answered = f" It has answered {trial.success} by then." if trial.success else ""
        trial.steps += [
            f"Send the request, and kill -9 the server {point}. To hit that moment, have the "
            f"handler send SIGKILL to the server's processes there.{answered}",
            "Start the server again.",
        ]
        self.resumable = trial
        target.server.start(target.timeout())
        target.settle(trial, expects_effect=False)
        return Kill(trial, lateness, vanished=max(-trial.effects, 0))


def _is_refused(connection: Connection) -> bool:
    reply = connection.poll()
    return reply is not None and not reply.is_success
