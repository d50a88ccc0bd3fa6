"""Learning of new outbox rows through PostgreSQL's LISTEN. Polling finds whatever this misses."""

import contextlib
import logging
import math
import selectors
import time
from typing import Any

from sqlalchemy import Connection

from onceward.storage.sql import engines
from onceward.storage.sql.store import SqlStore

logger = logging.getLogger("onceward")

CHANNEL = "onceward_outbox"
_POLL_SECONDS, _POLL_SECONDS_WHILE_LISTENING = 0.05, 0.5
_RECONNECT_SECONDS = 5.0


class Wakeups:
    def __init__(self, store: SqlStore) -> None:
        self._store = store
        self._listening = contextlib.ExitStack()
        self.connection: Connection | None = None
        """The connection that listens, if one does. Between waits, its thread may use it too."""
        self._pgconn: Any = None
        self._connect_at = 0.0 if store.engine.dialect.driver == "psycopg" else math.inf
        self._poll_at = 0.0

    def wait(self, seconds: float) -> set[str] | None:
        """Return the topics that were notified, or None if it is time to poll all of them.

        Call this often: the server keeps notifications until every listener has read them.
        """
        seconds = max(min(seconds, self._poll_at - time.monotonic()), 0)
        try:
            topics = self._receive(seconds)
        except Exception as error:
            logger.info("Polling, as LISTEN failed: %s", self._store.describe(error))
            self.close()
            topics, self._poll_at = set(), 0.0
        if (now := time.monotonic()) < self._poll_at:
            return topics
        self._poll_at = now + (_POLL_SECONDS_WHILE_LISTENING if self._pgconn else _POLL_SECONDS)
        return None

    def close(self) -> None:
        self.connection = self._pgconn = None
        with contextlib.suppress(Exception):  # the connection has failed already
            self._listening.close()

    def _receive(self, seconds: float) -> set[str]:
        if not self._pgconn and time.monotonic() >= self._connect_at:
            self._connect_at = time.monotonic() + _RECONNECT_SECONDS
            self._listen()
        topics: set[str] = set()
        if not self._pgconn:
            time.sleep(seconds)
        while self._pgconn:
            # Some may have come with the reply to a statement.
            while notice := self._pgconn.notifies():
                seconds = 0
                with contextlib.suppress(UnicodeError):  # then a poll finds the topic
                    topics.add(notice.extra.decode(self._encoding))
            if not self._selector.select(seconds):
                break
            self._pgconn.consume_input()
            seconds = 0
        return topics

    def _listen(self) -> None:
        connection = self._listening.enter_context(engines.unpooled_connection(self._store.engine))
        pooled = connection.connection
        # A pooler would pass our notifications to the session's next client.
        if engines.is_behind_a_pooler(pooled, pooled.driver_connection):
            self._connect_at = math.inf
            self.close()
            return
        # An orderly close would wait for a server that hangs.
        self._listening.callback(connection.invalidate)
        connection.exec_driver_sql(f"LISTEN {CHANNEL}")
        connection.commit()
        self._selector = self._listening.enter_context(selectors.DefaultSelector())
        driver: Any = connection.connection.driver_connection
        self._pgconn, self._encoding = driver.pgconn, driver.info.encoding
        self._selector.register(self._pgconn.socket, selectors.EVENT_READ)
        self.connection, self._poll_at = connection, 0.0
