"""Carrying the outbox to a broker."""

import re
import time
from collections.abc import Collection, Mapping
from typing import Any

from onceward.errors import ConfigurationError, StoreUnavailable
from onceward.keys.records import new_token
from onceward.messaging import dead_letters, observed
from onceward.messaging.brokers.sql import Sql
from onceward.messaging.database import Database
from onceward.messaging.dispatch import Dispatcher
from onceward.messaging.forwarder import Forwarder
from onceward.messaging.message import check_name
from onceward.messaging.outbox import log, offers, readers
from onceward.messaging.outbox.readers import EVERY_TOPIC, RETENTION, Kind
from onceward.messaging.outbox.wakeups import Wakeups
from onceward.messaging.producer import open_destination
from onceward.messaging.service import Service
from onceward.runtime.durations import Duration, seconds
from onceward.runtime.flow import Flow, pause, run
from onceward.runtime.outages import Outage
from onceward.storage import risks
from onceward.storage.registry import StoreLike
from onceward.storage.sql.engines import database_of

_TICK, _SURVEY = 0.1, 0.5
_LETTER_LEASE = 30.0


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
        allow_loss: bool = False,
    ) -> None:
        """Relays of one `name`, by default the broker's address, share their work.

        Without `topics`, it carries all of them. `allow_loss` accepts a Redis that may forget
        messages, which the outbox then counts as sent.
        """
        super().__init__()
        self._database = Database.for_a_thread(store)
        self._broker = broker = open_destination(to, options, risks.accepted(allow_loss=allow_loss))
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
        self._topics: dict[str, Forwarder] = {}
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
            if is_due and not self._is_stopping and (yield from topic.forward(self._owner)):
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
                self._topics[name] = Forwarder(
                    name, reader, self.name, self._retention, self._database, self._dispatcher
                )

    def _register(self, topic: str) -> Flow[bytes]:
        return self._database.write(readers.register, Kind.RELAY, self.name, topic, self._retention)

    def _retry_letters(self) -> Flow[bool]:
        database = self._database
        if not (due := (yield from database.call(dead_letters.find_due, self._readers))):
            return False
        for row in (yield from database.write(dead_letters.take, due, _LETTER_LEASE)):
            if not (yield from self._topics[row.topic].retry(row)):
                return False
        return True

    def _is_drained(self) -> Flow[bool]:
        yield from self._survey()
        return self._survey_at > time.monotonic() and not (
            yield from self._database.call(offers.waiting, self._readers, None)
        )
