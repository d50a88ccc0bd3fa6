"""Publishing to RabbitMQ: a message counts once it is both routed and confirmed."""

from collections.abc import Collection, Sequence
from typing import Any

import pika
from pika.exceptions import ChannelClosedByBroker

from onceward.errors import BrokerUnavailable, MessageRefused
from onceward.messaging.brokers.base import (
    BackfillRequest,
    NoSuchGroup,
    Overtaking,
    Postponed,
    Publisher,
    PublishResult,
    Route,
)
from onceward.messaging.brokers.rabbitmq import backfill
from onceward.messaging.brokers.rabbitmq.connection import (
    PERSISTENT,
    PRECONDITION_FAILED,
    AmqpConnection,
)
from onceward.messaging.brokers.rabbitmq.topology import declare_topic
from onceward.messaging.message import OUR_HEADERS, Message, wire_headers

KEY_HEADER = f"{OUR_HEADERS}partition-key"


class RabbitPublisher(Publisher):
    def __init__(self, connection: AmqpConnection, routing_key: str) -> None:
        self._connection, self._routing_key = connection, routing_key
        self._requests: backfill.Requests | None = None
        self._channel: Any = None
        self._declared: set[str] = set()
        self._tag = 0
        self._unconfirmed: set[int] = set()
        self._nacked: set[int] = set()
        self._returned: set[str] = set()

    def publish(self, topic: str, messages: Sequence[Message]) -> Sequence[PublishResult]:
        return self._publish(topic, messages, None)

    def relay(
        self, topic: str, messages: Sequence[Message], route: Route
    ) -> Sequence[PublishResult]:
        return self._publish(topic, messages, route)

    def probe(self, topic: str, route: Route) -> PublishResult:
        assert route.only_for
        dropped = route._replace(not_for=[route.only_for])
        return self._publish(topic, [Message(topic, "probe", b"")], dropped)[0]

    def next_request(self, relay: str, topics: Collection[str]) -> BackfillRequest | None:
        self.idle()
        return None if self._connection.blocked_by else self._requests_of(relay).next(topics)

    def finish_request(self) -> None:
        if self._requests:
            self._requests.finish()

    def idle(self) -> None:
        self._connection.run(lambda: True, 0)

    def close(self) -> None:
        self._connection.close()

    def _requests_of(self, relay: str) -> backfill.Requests:
        self._requests = self._requests or backfill.Requests(self._connection, relay)
        return self._requests

    def _publish(
        self, topic: str, messages: Sequence[Message], route: Route | None
    ) -> Sequence[PublishResult]:
        self.idle()
        if self._connection.blocked_by:  # a new connection would only be blocked in turn
            return [Postponed(self._describe_block())] * len(messages)
        try:
            self._prepare(topic)
            if route:
                (requests := self._requests_of(route.relay)).follow(topic)
                if requests.are_waiting():
                    return [Overtaking("a new group has asked for earlier messages")] * len(
                        messages
                    )
        except ChannelClosedByBroker as error:
            return [Postponed(f"RabbitMQ refuses the exchange: {error.reply_text}")] * len(messages)
        queue, ours = route and route.only_for, backfill.not_for(route.not_for if route else ())
        to = (backfill.exchange_of(topic), queue) if queue else (topic, self._routing_key)
        tags = range(self._tag + 1, self._tag + 1 + len(messages))
        self._tag, self._unconfirmed = tags[-1], set(tags)
        self._nacked, self._returned = set(), set()
        for message in messages:
            key = {} if message.partition_key is None else {KEY_HEADER: message.partition_key}
            headers: Any = (wire_headers(message) | key | ours) or None
            properties = pika.BasicProperties(
                message_id=message.id, headers=headers, delivery_mode=PERSISTENT
            )
            self._channel.basic_publish(*to, message.body, properties, mandatory=True)
        if_unconfirmed: PublishResult
        try:
            self._connection.wait_until(
                lambda: bool(self._connection.blocked_by) or not self._unconfirmed, self._channel
            )
            if_unconfirmed = BrokerUnavailable(self._describe_block())
        except ChannelClosedByBroker as error:
            kind = MessageRefused if error.reply_code == PRECONDITION_FAILED else BrokerUnavailable
            if_unconfirmed = kind(f"RabbitMQ refuses it: {error.reply_text}")
        if queue and self._returned and not self._connection.has("queue", queue):
            return [NoSuchGroup(f"the queue {queue} does not exist")] * len(messages)
        return [self._result(*each, if_unconfirmed) for each in zip(tags, messages, strict=True)]

    def _describe_block(self) -> str:
        return f"RabbitMQ blocks publishers: {self._connection.blocked_by}"

    def _result(self, tag: int, message: Message, if_unconfirmed: PublishResult) -> PublishResult:
        if message.id in self._returned:
            return Postponed("no queue is bound to the topic yet: start a consumer of it")
        if tag in self._nacked:
            return BrokerUnavailable("RabbitMQ did not take it: a queue is full or down")
        return if_unconfirmed if tag in self._unconfirmed else None

    def _prepare(self, topic: str) -> None:
        if not (self._channel and self._channel.is_open):
            self._channel, self._declared, self._tag = self._connection.channel(), set(), 0
            self._channel.add_on_return_callback(self._on_return)
            self._connection.call(self._channel.confirm_delivery, self._on_confirm)
        if topic not in self._declared:
            declare_topic(self._connection, topic)
            self._declared.add(topic)

    def _on_return(self, _: object, __: object, properties: Any, ___: object) -> None:
        self._returned.add(properties.message_id)  # this comes before its confirmation

    def _on_confirm(self, frame: Any) -> None:
        last = frame.method.delivery_tag
        tags = (
            {tag for tag in self._unconfirmed if tag <= last} if frame.method.multiple else {last}
        )
        self._unconfirmed -= tags
        if isinstance(frame.method, pika.spec.Basic.Nack):
            self._nacked |= tags
