"""Which of the waiting jobs may run next, and how many."""

import math
import time
from collections import OrderedDict
from collections.abc import Iterable

from onceward.messaging.consuming.delivery_buffer import DeliveryBuffer
from onceward.messaging.consuming.group import ConsumerConfig, PendingMessage

# A batch holds its row locks to its end, so it takes no new message after this long.
MAX_BATCH_SECONDS = 0.1
# They share one commit of their marks.
_BATCHES_AT_ONCE = 4
_WORK_AHEAD, _MAX_AHEAD = 0.25, 500


class Scheduler:
    def __init__(self, group: ConsumerConfig, buffer: DeliveryBuffer) -> None:
        self._group, self._buffer = group, buffer
        self._waiting: OrderedDict[PendingMessage, None] = OrderedDict()
        self._pace = 0.0
        self.letters: set[bytes] = set()
        self.next_due = math.inf

    def __len__(self) -> int:
        return len(self._waiting)

    def add_letter(self, job: PendingMessage) -> None:
        assert job.letter
        self.letters.add(job.letter)
        self._waiting[job] = None
        self._waiting.move_to_end(job, last=False)

    def pick(self) -> list[PendingMessage]:
        """In order of arrival, leaving out each key that has a job in wait."""
        for delivery in self._buffer.take_arrivals():
            self._waiting[self._group.job(delivery)] = None
        size = self._group.batch
        most = min(size * _BATCHES_AT_ONCE if size > 1 else 1, self._within(MAX_BATCH_SECONDS))
        now, held_back, self.next_due = time.monotonic(), 0, math.inf
        chosen: dict[bytes, PendingMessage] = {}
        ids: set[bytes] = set()
        keys: set[object] = set()
        lost = []
        for job in self._waiting:
            if job.delivery.ownership.is_over:
                lost.append(job)
            elif job.not_before > now or job.id in ids or (job.key is not None and job.key in keys):
                held_back += not job.letter
                keys.add(job.key)
                if job.not_before > now:
                    ids.add(job.id)
                    self.next_due = min(self.next_due, job.not_before)
            elif (twin := chosen.setdefault(job.id, job)) is not job:
                # A duplicate waits for the next batch. One that will run keeps its place too.
                if twin.key != job.key or not self._group.is_atomic:
                    keys.add(job.key)
            elif len(chosen) == most:
                break
        self._buffer.held_back = held_back
        self.remove(lost, ack=False)
        return list(chosen.values())

    def remove(self, jobs: Iterable[PendingMessage], *, ack: bool) -> None:
        deliveries = []
        for job in jobs:
            del self._waiting[job]
            if job.letter:
                self.letters.discard(job.letter)
            else:
                deliveries.append(job.delivery)
        if deliveries:
            self._buffer.release(deliveries, ack=ack)

    def note_pace(self, count: int, seconds: float) -> None:
        """A consumer with a slow handler takes little, and leaves the rest to others."""
        self._pace = (seconds / count + (self._pace or seconds / count)) / 2
        self._buffer.wanted = min(self._within(_WORK_AHEAD), 4 * self._buffer.wanted)

    def _within(self, seconds: float) -> int:
        return max(int(seconds / max(self._pace, seconds / _MAX_AHEAD)), 1)
