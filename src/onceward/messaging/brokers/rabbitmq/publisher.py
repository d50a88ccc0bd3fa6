"""Publishing to RabbitMQ: a message counts once it is both routed and confirmed."""

from collections.abc import Sequence
from typing import Any

import pika
from pika.exceptions import ChannelClosedByBroker

from onceward.errors import BrokerUnavailable, MessageRefused
from onceward.messaging.brokers.base import Postponed, Publisher, PublishResult
from onceward.messaging.brokers.rabbitmq.connection import (
    AmqpConnection,
    declare_topic,
    is_precondition_failure,
)
from onceward.messaging.message import OUR_HEADERS, Message, wire_headers

KEY_HEADER = f"{OUR_HEADERS}partition-key"
_PERSISTENT = 2


class RabbitPublisher(Publisher):
    def __init__(self, connection: AmqpConnection) -> None:
        self._connection = connection
        self._channel: Any = None
        self._declared: set[str] = set()
        self._tag = 0
        self._unconfirmed: set[int] = set()
        self._nacked: set[int] = set()
        self._returned: set[str] = set()

    def publish(self, topic: str, messages: Sequence[Message]) -> Sequence[PublishResult]:
        self.idle()
        if self._connection.blocked_by:  # a new connection would only be blocked in turn
            return [Postponed(self._describe_block())] * len(messages)
        try:
            self._prepare(topic)
        except ChannelClosedByBroker as error:
            return [Postponed(f"RabbitMQ refuses the exchange: {error.reply_text}")] * len(messages)
        tags = range(self._tag + 1, self._tag + 1 + len(messages))
        self._tag, self._unconfirmed = tags[-1], set(tags)
        self._nacked, self._returned = set(), set()
        for message in messages:
            key = {} if message.partition_key is None else {KEY_HEADER: message.partition_key}
            headers: Any = (wire_headers(message) | key) or None
            properties = pika.BasicProperties(
                message_id=message.id, headers=headers, delivery_mode=_PERSISTENT
            )
            self._channel.basic_publish(topic, "", message.body, properties, mandatory=True)
        if_unconfirmed: PublishResult
        try:
            self._connection.wait_until(
                lambda: bool(self._connection.blocked_by) or not self._unconfirmed, self._channel
            )
            if_unconfirmed = BrokerUnavailable(self._describe_block())
        except ChannelClosedByBroker as error:
            kind = MessageRefused if is_precondition_failure(error) else BrokerUnavailable
            if_unconfirmed = kind(f"RabbitMQ refuses it: {error.reply_text}")
        return [self._result(*each, if_unconfirmed) for each in zip(tags, messages, strict=True)]

    def idle(self) -> None:
        self._connection.run(lambda: True, 0)

    def close(self) -> None:
        self._connection.close()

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
            declare_topic(self._connection, self._channel, topic)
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
