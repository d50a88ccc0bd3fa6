"""RabbitMQ as a broker: a topic is an exchange, and a group a durable queue."""

import copy
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

import pika

from onceward.errors import ConfigurationError
from onceward.messaging.brokers.base import Broker, Publisher, Source, Subscription
from onceward.messaging.brokers.rabbitmq.connection import AmqpConnection
from onceward.messaging.brokers.rabbitmq.publisher import RabbitPublisher
from onceward.messaging.brokers.rabbitmq.source import RabbitSource
from onceward.messaging.brokers.rabbitmq.topology import MAX_NAME_BYTES, queue_of


class RabbitMq(Broker):
    system = "rabbitmq"
    takes_requests = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        settings = dict(options)
        self._queue_arguments = dict(settings.pop("queue_arguments", {}))
        self._routing_key = settings.pop("routing_key", "")
        self._binding_keys = keys = settings.pop("binding_keys", None)
        is_list = keys is None or (isinstance(keys, list | tuple) and keys)
        if not (is_list and all(map(_is_key, [self._routing_key, *(keys or ())]))):
            raise ConfigurationError(
                f"routing_key is text of at most {MAX_NAME_BYTES} bytes, and binding_keys is a "
                "list of such texts"
            )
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
            return RabbitSource(connection, subscription, self._queue_arguments, self._binding_keys)
        except BaseException:
            connection.close()
            raise

    def publisher(self) -> Publisher:
        return RabbitPublisher(AmqpConnection(self._parameters), self._routing_key)

    def check(self, subscription: Subscription) -> None:
        if not _is_key(queue_of(subscription)):
            raise ConfigurationError(
                f"on RabbitMQ, topic and group together can be at most {MAX_NAME_BYTES - 1} "
                "bytes long"
            )


def _is_key(value: object) -> bool:
    return isinstance(value, str) and len(value.encode()) <= MAX_NAME_BYTES
