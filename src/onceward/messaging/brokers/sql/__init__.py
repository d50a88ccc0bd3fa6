"""The outbox itself as a broker."""

import functools
import logging
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Integer,
    String,
    Update,
    bindparam,
    func,
    literal_column,
    or_,
    select,
)

from onceward.errors import BrokerUnavailable, InvalidMessage, MessageRefused
from onceward.messaging.brokers.base import (
    Broker,
    Guarantee,
    Publisher,
    PublishResult,
    Source,
    Subscription,
)
from onceward.messaging.brokers.leased import SLOTS, GroupLease, LeasedSource, Request, Taken
from onceward.messaging.brokers.sql import postgresql
from onceward.messaging.database import executor_for_thread
from onceward.messaging.message import Message
from onceward.messaging.outbox import delayed, log, readers, sending
from onceward.messaging.outbox.readers import (
    IS_FREE,
    IS_THE_READER,
    LEASE_END,
    ReaderKind,
)
from onceward.messaging.outbox.upkeep import OutboxUpkeep
from onceward.messaging.outbox.wakeups import Wakeups
from onceward.messaging.statements import BulkStatement
from onceward.messaging.tables import OUTBOX, PENDING, READERS, AnyRow
from onceward.runtime.flow import Flow, run
from onceward.runtime.service import PeriodicUpkeep
from onceward.storage.registry import StoreLike
from onceward.storage.sql import batches, dialects, engines
from onceward.storage.sql.columns import BLOB, clock
from onceward.storage.sql.executor import SqlExecutor

T = TypeVar("T")

logger = logging.getLogger("onceward")

_FLOOR_SECONDS, _LOOKS_PER_FULL_ONE = 1.0, 60
# The slot of a row's key, before the modulo. The rule is in leased.py.
_KEY_HASHES = {
    "postgresql": postgresql.KEY_HASH,
    "mysql": "CRC32(LEFT(partition_key, LENGTH(partition_key) - 1)) "
    "+ ASCII(RIGHT(partition_key, 1))",
    "sqlite": "onceward_key_hash(CAST(partition_key AS BLOB))",
}

_p, _r, _OWNER = PENDING.c, READERS.c, bindparam("p_owner", type_=String)
_OF_READER = _p.reader == bindparam("p_reader")
_LEASED = {"owner": _OWNER, "lease_until": LEASE_END}
_READ_GROUP_LEASE = select(_r.owner, _r.members, _r.lease_until, clock()).where(IS_THE_READER)
_REPLACE_GROUP_LEASE = (
    READERS.update()
    .where(IS_THE_READER, IS_FREE, func.coalesce(_r.members, "") == bindparam("p_members"))
    .values(owner=bindparam("p_holder"), members=bindparam("p_new"), lease_until=LEASE_END)
)
_MOVE = READERS.update().where(IS_THE_READER).values(position=bindparam("p_position"))
_LOCK = select(_r.position, _r.owner).where(IS_THE_READER).with_for_update()
_TAKE_OVER = BulkStatement(
    _p.position, lambda rows: PENDING.update().where(_OF_READER, rows).values(_LEASED)
)
_OURS = PENDING.update().where(_OF_READER, _p.owner == _OWNER)
_RENEW = BulkStatement(_p.position, lambda rows: _OURS.where(rows).values(lease_until=LEASE_END))
_RELEASE_ENTRIES = _OURS.values(lease_until=clock())
_REMOVE = BulkStatement(_p.position, lambda rows: PENDING.delete().where(_OF_READER, rows))
# The pending rows that this consumer looks at, by whether its group is ordered.
_IS_AFTER = _p.position > bindparam("p_after")
_IS_TAKEABLE = {True: _IS_AFTER, False: _IS_AFTER & (_p.lease_until <= clock())}
_FIND_TAKEABLE = {
    ordered: select(_p.position, _p.slot)
    .where(_OF_READER, takeable)
    .order_by(_p.position)
    .limit(bindparam("p_limit"))
    for ordered, takeable in _IS_TAKEABLE.items()
}
_FIRST_TAKEABLE = {
    ordered: query.with_only_columns(_p.position).limit(1).scalar_subquery()
    for ordered, query in _FIND_TAKEABLE.items()
}
_FIND_FLOOR = select(func.coalesce(_FIRST_TAKEABLE[True] - 1, _r.position)).where(IS_THE_READER)


@functools.cache
def _has_work(name: str, ordered: bool) -> Any:
    has_work = or_(readers.has_backlog(name), _FIRST_TAKEABLE[ordered].is_not(None))
    return select(has_work, _r.owner).select_from(readers.WITH_TOPICS).where(IS_THE_READER)


@functools.cache
def _slot(name: str) -> ColumnElement[int]:
    """Return the slot of an outbox row."""
    key_hash = literal_column(_KEY_HASHES[name], BigInteger)
    slots = literal_column(str(SLOTS), Integer)
    return (func.coalesce(key_hash, OUTBOX.c.position) % slots).label("slot")


@functools.cache
def _add_pending(name: str) -> Any:
    values = bindparam("p_reader", type_=BLOB), OUTBOX.c.position, _OWNER, LEASE_END, _slot(name)
    just_read = select(*values).where(
        OUTBOX.c.topic == bindparam("p_topic"),
        OUTBOX.c.position.between(bindparam("p_first"), bindparam("p_position")),
    )
    return PENDING.insert().from_select(
        ["reader", "position", "owner", "lease_until", "slot"], just_read
    )


def _add_key_hash_to_sqlite(db: Connection) -> None:
    def key_hash(key: bytes | None) -> int | None:
        return None if key is None else zlib.crc32(key[:-1]) + sum(key[-1:])

    if db.dialect.name == "sqlite" and "onceward_key_hash" not in db.connection.info:
        driver: Any = db.connection.driver_connection
        driver.create_function("onceward_key_hash", 1, key_hash)
        db.connection.info["onceward_key_hash"] = True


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
        executor = self._executor
        # One statement needs no transaction, but SQLite's write lock is shared out through those.
        send = executor.transact if executor.store.family == "sqlite" else executor.call
        try:
            run(send(sending.insert, messages))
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
        self._is_notified = False
        self._reader = reader
        self._pipeline: postgresql.Pipeline | None = None
        self._upkeep = OutboxUpkeep(str(subscription), executor, subscription.retention)
        self._upkeep.note_read([subscription.topic])
        # No row up to this position is pending. PostgreSQL may keep the deleted ones for long.
        self._floor = self._looks = 0
        self._raising_floor = PeriodicUpkeep(
            f"{subscription}, reading its position,", _FLOOR_SECONDS
        )

    def is_drained(self) -> bool:
        topic, patience = self.subscription.topic, self.subscription.patience
        is_due = run(self._executor.call(delayed.is_due_within, topic, patience))
        return not is_due and super().is_drained()

    def close(self) -> None:
        self._wakeups.close()
        super().close()

    def read_group_lease(self) -> GroupLease:
        # This raises if the group was forgotten, so that it registers anew.
        holder, members, end, now = run(self._read(_READ_GROUP_LEASE, 0))
        return GroupLease(holder if holder and end > now else None, members or "", now)

    def replace_group_lease(self, old: GroupLease, new: GroupLease, seconds: float) -> bool:
        expected = {"p_owner": old.holder, "p_members": old.members}
        written = {"p_holder": new.holder, "p_new": new.members, "p_lease": seconds}
        return bool(self._write(_REPLACE_GROUP_LEASE, **expected, **written))

    def renew_entries(self, positions: Sequence[int]) -> bool:
        return not positions or self._write_each(_RENEW, positions) == len(positions)

    def release_entries(self) -> None:
        if not self.subscription.ordered:
            self._write(_RELEASE_ENTRIES)

    def _wait(self, seconds: float) -> None:
        notified = self._wakeups.wait(seconds)  # None stands for a poll, which the next take makes
        self._is_notified |= notified is None or self.subscription.topic in notified

    def _wait_for_entries(self, request: Request, seconds: float) -> bool:
        notified = self._wakeups.wait(0 if self._is_notified else seconds)
        self._is_notified |= self.subscription.topic in (notified or ())
        self._follow_connection()
        if self._is_notified or notified is not None:
            return self._is_notified
        # An idle consumer only reads, and so leaves SQLite's write lock to others.
        ordered = self.subscription.ordered
        has_work, holder = self._look(ordered, self._start_of(request))
        return has_work or (ordered and holder != request.generation)

    def _take(self, request: Request) -> Taken | None:
        self._wait(0)  # the server keeps notifications until every listener has read them
        self._is_notified = False
        taken, position = self._in_pipeline(lambda pipeline: pipeline.take(request)) or run(
            self._executor.transact(self._take_rows, request)
        )
        if taken and self.subscription.ordered and position < (request.after or 0):
            raise BrokerUnavailable("the group's position has gone back, as after a failover")
        if taken and taken.through > position:
            self._upkeep.note_read([self.subscription.topic])
        return taken

    def _in_pipeline(self, work: Callable[[postgresql.Pipeline], T]) -> T | None:
        """Do the work on the connection that listens. Return None to have it done on another."""
        self._follow_connection()
        if not self._pipeline:
            return None
        try:
            return work(self._pipeline)
        except Exception as error:
            self._wakeups.close()
            if isinstance(error, TimeoutError) or self._pipeline.may_be_undone:
                raise
            logger.info("Taking the slower way: %s", self._executor.store.describe(error))
            return None

    def _follow_connection(self) -> None:
        """Keep a pipeline on the connection that listens now."""
        connection, pipeline = self._wakeups.connection, self._pipeline
        if pipeline and pipeline.connection is not connection:
            if pipeline.may_be_undone:
                raise ConnectionError("the connection is lost")
            self._pipeline = None
        is_wanted = self.subscription.ordered and not self._pipeline
        if is_wanted and connection and batches.has_pipeline(connection):
            self._pipeline = postgresql.Pipeline(
                connection, self.subscription, self._reader, self._commits_effects_here()
            )

    def _commits_effects_here(self) -> bool:
        """Return whether a crash that undoes a take also undoes all that came of its messages."""
        checkpoints, ours = self.subscription.checkpoints, self._executor.store
        if not checkpoints or self.subscription.guarantee is not Guarantee.EFFECTIVELY_ONCE:
            return False
        theirs = checkpoints.store
        return theirs is ours or (
            bool(ours.url.host and ours.url.database)
            and engines.database_of(theirs.url) == engines.database_of(ours.url)
            and theirs.url.query == ours.url.query
        )

    def _take_rows(self, db: Connection, request: Request) -> tuple[Taken | None, int]:
        """Return what was taken, and the group's position before that."""
        subscription, after = self.subscription, self._start_of(request)
        limit = min(request.span, dialects.MAX_LISTED)
        given = self._parameters | {"p_limit": limit, "p_after": after}
        position, holder = db.execute(_LOCK, given).one()
        if subscription.ordered and holder != request.generation:
            return None, position
        _add_key_hash_to_sqlite(db)
        if position > after and (
            takeable := db.execute(_FIND_TAKEABLE[subscription.ordered], given).all()
        ):
            batch = self._read_pending(db, request, takeable)
        else:
            batch = self._read_new(db, position, limit)
        rows = [row for row in batch.rows if row.slot in request.slots]
        if len(rows) > request.limit and subscription.ordered:
            rows = rows[: request.limit]
            batch = log.Batch(rows, rows[-1].position, is_last=False)
        entries = [(r.position, r.slot, log.message_of(subscription.topic, r)) for r in rows]
        return Taken(entries, batch.through, batch.is_last), position

    def _read_pending(
        self, db: Connection, request: Request, takeable: Sequence[AnyRow]
    ) -> log.Batch:
        wanted = [at for at, slot in takeable if slot is None or slot in request.slots]
        through = takeable[-1].position
        if len(wanted) > request.limit:
            through = (wanted := wanted[: request.limit])[-1]
        slot = _slot(self._executor.store.family)
        rows = log.read_at(db, self.subscription.topic, wanted, slot) if wanted else []
        found = [row.position for row in rows]
        if found and found[-1] < wanted[-1]:
            through = found[-1]
        if not self.subscription.ordered:
            _TAKE_OVER(db, found, **self._parameters)
        if deleted_by_hand := {at for at in wanted if at <= through} - {*found}:
            _REMOVE(db, [*deleted_by_hand], **self._parameters)
        return log.Batch(rows, through, is_last=False)

    def _read_new(self, db: Connection, position: int, limit: int) -> log.Batch:
        topic, name = self.subscription.topic, self._executor.store.family
        batch = log.read(db, {topic: position}, limit, _slot(name))[topic]
        span = {"p_topic": topic, "p_first": position + 1, "p_position": batch.through}
        if batch.rows:
            db.execute(_add_pending(name), self._parameters | span)
        if batch.through > position:
            db.execute(_MOVE, self._parameters | span)
        return batch

    def _start_of(self, request: Request) -> int:
        return (request.after or 0) if self.subscription.ordered else self._floor

    def _has_entries(self, after: int | None) -> bool:
        return self._look(True, after or 0)[0]

    def _look(self, ordered: bool, after: int) -> tuple[bool, str | None]:
        """Return whether there are rows to look at, and the holder of the group's lease."""
        has_work, holder = run(self._read(_has_work(self._executor.store.family, ordered), after))
        return bool(has_work), holder

    def _read(self, query: Any, after: int) -> Flow[AnyRow]:
        given = self._parameters | {"p_after": after}
        return self._executor.call(lambda db: db.execute(query, given).one())

    def _raise_floor(self) -> Flow[bool]:
        # A failover can bring acknowledged rows back, so now and then it looks at all.
        self._looks += 1
        after = self._floor if self._looks % _LOOKS_PER_FULL_ONE else 0
        (self._floor,) = yield from self._read(_FIND_FLOOR, after)
        return False

    def _acknowledge(self, positions: Sequence[int], *, confirm: bool) -> int:
        count = self._in_pipeline(lambda pipeline: pipeline.remove(positions, confirm=confirm))
        return self._write_each(_REMOVE, positions) if count is None else count

    def _do_upkeep(self) -> None:
        self._is_notified |= bool(run(self._upkeep.step([self.subscription.topic])))
        if self._executor.store.family == "postgresql" and not self.subscription.ordered:
            run(self._raising_floor.run(self._raise_floor()))

    def _write(self, statement: Update, **values: object) -> int:
        def execute(db: Connection) -> int:
            return db.execute(statement, self._parameters | values).rowcount

        return run(self._executor.write(execute))

    def _write_each(self, statement: BulkStatement, positions: Sequence[int]) -> int:
        def execute(db: Connection) -> int:
            lists = dialects.in_lists(positions)
            return sum(statement(db, some, **self._parameters).rowcount for some in lists)

        return run(self._executor.write(execute))
