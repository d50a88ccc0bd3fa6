"""Reading a group's queue."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from pika.exceptions import ChannelClosedByBroker

from onceward.errors import ConfigurationError
from onceward.messaging.brokers.base import Delivery, Ownership, Source, Subscription
from onceward.messaging.brokers.rabbitmq.connection import (
    AmqpConnection,
    declare_topic,
    is_precondition_failure,
)
from onceward.messaging.brokers.rabbitmq.publisher import KEY_HEADER
from onceward.messaging.message import decode, header_text

logger = logging.getLogger("onceward")

# This never changes, because a consumer that subscribed anew would be replaced by a standby.
_ORDERED_PREFETCH = 500


def queue_of(subscription: Subscription) -> str:
    """Return the name of a group's queue, escaped so that no two groups can share one."""
    return f"{subscription.topic}:{subscription.group.replace('%', '%25').replace(':', '%3A')}"


class RabbitSource(Source):
    def __init__(
        self, connection: AmqpConnection, subscription: Subscription, arguments: Mapping[str, Any]
    ) -> None:
        self._connection, self._subscription, self._queue = (
            connection,
            subscription,
            queue_of(subscription),
        )
        self._ownership = Ownership(self)
        self._arrived: list[Delivery] = []
        self._unacknowledged = self._prefetch = 0
        self._consumer_tag: str | None = None
        self._is_cancelled = self._has_unsynced_acks = False
        # The type is named, because a virtual host's default may be another one.
        settings = {"x-queue-type": "classic", **arguments}
        settings |= {"x-single-active-consumer": True} if subscription.ordered else {}
        version = header_text(connection.server_version)
        self._is_quorum = settings["x-queue-type"] == "quorum"
        has_delivery_limit = self._is_quorum and not version.startswith("3.")
        if not (has_delivery_limit and self._declare({"x-delivery-limit": -1} | settings) is None):
            if refusal := self._declare(settings):
                raise ConfigurationError(
                    f"RabbitMQ has this exchange or queue with other settings ({refusal}). "
                    "To change ordered or queue_arguments, drain the queue and delete it"
                )
            if has_delivery_limit:  # it was declared under version 3
                logger.warning("Give the queue %s a policy of delivery-limit -1", self._queue)
        self._channel.add_on_cancel_callback(self._on_cancel)
        connection.call(self._channel.queue_bind, self._queue, subscription.topic)

    def fetch(self, room: int, wait: float) -> list[Delivery]:
        if self._subscription.ordered:
            self._subscribe(_ORDERED_PREFETCH)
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
        return not (self._count_ready() or self._unacknowledged)

    def close(self) -> None:
        with contextlib.suppress(Exception):  # the connection is dead already
            self._count_ready()
        self._connection.forget_consumers(self._channel)
        self._connection.close()

    def _declare(self, arguments: Mapping[str, Any]) -> str | None:
        """Declare the exchange and the queue, and return why the broker refused, if it did."""
        self._channel = channel = self._connection.channel()
        try:
            declare_topic(self._connection, channel, self._subscription.topic)
            self._connection.call(
                channel.queue_declare, self._queue, durable=True, arguments=arguments
            )
        except ChannelClosedByBroker as error:
            if not is_precondition_failure(error):
                raise
            return str(error.reply_text)
        return None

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
        key = headers.pop(KEY_HEADER, None)
        key = key if key is None or isinstance(key, bytes) else header_text(key).encode()
        content = decode(self._subscription.topic, properties.message_id, body, key, headers)
        self._arrived.append(Delivery(*content, self._ownership, method.delivery_tag))
        self._unacknowledged += 1

    def _on_cancel(self, _: object) -> None:
        self._is_cancelled = True
