"""Carrying the outbox to a broker."""

import itertools
import logging
import re
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from onceward.durations import Duration, seconds
from onceward.errors import BrokerUnavailable, ConfigurationError, InvalidMessage, StoreUnavailable
from onceward.flow import Flow, pause, run
from onceward.keys.identity import digest
from onceward.keys.records import new_token
from onceward.messaging import letters, observed
from onceward.messaging.brokers import open_broker
from onceward.messaging.brokers.base import Postponed
from onceward.messaging.brokers.sql import Sql
from onceward.messaging.database import Database
from onceward.messaging.dispatch import Dispatcher
from onceward.messaging.message import Message, check_name, compose
from onceward.messaging.outbox import log, offers, readers
from onceward.messaging.outbox.readers import EVERY_TOPIC, RETENTION, Kind, SweepTimer
from onceward.messaging.outbox.wakeups import Wakeups
from onceward.messaging.service import Service
from onceward.retry.outages import Outage
from onceward.storage.engines import database_of
from onceward.storage.urls import StoreLike

logger = logging.getLogger("onceward")

_TICK, _SURVEY = 0.1, 0.5
_LETTER_LEASE = 30.0
_STALE = "a relay may have published it so long ago that inboxes would not know it again"


@dataclass
class _Topic:
    name: str
    reader: bytes
    outage: Outage
    sweeps: SweepTimer
    not_before: float = 0.0
    confirmed: set[int] = field(default_factory=set)
    """Positions after one that failed."""


class BaseRelay(Service):
    def __init__(
        self,
        store: "StoreLike | None",
        to: "StoreLike",
        *,
        topics: Collection[str] | None = None,
        name: str | None = None,
        retention: Duration = RETENTION,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Relays of one `name`, by default the broker's address, share their work.

        Without `topics`, it carries all of them.
        """
        super().__init__()
        self._database = Database.for_a_thread(store)
        self._broker = broker = open_broker(to, options)
        if isinstance(broker, Sql) and database_of(broker.url) == database_of(
            self._database.store.url
        ):
            raise ConfigurationError("consumers read this outbox themselves, and need no relay")
        if isinstance(topics, str) or (topics is not None and not topics):
            raise ConfigurationError("topics is a list of names, or None for all")
        self._wanted = None if topics is None else list(topics)
        for topic in self._wanted or ():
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
        return f"<the relay {self.name} from {self._database.store.label}>"

    def _serve(self, *, drains: bool) -> Flow[None]:
        with observed.watching(self._database):
            yield from self._carry(drains=drains)

    def _carry(self, *, drains: bool) -> Flow[None]:
        self._owner, self._dispatcher = new_token(), Dispatcher(self._broker)
        self._topics: dict[str, _Topic] = {}
        self._survey_at = 0.0
        wakeups, outage = Wakeups(self._database.store), Outage(f"The relay to {self.name}")
        busy: Collection[str] = ()
        try:
            while not self._is_stopping:
                try:
                    news = wakeups.wait(0 if busy else _TICK)
                    self._dispatcher.idle()
                    busy = run(self._turn(busy, news))
                    if drains and not busy and run(self._is_drained()):
                        return
                    outage.end()
                except StoreUnavailable as error:
                    yield pause(outage.note(error))
        finally:
            wakeups.close()
            self._dispatcher.close()

    def _turn(self, busy: Collection[str], news: set[str] | None) -> Flow[list[str]]:
        """One batch of each topic that has any. Returns the topics that may have more."""
        due = {*busy, *(news or ())}
        if time.monotonic() >= self._survey_at:
            yield from self._survey()
        if self._wanted is None:
            yield from self._follow(due)
        if news is None:
            due.update((yield from self._database.call(offers.waiting, self._readers, self._owner)))
        more = []
        for topic in list(self._topics.values()):
            is_due = topic.name in due and time.monotonic() >= topic.not_before
            if is_due and not self._is_stopping and (yield from self._forward(topic)):
                more.append(topic.name)
            if topic.sweeps.is_due:
                topic.sweeps.done(more=(yield from self._database.call(readers.sweep, topic.name)))
        return more

    @property
    def _readers(self) -> list[bytes]:
        return [topic.reader for topic in self._topics.values()]

    def _survey(self) -> Flow[None]:
        """Look for new topics, and for dead letters to retry."""
        known = yield from self._database.call(readers.topics_of, Kind.RELAY, self.name)
        self._topics = {name: topic for name, topic in self._topics.items() if name in known}
        found = self._wanted or {*known, *(yield from self._database.call(log.topics))}
        yield from self._follow(found)
        # Last, as it shows a name to be known.
        if self._wanted is None and EVERY_TOPIC not in known:
            yield from self._register(EVERY_TOPIC)
        more = yield from self._retry_letters()
        self._survey_at = time.monotonic() + (0 if more else _SURVEY)

    def _follow(self, names: Collection[str]) -> Flow[None]:
        for name in names:
            if name != EVERY_TOPIC and name not in self._topics:
                reader = yield from self._register(name)
                outage = Outage(f"The topic {name}, on its way to {self.name},")
                self._topics[name] = _Topic(name, reader, outage, SweepTimer(self._retention))

    def _register(self, topic: str) -> Flow[bytes]:
        return self._database.write(readers.register, Kind.RELAY, self.name, topic, self._retention)

    def _forward(self, topic: _Topic) -> Flow[bool]:
        given = (topic.reader, topic.name, self._owner, self._retention)
        if not (offer := (yield from self._database.transact(offers.take, *given))):
            return False
        dead: dict[int, letters.Letter] = {}
        ready: dict[int, Message] = {}
        for row in offer.rows:
            if row.position in topic.confirmed:
                continue
            message, fault = log.message_of(topic.name, row)
            if fault := _STALE if offer.is_stale else fault or _breach_by(message):
                dead[row.position] = self._letter(
                    topic, digest(topic.reader, row.position), message, fault
                )
            else:
                ready[row.position] = message
        failures = []
        verdicts = self._dispatcher.send(list(ready.values())) if ready else []
        for (position, message), verdict in zip(ready.items(), verdicts, strict=False):
            if verdict is None:
                topic.confirmed.add(position)
            elif isinstance(verdict, BrokerUnavailable):
                failures.append(verdict)
            else:
                dead[position] = self._letter(
                    topic, digest(topic.reader, position), message, verdict
                )
        positions = (row.position for row in offer.rows)
        through = max(
            itertools.takewhile((topic.confirmed | {*dead}).__contains__, positions), default=0
        )
        is_unsent = not offer.is_repeat and all(isinstance(each, Postponed) for each in failures)
        is_unsent &= max(topic.confirmed, default=0) <= through
        given_ = (topic.reader, self._owner, through, dead, is_unsent)
        yield from self._database.transact(offers.settle, *given_)
        topic.confirmed = {position for position in topic.confirmed if position > through}
        if failures:
            topic.not_before = time.monotonic() + topic.outage.note(failures[0])
        else:
            topic.outage.end()
        return not failures

    def _letter(
        self, topic: _Topic, id_: bytes, message: Message, error: Exception | str
    ) -> letters.Letter:
        logger.warning("%r is a dead letter of the relay to %s: %s", message, self.name, error)
        return letters.Letter(
            id_, topic.reader, f"relay:{self.name}", message, message.id, error, 1
        )

    def _retry_letters(self) -> Flow[bool]:
        database = self._database
        if not (due := (yield from database.call(letters.find_due, self._readers))):
            return False
        for row in (yield from database.write(letters.take, due, _LETTER_LEASE)):
            message = letters.message_of(row)
            verdict = _breach_by(message) or self._dispatcher.send([message])[0]
            if verdict is None:
                yield from database.write(letters.discard, row.id)
            elif isinstance(verdict, BrokerUnavailable):
                return False
            else:
                letter = self._letter(self._topics[row.topic], row.id, message, verdict)
                yield from database.transact(letters.bury, letter)
        return True

    def _is_drained(self) -> Flow[bool]:
        yield from self._survey()
        return self._survey_at > time.monotonic() and not (
            yield from self._database.call(offers.waiting, self._readers, None)
        )


def _breach_by(message: Message) -> str | None:
    """Other programs write rows too, and what no broker can frame would look like an outage."""
    try:
        compose(message.topic, b"", message.partition_key, message.id, message.headers)
    except InvalidMessage as error:
        return str(error)
    return None
