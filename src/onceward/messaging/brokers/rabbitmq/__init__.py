"""RabbitMQ as a broker: a topic is a fanout exchange, and a group a durable queue."""

import copy
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

import pika

from onceward.errors import ConfigurationError
from onceward.messaging.brokers.base import Broker, Publisher, Source, Subscription
from onceward.messaging.brokers.rabbitmq.connection import AmqpConnection
from onceward.messaging.brokers.rabbitmq.publisher import RabbitPublisher
from onceward.messaging.brokers.rabbitmq.source import RabbitSource, queue_of

_MAX_QUEUE_NAME_BYTES = 255


class RabbitMq(Broker):
    system = "rabbitmq"

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        settings = dict(options)
        self._queue_arguments = dict(settings.pop("queue_arguments", {}))
        try:
            parts = urlsplit(url)
            if (
                parts.fragment
                or not parts.hostname
                or "@" in parts.path + parts.query.split("=")[0]
            ):
                raise ValueError
            self._parameters = parameters = pika.URLParameters(url)
        except (ValueError, TypeError, SyntaxError, OSError):
            raise ConfigurationError(
                "the broker URL is malformed, or has an option that pika does not accept: expected "
                "amqp://user:password@host:port/vhost, with characters such as @ / # ? in the "
                "password percent-encoded"
            ) from None
        for name, value in settings.items():
            try:
                setattr(parameters, name, value)
            except (AttributeError, TypeError, ValueError):
                raise ConfigurationError(f"pika does not accept the option {name} so") from None
        address = f"{parameters.host}:{parameters.port}/{quote(parameters.virtual_host, safe='')}"
        super().__init__(f"amqp://{address}", getattr(parameters.credentials, "password", None))

    def source(self, subscription: Subscription) -> Source:
        parameters = copy.copy(self._parameters)
        if parameters.heartbeat is None:  # the broker drops us after three missed heartbeats
            parameters.heartbeat = min(max(round(subscription.lease / 3), 1), 600)
        connection = AmqpConnection(parameters)
        try:
            return RabbitSource(connection, subscription, self._queue_arguments)
        except BaseException:
            connection.close()
            raise

    def publisher(self) -> Publisher:
        return RabbitPublisher(AmqpConnection(self._parameters))

    def check(self, subscription: Subscription) -> None:
        is_too_long = len(queue_of(subscription).encode()) > _MAX_QUEUE_NAME_BYTES
        if is_too_long or subscription.topic.startswith("amq."):
            raise ConfigurationError(
                f"on RabbitMQ, topic and group together can be at most {_MAX_QUEUE_NAME_BYTES - 1} "
                "bytes long, and a topic cannot start with amq."
            )
