"""At most once."""

import time
from collections.abc import Sequence

from onceward.messaging import dead_letters, observed
from onceward.messaging.consuming.batch import log_failure
from onceward.messaging.consuming.group import PendingMessage
from onceward.messaging.consuming.stages import Bare
from onceward.messaging.consuming.worker import TICK, Worker
from onceward.runtime.flow import Flow, pause


class AckingFirst(Worker):
    """One message at a time, so that a death loses no more than that."""

    _unburied: dead_letters.DeadLetter | None = None

    def record(self) -> Flow[None]:
        if self._unburied and self.database:
            yield from self.database.transact(dead_letters.dead_letter, self._unburied)
        self._unburied = None

    def handle(self, picked: Sequence[PendingMessage]) -> Flow[None]:
        job, began = picked[0], time.monotonic()
        if job.letter and self.database:
            is_ours = yield from self.database.write(dead_letters.discard, job.letter)
        elif not (is_ours := (yield from self.ack_surely(job))):
            yield pause(TICK)
            return
        self.scheduler.remove([job], ack=False)
        if not is_ours:
            return
        runs = int(job.fault is None)
        handling = observed.handling(self.group, job, Bare(self.group).handle(job))
        if (error := (yield from handling) if runs else job.fault) is None:
            observed.count(self.group, "done")
        else:
            fate = "it is a dead letter" if self.database else "it is lost"
            log_failure(self.group, job, error, fate)
            self._unburied = self.group.letter(job, error, runs)
        self.scheduler.note_pace(1, time.monotonic() - began)
