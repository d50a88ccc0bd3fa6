"""The outbox itself as a broker."""

import functools
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, String, Update, bindparam, func, or_, select

from onceward.errors import InvalidMessage, MessageRefused
from onceward.messaging.brokers.base import Broker, Publisher, PublishResult, Source, Subscription
from onceward.messaging.brokers.leased import Entry, LeasedSource
from onceward.messaging.database import executor_for_thread
from onceward.messaging.message import Message
from onceward.messaging.outbox import log, readers, sending
from onceward.messaging.outbox.readers import (
    IS_FREE,
    IS_THE_READER,
    LEASE_END,
    ReaderKind,
)
from onceward.messaging.outbox.upkeep import OutboxUpkeep
from onceward.messaging.outbox.wakeups import Wakeups
from onceward.messaging.statements import BulkStatement
from onceward.messaging.tables import OUTBOX, PENDING, READERS
from onceward.runtime.flow import Flow, run
from onceward.runtime.service import PeriodicUpkeep
from onceward.storage.registry import StoreLike
from onceward.storage.sql.columns import BLOB, clock
from onceward.storage.sql.executor import SqlExecutor

_MAX_ROWS_AT_ONCE = 500
_FLOOR_SECONDS, _LOOKS_PER_FULL_ONE = 1.0, 60

_p, _OWNER = PENDING.c, bindparam("p_owner", type_=String)
_OF_READER = _p.reader == bindparam("p_reader")
_LEASED = {"owner": _OWNER, "lease_until": LEASE_END}
_TAKE_GROUP_LEASE = READERS.update().where(IS_THE_READER, IS_FREE).values(_LEASED)
_RELEASE_GROUP_LEASE = (
    READERS.update().where(IS_THE_READER, READERS.c.owner == _OWNER).values(owner=None)
)
_MOVE = READERS.update().where(IS_THE_READER).values(position=bindparam("p_position"))
_LOCK = select(READERS.c.position, READERS.c.owner).where(IS_THE_READER).with_for_update()
_JUST_READ = select(bindparam("p_reader", type_=BLOB), OUTBOX.c.position, _OWNER, LEASE_END).where(
    OUTBOX.c.topic == bindparam("p_topic"),
    OUTBOX.c.position.between(bindparam("p_first"), bindparam("p_position")),
)
_ADD_PENDING = PENDING.insert().from_select(
    ["reader", "position", "owner", "lease_until"], _JUST_READ
)
_TAKE_OVER = BulkStatement(
    _p.position, lambda rows: PENDING.update().where(_OF_READER, rows).values(_LEASED)
)
_OURS = PENDING.update().where(_OF_READER, _p.owner == _OWNER)
_RENEW = BulkStatement(_p.position, lambda rows: _OURS.where(rows).values(lease_until=LEASE_END))
_RELEASE_ENTRIES = _OURS.values(lease_until=clock())
_REMOVE = BulkStatement(_p.position, lambda rows: PENDING.delete().where(_OF_READER, rows))
# The pending rows that this consumer may take, by whether its group is ordered.
_IS_AFTER = _p.position > bindparam("p_after")
_IS_TAKEABLE = {True: _IS_AFTER, False: _IS_AFTER & (_p.lease_until <= clock())}
_FIND_TAKEABLE = {
    ordered: select(_p.position)
    .where(_OF_READER, takeable)
    .order_by(_p.position)
    .limit(bindparam("p_limit"))
    for ordered, takeable in _IS_TAKEABLE.items()
}
_FIRST_PENDING = _FIND_TAKEABLE[True].limit(1).scalar_subquery()
_FIND_FLOOR = select(func.coalesce(_FIRST_PENDING - 1, READERS.c.position)).where(IS_THE_READER)


@functools.cache
def _has_work(name: str, ordered: bool) -> Any:
    takeable = _FIND_TAKEABLE[ordered].limit(1).scalar_subquery().is_not(None)
    has_work = select(or_(readers.has_backlog(name), takeable))
    return has_work.select_from(readers.WITH_TOPICS).where(IS_THE_READER)


class Sql(Broker):
    system = "onceward"

    def __init__(self, given: "StoreLike") -> None:
        self.executor = executor_for_thread(given)
        self.url = self.executor.store.url
        super().__init__(self.executor.store.label, self.url.password)

    def check_caller(self) -> None:
        self.executor.store.refuse_own_lock("a Producer", "use send with that code's db")

    def source(self, subscription: Subscription) -> Source:
        return _Source(self.executor, subscription)

    def publisher(self) -> Publisher:
        return _Publisher(self.executor)


class _Publisher(Publisher):
    is_atomic = True

    def __init__(self, executor: SqlExecutor) -> None:
        self._executor = executor

    def publish(self, topic: str, messages: Sequence[Message]) -> Sequence[PublishResult]:
        try:
            run(self._executor.transact(sending.insert, messages))
        except InvalidMessage as error:
            return [MessageRefused(str(error))] * len(messages)
        return [None] * len(messages)


class _Source(LeasedSource):
    def __init__(self, executor: SqlExecutor, subscription: Subscription) -> None:
        super().__init__(subscription)
        self._executor = executor
        identity = ReaderKind.GROUP, subscription.group, [subscription.topic]
        (reader,) = run(
            executor.transact(readers.register, *identity, subscription.retention)
        ).values()
        self._parameters = {
            "p_reader": reader,
            "p_owner": subscription.owner,
            "p_lease": subscription.lease,
        }
        self._wakeups = Wakeups(executor.store)
        self._expects_more = True
        self._upkeep = OutboxUpkeep(str(subscription), executor, subscription.retention)
        self._upkeep.note_read([subscription.topic])
        # No row up to this position is pending. PostgreSQL may keep the deleted ones for long.
        self._floor = self._looks = 0
        self._raising_floor = PeriodicUpkeep(
            f"{subscription}, reading its position,", _FLOOR_SECONDS
        )

    def is_drained(self) -> bool:
        return not self._has_work(True, 0)

    def close(self) -> None:
        self._wakeups.close()
        super().close()

    def _wait(self, seconds: float) -> None:
        self._expects_more |= self.subscription.topic in (self._wakeups.wait(seconds) or ())

    def _take(self, limit: int, after: int | None, wait: float) -> list[Entry] | None:
        subscription = self.subscription
        after = max(after or 0, self._floor) if subscription.ordered else self._floor
        notified = self._wakeups.wait(0 if self._expects_more else wait)
        # An idle consumer only reads, and so leaves SQLite's write lock to others.
        if not (self._expects_more or subscription.topic in (notified or ())) and (
            notified is not None or not self._has_work(subscription.ordered, after)
        ):
            return []
        batch = run(self._executor.transact(self._take_rows, min(limit, _MAX_ROWS_AT_ONCE), after))
        self._expects_more = bool(batch and not batch.is_last)
        if batch is None:
            return None
        self._upkeep.note_read([subscription.topic] if batch.rows else [])
        return [(row.position, log.message_of(subscription.topic, row)) for row in batch.rows]

    def _take_rows(self, db: Connection, limit: int, after: int) -> log.Batch | None:
        subscription = self.subscription
        given = self._parameters | {"p_limit": limit, "p_after": after}
        position, owner = db.execute(_LOCK, given).one()
        if subscription.ordered and owner != subscription.owner:
            return None
        if position > after and (
            takeable := db.scalars(_FIND_TAKEABLE[subscription.ordered], given).all()
        ):
            rows = log.read_at(db, subscription.topic, takeable)
            found = [row.position for row in rows]
            _TAKE_OVER(db, found, **self._parameters)
            reached = (each for each in takeable if not found or each < found[-1])
            deleted_by_hand = list({*reached} - {*found})
            _REMOVE(db, deleted_by_hand, **self._parameters)
            return log.Batch(rows, position, is_last=False)
        batch = log.read(db, {subscription.topic: position}, limit)[subscription.topic]
        span = {"p_topic": subscription.topic, "p_first": position + 1, "p_position": batch.through}
        if batch.rows:
            db.execute(_ADD_PENDING, self._parameters | span)
        if batch.through > position:
            db.execute(_MOVE, self._parameters | span)
        return batch

    def _has_work(self, ordered: bool, after: int) -> bool:
        return bool(run(self._read(_has_work(self._executor.store.family, ordered), after)))

    def _read(self, query: Any, after: int) -> Flow[Any]:
        given = self._parameters | {"p_after": after}
        return self._executor.call(lambda db: db.execute(query, given).scalar_one())

    def _raise_floor(self) -> Flow[bool]:
        # A failover can bring acknowledged rows back, so now and then it looks at all.
        self._looks += 1
        after = self._floor if self._looks % _LOOKS_PER_FULL_ONE else 0
        self._floor = yield from self._read(_FIND_FLOOR, after)
        return False

    def _take_group_lease(self) -> bool:
        if self._write(_TAKE_GROUP_LEASE):
            return True
        self._has_work(
            True, self._floor
        )  # raises if the group was forgotten, so that it registers anew
        return False

    def _renew_entries(self, positions: Sequence[int]) -> bool:
        return not positions or self._write(_RENEW, positions) == len(positions)

    def _acknowledge(self, positions: Sequence[int], *, confirm: bool) -> int:
        return self._write(_REMOVE, positions)

    def _release(self) -> None:
        self._write(_RELEASE_GROUP_LEASE if self.subscription.ordered else _RELEASE_ENTRIES)

    def _do_upkeep(self) -> None:
        run(self._upkeep.step([self.subscription.topic]))
        if self._executor.store.family == "postgresql":
            run(self._raising_floor.run(self._raise_floor()))

    def _write(self, statement: Update | BulkStatement, positions: Sequence[int] = ()) -> int:
        def execute(db: Connection) -> int:
            if isinstance(statement, BulkStatement):
                return statement(db, positions, **self._parameters).rowcount
            return db.execute(statement, self._parameters).rowcount

        return run(self._executor.write(execute))
