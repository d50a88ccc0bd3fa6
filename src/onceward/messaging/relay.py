"""The relay, which publishes the outbox's rows to a broker.

For each topic, it leases the next rows in one transaction, publishes them, and moves its position
past those that the broker confirmed in a second transaction.
"""

import itertools
import logging
import re
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Double, bindparam, select

from onceward.errors import BrokerUnavailable, ConfigurationError
from onceward.keys.identity import digest
from onceward.keys.records import new_token
from onceward.messaging import dead_letters, observed
from onceward.messaging.brokers.base import Postponed
from onceward.messaging.brokers.sql import Sql
from onceward.messaging.database import executor_for_thread
from onceward.messaging.dead_letters import DeadLetter
from onceward.messaging.dispatch import Dispatcher
from onceward.messaging.message import Message, broken_limit, check_name
from onceward.messaging.outbox import log, readers
from onceward.messaging.outbox.readers import (
    DEFAULT_RETENTION,
    EVERY_TOPIC,
    HAS_BACKLOG,
    IS_FREE,
    IS_THE_READER,
    LEASE_END,
    ReaderKind,
)
from onceward.messaging.outbox.wakeups import Wakeups
from onceward.messaging.producer import open_destination
from onceward.messaging.statements import BulkStatement
from onceward.messaging.tables import READERS, AnyRow
from onceward.runtime.durations import Duration, seconds
from onceward.runtime.flow import Flow
from onceward.runtime.service import Loop, Outage, Service, Until
from onceward.storage import risks
from onceward.storage.registry import StoreLike
from onceward.storage.sql.columns import clock
from onceward.storage.sql.engines import database_of
from onceward.storage.sql.sweep import SweepTimer

logger = logging.getLogger("onceward")

_POLL_SECONDS, _REFRESH_SECONDS = 0.1, 0.5
_ROWS_AT_ONCE = 250
# This lease only spares duplicates: two relays that publish the same rows still keep their order.
_TOPIC_LEASE_SECONDS = 5.0
_DEAD_LETTER_LEASE_SECONDS = 30.0
# However short the retention is, a row that may have been published is sent again for this long.
_MIN_RESEND_SECONDS = 3600.0
_STALE = "a relay may have published it so long ago that inboxes would not know it again"


class BaseRelay(Service):
    def __init__(
        self,
        store: "StoreLike | None",
        to: "StoreLike",
        *,
        topics: Collection[str] | None = None,
        name: str | None = None,
        retention: Duration = DEFAULT_RETENTION,
        options: Mapping[str, Any] | None = None,
        allow_loss: bool = False,
    ) -> None:
        """Check the options. Nothing connects until it runs.

        Args:
            store: The SQL database that has the outbox, or None for `$ONCEWARD_STORE`.
            to: The broker's URL, or your own client or engine.
            topics: The topics to publish. By default it is all of them.
            name: Relays of one name share their work, and each name gets every message. By default
                it is the broker's address.
            retention: How long the outbox keeps a row, as seconds or a timedelta.
            options: Settings for librdkafka or pika.
            allow_loss: Whether to accept a Redis that may forget messages which count as sent.
        """
        super().__init__()
        self._executor = executor_for_thread(store)
        self._broker = broker = open_destination(to, options, risks.accepted(allow_loss=allow_loss))
        source = database_of(self._executor.store.url)
        if isinstance(broker, Sql) and database_of(broker.url) == source:
            raise ConfigurationError("consumers read this outbox themselves, and need no relay")
        if isinstance(topics, str) or (topics is not None and not topics):
            raise ConfigurationError("topics is a list of names, or None for all")
        self._topics = None if topics is None else list(topics)
        for topic in self._topics or ():
            check_name("topic", topic, ConfigurationError)
        if name is not None:
            check_name("relay", name, ConfigurationError)
        elif not isinstance(to, str):
            raise ConfigurationError("a client's address does not tell its server: give a name")
        self.name = name or re.sub(
            r"(?<=[/@,])(127\.0\.0\.1|\[?::1]?)(?=[:/])", "localhost", broker.label
        )
        self._retention = seconds("retention", retention)

    def __repr__(self) -> str:
        return f"<the relay {self.name} from {self._executor.store.label}>"

    def _serve(self, until: Until) -> Flow[bool]:
        with observed.reporting_gauges(self._executor):
            return (yield from _RelayLoop(self, until).run())


class _RelayLoop(Loop):
    """One run of a relay. Each pass publishes one batch of each topic that has a backlog."""

    def __init__(self, relay: BaseRelay, until: Until) -> None:
        super().__init__(f"The relay to {relay.name}", until, relay._is_stopping)
        self.name, self.retention, self.executor = relay.name, relay._retention, relay._executor
        self.owner, self.dispatcher = new_token(), Dispatcher(relay._broker)
        self.broker_failure: BrokerUnavailable | None = None
        self._wanted, self._wakeups = relay._topics, Wakeups(self.executor.store)
        self._topics: dict[str, _TopicRelay] = {}
        self._due: set[str] = set()
        self._must_poll = False
        self._refresh_at = 0.0

    def run(self) -> Flow[bool]:
        try:
            return (yield from super().run())
        finally:
            self._wakeups.close()
            self.dispatcher.close()

    def run_pass(self) -> Flow[bool]:
        self._listen(0)
        self.dispatcher.idle()
        due, self._due, has_worked = self._due, set(), False
        if time.monotonic() >= self._refresh_at:
            has_worked = yield from self._refresh()
        if self._wanted is None:
            yield from self._follow(due)
        if self._must_poll:
            due.update((yield from self.executor.call(with_backlog, self._reader_ids, self.owner)))
            self._must_poll = False
        for name, topic in list(self._topics.items()):
            is_due = name in due and time.monotonic() >= topic.not_before
            if is_due and not self.is_stopping() and (yield from topic.publish_next()):
                has_worked = True
                self._due.add(name)
            if topic.sweep_timer.is_due:
                topic.sweep_timer.done(more=(yield from self.executor.call(readers.sweep, name)))
        # In a longer run each topic backs off by itself, so that it holds up no other.
        if self.until is Until.ONE_PASS and self.broker_failure and not has_worked:
            raise BrokerUnavailable(*self.broker_failure.args)
        return has_worked

    def wait_for_work(self) -> Flow[None]:
        yield from ()
        self._listen(_POLL_SECONDS)

    def is_drained(self) -> Flow[bool]:
        if (yield from self._refresh()):
            return False
        return not (yield from self.executor.call(with_backlog, self._reader_ids, None))

    @property
    def _reader_ids(self) -> list[bytes]:
        return [topic.reader_id for topic in self._topics.values()]

    def _listen(self, seconds: float) -> None:
        if (notified := self._wakeups.wait(seconds)) is None:
            self._must_poll = True
        else:
            self._due |= notified

    def _refresh(self) -> Flow[bool]:
        """Look for new topics, and retry dead letters. Return whether more may be due."""
        known = yield from self.executor.call(readers.topics_of, ReaderKind.RELAY, self.name)
        self._topics = {name: topic for name, topic in self._topics.items() if name in known}
        found = self._wanted or {*known, *(yield from self.executor.call(log.topics))}
        yield from self._follow(found)
        # This comes last, because a name that has this row starts each new topic at its beginning.
        if self._wanted is None and EVERY_TOPIC not in known:
            yield from self._register(EVERY_TOPIC)
        has_retried = yield from self._retry_dead_letters()
        self._refresh_at = time.monotonic() + (0 if has_retried else _REFRESH_SECONDS)
        return has_retried

    def _follow(self, topics: Collection[str]) -> Flow[None]:
        for topic in topics:
            if topic != EVERY_TOPIC and topic not in self._topics:
                self._topics[topic] = _TopicRelay(self, topic, (yield from self._register(topic)))

    def _register(self, topic: str) -> Flow[bytes]:
        reader = ReaderKind.RELAY, self.name, topic, self.retention
        return self.executor.write(readers.register, *reader)

    def _retry_dead_letters(self) -> Flow[bool]:
        """Return whether any were due, and the broker answered for all of them."""
        executor = self.executor
        if not (due := (yield from executor.call(dead_letters.find_due, self._reader_ids))):
            return False
        for row in (yield from executor.write(dead_letters.take, due, _DEAD_LETTER_LEASE_SECONDS)):
            if not (yield from self._topics[row.topic].retry(row)):
                return False
        return True


@dataclass
class _LeasedRows:
    rows: Sequence[AnyRow]
    is_repeat: bool = False
    """Whether an earlier try may have published them."""
    is_stale: bool = False
    """Whether that try was so long ago that inboxes could have forgotten them."""


class _TopicRelay:
    """Publishes one topic's rows, and makes dead letters of those that can never be sent."""

    def __init__(self, relay: _RelayLoop, topic: str, reader_id: bytes) -> None:
        self._relay, self._topic, self.reader_id = relay, topic, reader_id
        self.sweep_timer, self.not_before = SweepTimer(relay.retention), 0.0
        self._outage = Outage(f"The topic {topic}, on its way to {relay.name},")
        # The positions that the broker has confirmed, but that follow one which failed.
        self._confirmed: set[int] = set()

    def publish_next(self) -> Flow[bool]:
        """Publish one batch, and return whether the relay's position moved."""
        executor = self._relay.executor
        if not (leased := (yield from executor.transact(self._lease_rows))):
            return False
        dead, failures = self._publish(leased)
        settled = self._confirmed | {*dead}
        positions = (row.position for row in leased.rows)
        through = max(itertools.takewhile(settled.__contains__, positions), default=0)
        rest_is_unsent = (
            not leased.is_repeat
            and all(isinstance(failure, Postponed) for failure in failures)
            and max(self._confirmed, default=0) <= through
        )
        yield from executor.transact(self._advance, through, dead, rest_is_unsent)
        self._confirmed = {position for position in self._confirmed if position > through}
        if failures:
            self._relay.broker_failure = failures[0]
            self.not_before = time.monotonic() + self._outage.note(failures[0])
        else:
            self._outage.end()
        return through > 0

    def retry(self, row: AnyRow) -> Flow[bool]:
        """Publish a dead letter again, and return whether the broker answered."""
        relay, message = self._relay, dead_letters.message_of(row)
        failure = broken_limit(message) or relay.dispatcher.send([message])[0]
        if isinstance(failure, BrokerUnavailable):
            relay.broker_failure = failure
            return False
        if failure is None:
            yield from relay.executor.write(dead_letters.delete, row.id)
        else:
            dead_letter = self._give_up(row.id, message, failure)
            yield from relay.executor.transact(dead_letters.save, dead_letter)
        return True

    def _lease_rows(self, db: Connection) -> _LeasedRows | None:
        """Take the topic's lease and read its next rows, unless another relay has the lease."""
        relay = self._relay
        given = {
            "p_reader": self.reader_id,
            "p_owner": relay.owner,
            "p_lease": _TOPIC_LEASE_SECONDS,
        }
        stale_since = {"p_ago": -max(relay.retention, _MIN_RESEND_SECONDS)}
        if not (found := db.execute(_LOCK_TO_LEASE, given | stale_since).first()):
            return None  # an operator had the relay forgotten, so it will register again
        position, offered, is_stale, is_free = found
        if not (is_free and (rows := log.read(db, self._topic, position, _ROWS_AT_ONCE))):
            return None
        if repeated := [row for row in rows if row.position <= offered]:
            db.execute(_LEASE, given)
            return _LeasedRows(repeated, is_repeat=True, is_stale=bool(is_stale))
        db.execute(_LEASE_NEW_ROWS, given | {"p_offered": rows[-1].position})
        return _LeasedRows(rows)

    def _publish(
        self, leased: _LeasedRows
    ) -> tuple[dict[int, DeadLetter], list[BrokerUnavailable]]:
        """Return the new dead letters by position, and the failures that are worth a retry."""
        ready: dict[int, Message] = {}
        dead, failures = {}, []

        def give_up(position: int, message: Message, cause: Exception | str) -> None:
            dead[position] = self._give_up(digest(self.reader_id, position), message, cause)

        for row in leased.rows:
            if row.position in self._confirmed:
                continue
            message, fault = log.message_of(self._topic, row)
            # Other programs write rows too, and what no broker can frame would look like an outage.
            if fault := _STALE if leased.is_stale else fault or broken_limit(message):
                give_up(row.position, message, fault)
            else:
                ready[row.position] = message
        results = self._relay.dispatcher.send(list(ready.values())) if ready else []
        for (position, message), result in zip(ready.items(), results, strict=False):
            if result is None:
                self._confirmed.add(position)
            elif isinstance(result, BrokerUnavailable):
                failures.append(result)
            else:
                give_up(position, message, result)
        return dead, failures

    def _advance(
        self, db: Connection, through: int, dead: dict[int, DeadLetter], rest_is_unsent: bool
    ) -> None:
        """Record that all rows up to `through` are confirmed or dead, and give back the lease."""
        given = {"p_reader": self.reader_id}
        if not (reader := db.execute(_LOCK_TO_ADVANCE, given).first()):
            return
        for position, dead_letter in dead.items():
            if reader.position < position <= through:
                dead_letters.save(db, dead_letter)
        changes: dict[str, object] = {"position": max(reader.position, through)}
        if reader.owner == self._relay.owner:
            changes |= {"owner": None} | ({"offered": through} if rest_is_unsent else {})
        db.execute(_UPDATE, given | changes)

    def _give_up(self, id_: bytes, message: Message, error: Exception | str) -> DeadLetter:
        name = self._relay.name
        logger.warning("%r is a dead letter of the relay to %s: %s", message, name, error)
        return DeadLetter(id_, self.reader_id, f"relay:{name}", message, message.id, error, 1)


def with_backlog(db: Connection, reader_ids: Sequence[bytes], owner: str | None) -> Sequence[str]:
    """Return the topics that have unsent rows; with an `owner`, none that another has leased."""
    query = _FREE_WITH_BACKLOG if owner else _WITH_BACKLOG
    return query(db, reader_ids, p_owner=owner).scalars().all()


_c = READERS.c
_WITH_BACKLOG = BulkStatement(_c.id, lambda rows: select(_c.topic).where(rows, HAS_BACKLOG))
_FREE_WITH_BACKLOG = BulkStatement(
    _c.id, lambda rows: select(_c.topic).where(rows, IS_FREE, HAS_BACKLOG)
)
_IS_STALE = _c.offered_at <= clock(bindparam("p_ago", type_=Double))
_LOCK_TO_LEASE = (
    select(_c.position, _c.offered, _IS_STALE, IS_FREE).where(IS_THE_READER).with_for_update()
)
_LOCK_TO_ADVANCE = select(_c.position, _c.owner).where(IS_THE_READER).with_for_update()
_UPDATE = READERS.update().where(IS_THE_READER)
_LEASE = _UPDATE.values(owner=bindparam("p_owner"), lease_until=LEASE_END)
_LEASE_NEW_ROWS = _LEASE.values(offered=bindparam("p_offered"), offered_at=clock())
