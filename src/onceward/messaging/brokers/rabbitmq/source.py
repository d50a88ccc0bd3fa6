"""Reading a group's queue."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from onceward.messaging.brokers.base import Delivery, Ownership, Source, Subscription
from onceward.messaging.brokers.rabbitmq import backfill, topology
from onceward.messaging.brokers.rabbitmq.connection import AmqpConnection
from onceward.messaging.brokers.rabbitmq.publisher import KEY_HEADER
from onceward.messaging.brokers.rabbitmq.topology import queue_of
from onceward.messaging.message import decode, header_text

# This never changes, because a consumer that subscribed anew would be replaced by a standby.
_ORDERED_PREFETCH = 500
# The first matches all on a topic or headers exchange, and the second is ours on a direct one.
_EVERY_KEY = ("#", "")
# A quorum queue adds these, and a redelivery must look like the first one.
_QUORUM_HEADERS = ("x-delivery-count", "x-acquired-count")


class RabbitSource(Source):
    def __init__(
        self,
        connection: AmqpConnection,
        subscription: Subscription,
        arguments: Mapping[str, Any],
        binding_keys: Sequence[str] | None,
    ) -> None:
        self._connection, self._subscription = connection, subscription
        self._queue = queue_of(subscription)
        self._ownership = Ownership(self)
        self._arrived: list[Delivery] = []
        self._unacknowledged = self._prefetch = 0
        self._consumer_tag: str | None = None
        self._is_cancelled = self._has_unsynced_acks = self._has_dropped = False
        self._is_quorum = self._set_up(arguments, binding_keys) == "quorum"
        self._channel = connection.channel()
        self._channel.add_on_cancel_callback(self._on_cancel)

    def fetch(self, room: int, wait: float) -> list[Delivery]:
        if self._subscription.ordered:
            self._subscribe(max(_ORDERED_PREFETCH, 8 * self._subscription.concurrency))
        elif room and not self._prefetch // 4 < self._unacknowledged + room <= self._prefetch:
            # Take no more than the handler can soon finish, so that other consumers get the rest.
            self._subscribe(1 << (self._unacknowledged + room - 1).bit_length())
        self._connection.run(lambda: bool(self._arrived), wait, self._channel)
        if self._is_cancelled:
            raise ConnectionError("the queue was deleted, or its node is down")
        arrived, self._arrived = self._arrived, []
        return arrived

    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool) -> bool:
        for delivery in deliveries:
            self._channel.basic_ack(delivery.receipt)
        self._unacknowledged -= len(deliveries)
        self._has_unsynced_acks = self._is_quorum
        if confirm:
            self._count_ready()  # an ACK has no answer, but the queue takes our requests in order
        return True

    def is_drained(self) -> bool:
        self._has_dropped = False  # dropping one makes room for more
        return not (self._count_ready() or self._unacknowledged or self._has_dropped)

    def close(self) -> None:
        with contextlib.suppress(Exception):  # the connection is dead already
            self._count_ready()
        self._connection.forget_consumers(self._channel)
        self._connection.close()

    def _set_up(self, arguments: Mapping[str, Any], binding_keys: Sequence[str] | None) -> str:
        """Declare and bind the queue, ask for a backfill if it is new, and return its type."""
        connection, subscription, queue = self._connection, self._subscription, self._queue
        exists = connection.has("queue", queue)
        topology.check_queue_type(connection, queue, arguments, exists=exists)
        is_fanout = topology.declare_topic(connection, subscription.topic)
        # A relay cannot tell which messages a group's own keys would have matched.
        takes_backfills = not binding_keys and backfill.open_exchange(
            connection, subscription.topic
        )
        new = (
            backfill.NewGroup(connection, subscription) if takes_backfills and not exists else None
        )
        if new:
            new.ask_before_binding()
        single = {"x-single-active-consumer": True} if subscription.ordered else {}
        kind = topology.declare_queue(connection, queue, {**arguments, **single}, exists=exists)
        for key in binding_keys or ([queue] if is_fanout else _EVERY_KEY):
            connection.ask("queue_bind", queue, subscription.topic, key)
        if takes_backfills:
            backfill.join(connection, subscription)
        if new:
            new.ask_after_binding()
        return kind

    def _count_ready(self) -> int:
        """Return how many messages wait in the queue, once it has applied our earlier ACKs."""
        if self._has_unsynced_acks:
            # A quorum queue answers a count ahead of the ACKs before it, but not a subscription.
            self._has_unsynced_acks = False
            self._connection.call(self._channel.basic_qos, prefetch_count=1)
            extra = self._connection.call(
                self._channel.basic_consume, self._queue, self._on_message
            )
            self._connection.call(self._channel.basic_cancel, extra.consumer_tag)
        return int(
            self._connection.call(
                self._channel.queue_declare, self._queue, passive=True
            ).message_count
        )

    def _subscribe(self, prefetch: int) -> None:
        if prefetch == self._prefetch:
            return
        if self._consumer_tag:  # a prefetch applies to subscriptions made after it
            self._connection.call(self._channel.basic_cancel, self._consumer_tag)
        self._connection.call(self._channel.basic_qos, prefetch_count=prefetch)
        subscribed = self._connection.call(
            self._channel.basic_consume, self._queue, self._on_message
        )
        self._consumer_tag, self._prefetch = subscribed.consumer_tag, prefetch

    def _on_message(self, _: object, method: Any, properties: Any, body: bytes) -> None:
        headers = dict(properties.headers or {})
        if self._queue in header_text(headers.pop(backfill.NOT_FOR_HEADER, "")).split("\n"):
            self._channel.basic_ack(method.delivery_tag)
            self._has_unsynced_acks, self._has_dropped = self._is_quorum, True
            return
        for name in _QUORUM_HEADERS:
            headers.pop(name, None)
        key = headers.pop(KEY_HEADER, None)
        key = key if key is None or isinstance(key, bytes) else header_text(key).encode()
        content = decode(self._subscription.topic, properties.message_id, body, key, headers)
        self._arrived.append(Delivery(*content, self._ownership, method.delivery_tag))
        self._unacknowledged += 1

    def _on_cancel(self, _: object) -> None:
        self._is_cancelled = True
