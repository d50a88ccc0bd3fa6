"""The work that comes from the store: parked messages that are due, and dead letters to retry.

Both are leased, and the lease is to them what a broker's ownership is to its deliveries.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection, select

from onceward.keys.records import new_token
from onceward.messaging import dead_letters, holds
from onceward.messaging.brokers.base import Delivery, Ownership
from onceward.messaging.consuming.config import ConsumerConfig, PendingMessage
from onceward.messaging.tables import AnyRow
from onceward.runtime.flow import Flow
from onceward.runtime.service import Upkeep
from onceward.storage.sql.columns import clock
from onceward.storage.sql.dialects import MAX_LISTED
from onceward.storage.sql.executor import SqlExecutor

# What this worker has postponed is found on time. This is for the work of others.
_POLL_SECONDS, _BUSY_POLL_SECONDS = 1.0, 0.05
_NEXT_DUE = select(
    holds.NEXT_DUE.scalar_subquery(), dead_letters.NEXT_DUE.scalar_subquery(), clock()
)


@dataclass(eq=False)
class _Lease:
    id: bytes
    token: str | None
    """That of a hold's lease. A dead letter's has none."""
    ownership: Ownership
    renewed_at: float
    inbox_ids: list[bytes | None] = field(default_factory=list)
    """The rows of its messages as they were parked, in order."""
    is_finished: list[bool] = field(default_factory=list)
    scheduled: int = 0
    pause: float = 0.0

    @property
    def finished(self) -> int:
        """How many of its first messages are finished."""
        return [*self.is_finished, False].index(False)


class StoredWork:
    """One topic's leases, from `take` until their messages have left the scheduler."""

    def __init__(
        self,
        config: ConsumerConfig,
        executor: SqlExecutor,
        unpark: Callable[[Connection, Sequence[bytes]], None],
    ) -> None:
        self._config, self._executor, self._unpark = config, executor, unpark
        self._taking = Upkeep(f"{config}, looking for messages to retry,")
        self._leases: set[_Lease] = set()
        self._places: dict[PendingMessage, tuple[_Lease, int]] = {}
        self._ended: list[_Lease] = []
        self.poll_at = 0.0
        """When to look in the store again."""
        self.due_at = 0.0
        """When the store's first message is due, as of the last look."""
        self.failure: Exception | None = None
        """Why the last look failed, if it did."""

    def take(self, room: int, *, now: bool = False) -> Flow[list[PendingMessage]]:
        """Lease about `room` messages, if it is time to look for any."""
        taken: list[PendingMessage] = []
        is_due = time.monotonic() >= self.poll_at and not self._taking.is_put_off
        if room and (now or is_due):
            self.poll_at = time.monotonic() + _POLL_SECONDS
            self.failure = yield from self._taking.attempt(self._take(room, taken))
        return taken

    def expect(self, pause: float) -> None:
        """Take note that something will be due in the store after this pause."""
        self.poll_at = min(self.poll_at, due := time.monotonic() + pause)
        self.due_at = min(self.due_at, due)

    def postpone(self, pending: PendingMessage, pause: float) -> None:
        """Have a message wait in the store again, and the rest of its lease with it."""
        lease, _ = self._places[pending]
        lease.pause = pause if pause < math.inf else 0  # then its hold has a dead letter
        lease.ownership.end()

    def note_removal(self, pending: PendingMessage, is_finished: bool) -> None:
        lease, index = self._places.pop(pending)
        lease.is_finished[index] = is_finished
        lease.scheduled -= 1
        if not lease.scheduled:
            self._ended.append(lease)

    def give_back(self) -> Flow[None]:
        """End the leases whose messages have all left the scheduler."""
        while ended := self._ended[:MAX_LISTED]:
            yield from self._executor.transact(self._give_back, ended)
            del self._ended[: len(ended)]
            self._leases.difference_update(ended)
            self.expect(min(lease.pause for lease in ended))

    def is_idle(self, patience: float) -> Flow[bool]:
        """Return whether nothing is leased, or was due within `patience` at the last look."""
        if self._leases or self.due_at <= time.monotonic() + patience:
            return False
        group_id, lease = self._config.group_id, self._config.lease
        return not (yield from self._executor.call(holds.is_leased, group_id, 2 * lease))

    @property
    def must_renew(self) -> bool:
        return bool(self._to_renew())

    def renew(self, db: Connection) -> Callable[[], None]:
        """Renew leases in a transaction, and return what to call after its commit."""
        began, span, due = time.monotonic(), self._config.lease, self._to_renew()
        dead_letters.set_lease(db, [lease.id for lease in due if not lease.token], span)
        kept = holds.renew(db, {lease.id: lease.token for lease in due if lease.token}, span)

        def extend() -> None:
            for lease in due:
                lease.renewed_at = began
                if lease.id in kept or not lease.token:
                    lease.ownership.extend(began + span)
                else:
                    lease.ownership.end()

        return extend

    def _to_renew(self) -> list[_Lease]:
        stale = time.monotonic() - self._config.lease / 3
        leases = self._leases.copy()  # this is the renewer's thread
        return [each for each in leases if each.renewed_at <= stale and not each.ownership.is_over]

    def _take(self, room: int, taken: list[PendingMessage]) -> Flow[None]:
        config, executor, given = self._config, self._executor, {"p_group": self._config.group_id}
        *dues, now = yield from executor.call(lambda db: db.execute(_NEXT_DUE, given).one())
        began = time.monotonic()
        hold, letter = (math.inf if due is None else due - now for due in dues)
        self.due_at = began + min(hold, letter)
        if letter <= 0 and (room_ := dead_letters.RETRIED_AT_ONCE - self._letters_leased()) > 0:
            ids = yield from executor.call(dead_letters.find_due, [config.group_id])
            rows = yield from executor.write(dead_letters.take, ids[:room_], config.lease)
            taken += (self._retry_of(row, began) for row in rows)
        if hold <= 0:
            token = new_token()
            pages = yield from executor.transact(
                holds.take, config.group_id, token, config.lease, room
            )
            for page in pages:
                taken += self._messages_of(page, self._lease(page.hold.id, token, began))
        has_lost_a_race = min(hold, letter) <= 0 and not taken
        self.poll_at = began + _BUSY_POLL_SECONDS if has_lost_a_race else max(self.due_at, began)
        self.poll_at = min(self.poll_at, began + _POLL_SECONDS)

    def _letters_leased(self) -> int:
        return sum(not lease.token for lease in self._leases)

    def _lease(self, id_: bytes, token: str | None, began: float) -> _Lease:
        # Nothing renews a lease on an in-memory database, and no other consumer can take it.
        until = math.inf if self._executor.store.in_memory else began + self._config.lease
        self._leases.add(lease := _Lease(id_, token, Ownership(None, until), began))
        return lease

    def _messages_of(self, page: holds.Page, lease: _Lease) -> list[PendingMessage]:
        messages = []
        lease.inbox_ids = [None if row is None else row.inbox_id for row in page.rows]
        lease.is_finished = [row is None for row in page.rows]
        for index, row in enumerate(page.rows):
            if row is not None:
                message, fault = holds.message_of(self._config.topic, row)
                delivery = Delivery(message, fault, lease.ownership, None)
                pending = self._config.identify(delivery, row.inbox_id)
                pending.is_parked, pending.order_key = True, ("hold", lease.id)
                pending.hold_id = lease.id if page.hold.has_key else None
                pending.waiting_since = lease.renewed_at - page.age
                self._places[pending] = lease, index
                messages.append(pending)
        lease.scheduled = len(messages)
        if not messages:
            self._ended.append(lease)
        return messages

    def _retry_of(self, row: AnyRow, began: float) -> PendingMessage:
        lease = self._lease(row.id, None, began)
        lease.is_finished, lease.scheduled = [False], 1
        delivery = Delivery(dead_letters.message_of(row), None, lease.ownership, None)
        pending = self._config.identify(delivery, row.id)
        pending.dead_letter_id, pending.was_handled = row.id, bool(row.is_handled)
        # One that holds nothing is outside its key's order, but in order with its like.
        pending.hold_id, self._places[pending] = row.hold_id, (lease, 0)
        pending.order_key = None if pending.order_key is None else ("retry", pending.order_key)
        pending.waiting_since = began - (time.time() - row.failed_at)
        return pending

    def _give_back(self, db: Connection, ended: Sequence[_Lease]) -> None:
        letters = [lease for lease in ended if not lease.token]
        dead_letters.remove(db, [lease.id for lease in letters if lease.finished])
        for pause in {lease.pause for lease in letters if not lease.finished}:
            ids = [each.id for each in letters if each.pause == pause and not each.finished]
            dead_letters.set_lease(db, ids, pause)
        of_holds = {lease.id: lease for lease in ended if lease.token}
        returns = {
            id_: holds.Return(lease.token or "", lease.finished, lease.pause)
            for id_, lease in of_holds.items()
        }
        ours = [of_holds[id_] for id_ in holds.give_back(db, returns)]
        self._unpark(db, [id_ for one in ours for id_ in one.inbox_ids[: one.finished] if id_])
