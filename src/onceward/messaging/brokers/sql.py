"""The outbox itself as a broker."""

from collections.abc import Sequence

from sqlalchemy import Connection, String, Update, bindparam, exists, or_, select

from onceward.messaging.brokers.base import Broker, Publisher, PublishResult, Source, Subscription
from onceward.messaging.brokers.leased import Entry, LeasedSource
from onceward.messaging.database import executor_for_thread
from onceward.messaging.message import BATCH_BYTES, Message
from onceward.messaging.outbox import log, readers, sending
from onceward.messaging.outbox.readers import (
    HAS_BACKLOG,
    IS_FREE,
    IS_THE_READER,
    LEASE_END,
    ReaderKind,
)
from onceward.messaging.outbox.wakeups import Wakeups
from onceward.messaging.statements import BulkStatement
from onceward.messaging.tables import OUTBOX, PENDING, READERS, AnyRow
from onceward.runtime.flow import run
from onceward.storage.registry import StoreLike
from onceward.storage.sql.columns import BLOB, clock
from onceward.storage.sql.executor import SqlExecutor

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
_IS_TAKEABLE = {True: _p.position > bindparam("p_after"), False: _p.lease_until <= clock()}
_FIND_TAKEABLE = {
    ordered: select(_p.position)
    .where(_OF_READER, takeable)
    .order_by(_p.position)
    .limit(bindparam("p_limit"))
    for ordered, takeable in _IS_TAKEABLE.items()
}
_HAS_WORK = {
    ordered: select(or_(HAS_BACKLOG, exists().where(_OF_READER, takeable))).where(IS_THE_READER)
    for ordered, takeable in _IS_TAKEABLE.items()
}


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
        def insert_all(db: Connection) -> None:
            for message in messages:
                sending.insert(db, message)

        run(self._executor.transact(insert_all))
        return [None] * len(messages)


class _Source(LeasedSource):
    def __init__(self, executor: SqlExecutor, subscription: Subscription) -> None:
        super().__init__(subscription)
        self._executor = executor
        identity = ReaderKind.GROUP, subscription.group, subscription.topic
        reader = run(executor.write(readers.register, *identity, subscription.retention))
        self._parameters = {
            "p_reader": reader,
            "p_owner": subscription.owner,
            "p_lease": subscription.lease,
        }
        self._wakeups = Wakeups(executor.store)
        self._expects_more = True

    def is_drained(self) -> bool:
        return not self._has_work(True, 0)

    def close(self) -> None:
        self._wakeups.close()
        super().close()

    def _wait(self, seconds: float) -> None:
        self._expects_more |= self.subscription.topic in (self._wakeups.wait(seconds) or ())

    def _take(self, limit: int, after: int | None, wait: float) -> list[Entry] | None:
        subscription = self.subscription
        notified = self._wakeups.wait(0 if self._expects_more else wait)
        # An idle consumer only reads, and so leaves SQLite's write lock to others.
        if not (self._expects_more or subscription.topic in (notified or ())) and (
            notified is not None or not self._has_work(subscription.ordered, after or 0)
        ):
            return []
        rows = run(self._executor.transact(self._take_rows, limit, after or 0))
        entries = [(row.position, log.message_of(subscription.topic, row)) for row in rows or ()]
        size = sum(len(message.body) for _, (message, _) in entries)
        self._expects_more = len(entries) == limit or size >= BATCH_BYTES
        return None if rows is None else entries

    def _take_rows(self, db: Connection, limit: int, after: int) -> Sequence[AnyRow] | None:
        subscription = self.subscription
        given = self._parameters | {"p_limit": limit, "p_after": after}
        position, owner = db.execute(_LOCK, given).one()
        if subscription.ordered and owner != subscription.owner:
            return None
        may_have_pending = position > after or not subscription.ordered
        if may_have_pending and (
            takeable := db.scalars(_FIND_TAKEABLE[subscription.ordered], given).all()
        ):
            rows = log.read_at(db, subscription.topic, takeable)
            found = [row.position for row in rows]
            _TAKE_OVER(db, found, **self._parameters)
            reached = (each for each in takeable if not found or each < found[-1])
            deleted_by_hand = list({*reached} - {*found})
            _REMOVE(db, deleted_by_hand, **self._parameters)
            return rows
        if rows := log.read(db, subscription.topic, position, limit):
            span = {"p_topic": subscription.topic, "p_first": rows[0][0], "p_position": rows[-1][0]}
            db.execute(_ADD_PENDING, self._parameters | span)
            db.execute(_MOVE, self._parameters | span)
        return rows

    def _has_work(self, ordered: bool, after: int) -> bool:
        given = self._parameters | {"p_after": after}
        return bool(
            run(self._executor.call(lambda db: db.execute(_HAS_WORK[ordered], given).one()))[0]
        )

    def _take_group_lease(self) -> bool:
        if self._write(_TAKE_GROUP_LEASE):
            return True
        self._has_work(True, 0)  # raises if the group was forgotten, so that it registers anew
        return False

    def _renew_entries(self, positions: Sequence[int]) -> bool:
        return not positions or self._write(_RENEW, positions) == len(positions)

    def _acknowledge(self, positions: Sequence[int], *, confirm: bool) -> int:
        return self._write(_REMOVE, positions)

    def _release(self) -> None:
        self._write(_RELEASE_GROUP_LEASE if self.subscription.ordered else _RELEASE_ENTRIES)

    def _sweep(self) -> bool:
        return run(self._executor.call(readers.sweep, self.subscription.topic))

    def _write(self, statement: Update | BulkStatement, positions: Sequence[int] = ()) -> int:
        def execute(db: Connection) -> int:
            if isinstance(statement, BulkStatement):
                return statement(db, positions, **self._parameters).rowcount
            return db.execute(statement, self._parameters).rowcount

        return run(self._executor.write(execute))
