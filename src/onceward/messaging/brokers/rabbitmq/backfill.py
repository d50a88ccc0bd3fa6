"""How a new group gets what the outbox still keeps, although a queue gets only later messages.

Each topic has a direct exchange `topic+relay`. Every relay of the topic binds a queue of its own to
it, for requests, and every group binds its queue to it under the queue's name.

1. A group that has no queue publishes a request. If no relay is known, that comes back.
2. Each relay notes the request in its store, and from then on marks live messages as not for that
   group. The group waits for the batches that were under way, and then makes and binds its queue.
3. The relay sends the outbox's rows to that queue alone, while the other groups go on. The group
   drops the marked messages, which these rows include. When they have caught up, the marks stop.
"""

import contextlib
import logging
import time
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
import pika
from pika.exceptions import ChannelClosedByBroker

from onceward.errors import ConfigurationError
from onceward.messaging.brokers.base import BackfillRequest, Guarantee, Subscription
from onceward.messaging.brokers.rabbitmq.connection import (
    ACCESS_REFUSED,
    PERSISTENT,
    AmqpConnection,
)
from onceward.messaging.brokers.rabbitmq.topology import (
    MAX_NAME_BYTES,
    declare_queue,
    name_for,
    queue_of,
)
from onceward.messaging.message import OUR_HEADERS

logger = logging.getLogger("onceward")

NOT_FOR_HEADER = f"{OUR_HEADERS}not-for"
# A relay publishes nothing later than this after it has last seen that no request is waiting.
_FRESH_SECONDS = 1.0
_SETTLE_SECONDS = 2 * _FRESH_SECONDS
_MAX_BINDING_SECONDS = 0.1
_MAX_AGE_SECONDS = 1e9
_REOPEN_SECONDS = 10.0
_REQUESTS = ""  # the routing key, which is no queue's name


def exchange_of(topic: str) -> str:
    return name_for(topic, "+relay")


def not_for(queues: Collection[str]) -> dict[str, str]:
    """Return the header that has these queues' consumers drop a message."""
    return {NOT_FOR_HEADER: "\n".join(queues)} if queues else {}


def open_exchange(connection: AmqpConnection, topic: str) -> bool:
    """Declare a topic's exchange for backfills, and return whether this user may use it."""
    if len((name := exchange_of(topic)).encode()) > MAX_NAME_BYTES:
        return False
    with _warning_if_refused(topic):
        connection.ask("exchange_declare", name, "direct", durable=True)
        connection.ask("exchange_unbind", name, name)  # which needs the rights to write and read
        return True
    return False


@contextlib.contextmanager
def _warning_if_refused(topic: str) -> Iterator[None]:
    try:
        yield
    except ChannelClosedByBroker as error:
        if error.reply_code != ACCESS_REFUSED:
            raise
        logger.warning("New groups of %s get no earlier messages: %s", topic, error.reply_text)


class NewGroup:
    """The consumer's side, for a group that has no queue."""

    def __init__(self, connection: AmqpConnection, subscription: Subscription) -> None:
        self._connection, self._topic = connection, subscription.topic
        queue = queue_of(subscription)
        # If its queue was deleted, the group has had these messages, and only an inbox knows them.
        has_run = connection.has("exchange", queue)
        self._is_waiting = not has_run or subscription.guarantee is Guarantee.EFFECTIVELY_ONCE
        max_age = min(subscription.retention, _MAX_AGE_SECONDS) if has_run else None
        self._request = BackfillRequest(self._topic, queue, max_age)

    def ask_before_binding(self) -> None:
        if self._ask():
            self._connection.run(lambda: False, _SETTLE_SECONDS)

    def ask_after_binding(self) -> None:
        """Ask any relay that has started on this topic just now."""
        self._ask()

    def _ask(self) -> bool:
        """Return whether a relay has got the request, unless one had before."""
        if not self._is_waiting:
            return False
        returned: list[object] = []
        answers: list[Any] = []
        channel, body = self._connection.channel(), msgspec.json.encode(self._request)
        channel.add_on_return_callback(lambda *message: returned.append(message))
        self._connection.call(channel.confirm_delivery, answers.append)
        properties = pika.BasicProperties(delivery_mode=PERSISTENT)
        channel.basic_publish(exchange_of(self._topic), _REQUESTS, body, properties, mandatory=True)
        self._connection.wait_until(lambda: bool(answers), channel)
        channel.close()
        if isinstance(answers[0].method, pika.spec.Basic.Nack):
            raise ConnectionError("a relay's queue did not take the request for earlier messages")
        self._is_waiting = bool(returned)
        return not returned


def join(connection: AmqpConnection, subscription: Subscription) -> None:
    """Let backfills reach a group's queue. It must get the topic's live messages already."""
    queue = queue_of(subscription)
    connection.ask("queue_bind", queue, exchange_of(subscription.topic), queue)
    # This outlasts the queue, and so shows that the group has run.
    with contextlib.suppress(ChannelClosedByBroker):  # someone else has the name
        connection.ask("exchange_declare", queue, "fanout", durable=True, internal=True)


class Requests:
    """The relay's side: its queue of requests."""

    def __init__(self, connection: AmqpConnection, relay: str) -> None:
        self._connection, self._queue = connection, f"onceward.relay.{relay}"
        self._bound: set[str] = set()
        self._held: tuple[int, BackfillRequest] | None = None
        self._empty_at, self._is_usable = 0.0, True
        self._open()

    def follow(self, topic: str) -> None:
        """Have a topic's requests come here. This must precede its first message."""
        if self._is_usable and topic not in self._bound:
            if open_exchange(self._connection, topic):
                with _warning_if_refused(topic):
                    self._connection.ask("queue_bind", self._queue, exchange_of(topic), _REQUESTS)
            self._bound.add(topic)

    def are_waiting(self, fresh: float = _FRESH_SECONDS) -> bool:
        if not self._is_usable or (now := time.monotonic()) < self._empty_at + fresh:
            return False
        if self._held or self._connection.ask("queue_declare", self._queue, True).message_count:
            return True
        self._empty_at = now
        return False

    def next(self, topics: Collection[str]) -> BackfillRequest | None:
        if not self._is_usable and time.monotonic() > self._opened_at + _REOPEN_SECONDS:
            self._open()
        # An idle topic that an earlier release relayed has no binding yet.
        deadline = time.monotonic() + _MAX_BINDING_SECONDS
        for topic in {*topics} - self._bound:
            if time.monotonic() < deadline:
                self.follow(topic)
        if not self._held and self.are_waiting(0):
            self._take()
        return self._held[1] if self._held else None

    def finish(self) -> None:
        if self._held:
            (tag, _), self._held = self._held, None
            self._channel.basic_ack(tag)
            self._connection.run(lambda: True, 0)

    def _open(self) -> None:
        connection, self._opened_at = self._connection, time.monotonic()
        try:
            declare_queue(connection, self._queue, {}, exists=connection.has("queue", self._queue))
            self._channel = connection.channel()
            self._take()  # which shows whether this user may read it
            self._is_usable = True
        except (ChannelClosedByBroker, ConfigurationError) as error:
            if self._is_usable:
                logger.warning("New groups get no earlier messages from this relay: %s", error)
            self._is_usable = False

    def _take(self) -> None:
        while not self._held and (taken := self._connection.get(self._channel, self._queue)):
            tag, body = taken
            if request := _decode(body):
                self._held = tag, request
            else:
                logger.warning("A request for earlier messages cannot be read, and is dropped")
                self._channel.basic_ack(tag)


def _decode(body: bytes) -> BackfillRequest | None:
    try:
        request = msgspec.json.decode(body, type=BackfillRequest)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    queue, age = request.queue, request.max_age
    is_name = queue.isprintable() and len(queue.encode()) <= MAX_NAME_BYTES
    is_of_topic = queue.startswith(name_for(request.topic, ":"))
    return request if is_name and is_of_topic and 0 < (age or 1) <= _MAX_AGE_SECONDS else None
