"""The scheduler, which holds one topic's pending messages and picks those that may run next."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from onceward.messaging.brokers.base import Guarantee
from onceward.messaging.consuming import runners
from onceward.messaging.consuming.config import ConsumerConfig, PendingMessage
from onceward.messaging.consuming.fetcher import DeliveryBuffer
from onceward.messaging.consuming.runners import Runners
from onceward.storage.sql.dialects import MAX_LISTED

# A worker fetches as many messages ahead as it can handle in this time.
_PREFETCH_SECONDS, _MAX_PREFETCH_MESSAGES = 0.25, 500
_MAX_PARKED_AT_ONCE, _MAX_KEYS_IN_A_ROUND = 500, 2000
# What a job leaves undone must be marked again, so it is planned to end well within its time.
_SHARE_OF_A_JOB = 2 / 3
# Messages from the store go first in all but one of so many picks, so that a key can catch up.
_PICKS_PER_BROKERS_TURN = 4


class Scheduler:
    def __init__(
        self,
        config: ConsumerConfig,
        buffer: DeliveryBuffer,
        on_stored_removal: Callable[[PendingMessage, bool], None],
    ) -> None:
        """`on_stored_removal` hears of each message from the store that leaves, and if finished."""
        self._config, self._buffer, self._on_stored_removal = config, buffer, on_stored_removal
        self._from_broker: dict[PendingMessage, None] = {}
        self._from_store: dict[PendingMessage, None] = {}
        self._in_flight: set[PendingMessage] = set()
        # Keys take turns. A broker may deliver a few keys' backlog at a time, and if the oldest
        # always went first, the last keys would be left with too few others to run beside them.
        is_plain = not (config.handler.takes_batch or config.guarantee is Guarantee.AT_MOST_ONCE)
        self._takes_turns = config.concurrency > 1 and is_plain
        self._served: set[object] = set()
        self._seconds_per_message = 0.0
        self._picks = self._parking = 0
        self._prefetch = buffer.wanted
        self.next_due = math.inf
        """When to pick again, unless something happens before."""

    @property
    def has_stored(self) -> bool:
        return bool(self._from_store)

    @property
    def room_for_stored(self) -> int:
        """How many messages to take from the store now."""
        config = self._config
        wanted = config.batch if config.handler.takes_batch else self._messages_in_a_job()
        wanted = min(max(wanted, 2 * (config.concurrency > 1)) * config.concurrency, MAX_LISTED)
        waiting = sum(each not in self._in_flight for each in self._from_store)
        return wanted - waiting if waiting <= wanted // 2 else 0

    def take_arrivals(self) -> None:
        identify = self._config.identify
        self._from_broker |= dict.fromkeys(map(identify, self._buffer.take_arrivals()))

    def add_stored(self, messages: Iterable[PendingMessage]) -> None:
        self._from_store |= dict.fromkeys(messages)

    def pick(self, queue: Runners, *, is_probe: bool = False) -> list[PendingMessage]:
        """Return messages in order of arrival, but none behind one of its key that has to wait.

        They are in flight until `land` or `remove`.
        """
        self._picks += 1
        sources = [self._from_store, self._from_broker]
        if is_brokers_turn := not (self._from_store and self._picks % _PICKS_PER_BROKERS_TURN):
            sources.reverse()
        extra = _MAX_PARKED_AT_ONCE if is_probe else self._parking * is_brokers_turn
        limit, keys, per_key = (min(each + extra, MAX_LISTED) for each in self._limits(queue))
        picked, held_back = self._choose(itertools.chain(*sources), limit, keys, per_key)
        self._in_flight.update(picked)
        if self._served:
            limit, keys = limit - len(picked), keys - len(self.jobs_of(picked, 0))
            if (limit and keys) or len(self._served) > _MAX_KEYS_IN_A_ROUND:
                self._served = set()
                more, held_back = self._choose(itertools.chain(*sources), limit, keys, per_key)
                self._in_flight.update(more)
                picked += more
        if self._takes_turns:
            self._served |= {each.order_key for each in picked} - {None}
        self._note_in_flight()
        # Those that cannot run must not keep the fetcher from finding others that can.
        if self._config.concurrency > 1:
            held_back = len(self._in_flight) + (held_back if queue.room > len(picked) else 0)
        self._buffer.held_back = min(held_back, len(self._from_broker))
        self._buffer.wanted = max(self._prefetch, 2 * self._parking, extra)
        return picked

    def jobs_of(self, messages: Sequence[PendingMessage], free: int) -> list[list[int]]:
        """Deal messages out to jobs, and return each job's indexes. A key is in one job only."""
        config = self._config
        count = len(messages)
        if config.concurrency == 1 or config.handler.takes_batch:
            count = min(max(free, 1), count)
        jobs: list[list[int]] = [[] for _ in range(count)]
        job_of: dict[object, int] = {}
        for index, pending in enumerate(messages):
            key = pending if pending.order_key is None else pending.order_key
            jobs[job_of.setdefault(key, len(job_of) % count)].append(index)
        return [*filter(None, jobs)]

    def land(self, messages: Iterable[PendingMessage]) -> None:
        """Let messages that were picked, and are not finished, be picked again."""
        self._in_flight.difference_update(messages)
        self._note_in_flight()

    def remove(self, messages: Sequence[PendingMessage], *, is_finished: bool, ack: bool) -> None:
        deliveries = []
        for pending in messages:
            if pending.is_from_broker:
                del self._from_broker[pending]
                deliveries.append(pending.delivery)
            else:
                del self._from_store[pending]
                self._on_stored_removal(pending, is_finished)
        if deliveries:
            self._buffer.release(deliveries, ack=ack)
        if messages:
            self.land(messages)

    def drop_stored(self) -> None:
        """Give up the messages from the store, at the end of a run."""
        waiting = [each for each in self._from_store if each not in self._in_flight]
        self.remove(waiting, is_finished=False, ack=False)

    def unblock(self) -> None:
        """Have the messages that wait behind dead letters look again."""
        self._buffer.late = 0
        for pending in self._from_broker:
            if pending.is_blocked:
                pending.is_blocked, pending.not_before = False, 0.0

    def has_only_late_messages(self, patience: float) -> bool:
        """Return whether each message waits for longer than `patience`, or behind one that does."""
        deadline, late, keys = time.monotonic() + patience, 0, set()
        for pending in self._from_broker:
            if pending.is_blocked or pending.not_before > deadline or pending.order_key in keys:
                late += 1
                keys |= {pending.order_key} - {None}
        self._buffer.late = late
        return late == len(self._from_broker) and not self._from_store

    def note_speed(self, count: int, seconds: float) -> None:
        """Fit the prefetch to the handler's speed, so a slow consumer leaves the rest to others."""
        config, latest = self._config, seconds / count
        self._seconds_per_message = (latest + (self._seconds_per_message or latest)) / 2
        each = self._messages_in(_PREFETCH_SECONDS)
        if config.handler.takes_batch:
            each = max(each, 2 * config.batch)
        wanted = min(each * config.concurrency, 4 * _MAX_PREFETCH_MESSAGES)
        self._prefetch = min(wanted, 4 * self._prefetch)

    def note_parked(self, count: int) -> None:
        """Parking takes no handler's time, so the next pick may be larger by more than this."""
        self._parking = min(max(2 * count, self._parking // 2), _MAX_PARKED_AT_ONCE)

    def _limits(self, queue: Runners) -> tuple[int, int, int]:
        """Return the most messages to pick, the most keys, and the most messages of one key."""
        config = self._config
        if config.handler.takes_batch:
            return config.batch * queue.free, MAX_LISTED, config.batch
        if config.guarantee is Guarantee.AT_MOST_ONCE:  # a death loses all that is picked
            return queue.free, queue.free, 1
        in_a_job, room = self._messages_in_a_job(), queue.room
        if config.concurrency == 1:
            return in_a_job, in_a_job, in_a_job
        return max(config.batch, room), room, in_a_job

    def _choose(
        self, waiting: Iterator[PendingMessage], limit: int, keys: int, per_key: int
    ) -> tuple[list[PendingMessage], int]:
        """Return the messages to pick, and how many others were passed over."""
        config, now, self.next_due = self._config, time.monotonic(), math.inf
        picked: dict[bytes, PendingMessage] = {}
        counts: Counter[object] = Counter()
        held_ids = {each.inbox_id for each in self._in_flight}
        held_keys: set[object] = {each.order_key for each in self._in_flight} - {None}
        held_keys |= self._served
        acks_first = config.guarantee is Guarantee.AT_MOST_ONCE
        lost, held_back = [], 0
        for pending in waiting if limit and keys else ():
            if pending in self._in_flight:
                continue
            id_, key, ownership = pending.inbox_id, pending.order_key, pending.delivery.ownership
            count = counts.get(key, 0) if key is not None else 0
            if ownership.is_over:
                lost.append(pending)
                continue
            if key in held_keys or ownership in held_keys or id_ in held_ids:
                pass
            elif pending.not_before > now:
                held_ids.add(id_)
                self.next_due = min(self.next_due, pending.not_before)
            elif count >= per_key or not (count or keys):
                pass
            elif (first := picked.setdefault(id_, pending)) is pending:
                counts[key], keys = count + 1, keys - (not count)
                if len(picked) == limit or not (keys or per_key > 1):
                    break
                continue
            elif first.order_key == key and config.is_atomic:
                continue  # a duplicate waits for the next pass, and will not run then
            held_back += 1
            if key is not None:
                held_keys.add(key)
            if acks_first and ownership.source and ownership.source.confirms_in_sequence:
                held_keys.add(ownership)
        self.remove(lost, is_finished=False, ack=False)
        return [*picked.values()], held_back

    def _note_in_flight(self) -> None:
        self._buffer.in_progress = [each.delivery for each in self._in_flight]

    def _messages_in_a_job(self) -> int:
        config = self._config
        if config.concurrency > 1 and not self._seconds_per_message:
            return 1
        return min(self._messages_in(_SHARE_OF_A_JOB * runners.MAX_JOB_SECONDS), config.batch)

    def _messages_in(self, seconds: float) -> int:
        each = max(self._seconds_per_message, seconds / _MAX_PREFETCH_MESSAGES)
        return max(int(seconds / each), 1)
