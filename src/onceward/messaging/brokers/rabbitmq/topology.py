"""Declaring a topic's exchange and a group's queue."""

import ipaddress
import logging
from collections.abc import Mapping
from typing import Any

from pika.exceptions import ChannelClosedByBroker

from onceward.errors import ConfigurationError
from onceward.messaging.brokers.base import Subscription
from onceward.messaging.brokers.rabbitmq.connection import (
    ACCESS_REFUSED,
    PRECONDITION_FAILED,
    AmqpConnection,
)

logger = logging.getLogger("onceward")

MAX_NAME_BYTES = 255
# Before this version, a quorum queue can stay without a leader after its one node has crashed.
_QUORUM_BY_DEFAULT = (3, 13)
_HAS_DELIVERY_LIMIT = (4, 0)
_TYPE = "x-queue-type"
_MAY_BE_A_CLUSTER = (
    "while one node of a cluster is down, its classic queues can lose messages unnoticed, and a "
    "client cannot tell a cluster from a single node. Upgrade to RabbitMQ 3.13, or give the "
    'consumer options={"queue_arguments": {"x-queue-type": "quorum"}} for a cluster, and "classic" '
    "for a single node"
)


def name_for(topic: str, suffix: str) -> str:
    """Return the name of something of ours that belongs to a topic. RabbitMQ reserves `amq.`."""
    return f"{'onceward.' if topic.startswith('amq.') else ''}{topic}{suffix}"


def queue_of(subscription: Subscription) -> str:
    """Return the name of a group's queue, escaped so that no two groups can share one."""
    group = subscription.group.replace("%", "%25").replace(":", "%3A")
    return name_for(subscription.topic, f":{group}")


def declare_topic(connection: AmqpConnection, topic: str) -> bool:
    """Make a fanout exchange, unless another has the name. Return whether it is surely fanout."""
    try:
        connection.ask("exchange_declare", topic, "fanout", durable=True)
    except ChannelClosedByBroker as error:
        if error.reply_code not in (PRECONDITION_FAILED, ACCESS_REFUSED):
            raise
        if not connection.has("exchange", topic):
            raise
        return False
    return True


def declare_queue(
    connection: AmqpConnection, name: str, arguments: Mapping[str, Any], *, exists: bool
) -> str:
    """Declare a durable queue, and return its type. One that exists keeps the type that it has."""
    usual = ["quorum", "classic"] if connection.version >= _QUORUM_BY_DEFAULT else ["classic"]
    # The type is always named, because a virtual host's default may be another one.
    kinds = [arguments[_TYPE]] if _TYPE in arguments else [*dict.fromkeys([*usual, "quorum"])]
    refusals = []
    for kind in kinds if exists else kinds[:1]:
        settings = {**arguments, _TYPE: kind}
        is_limited = kind == "quorum" and connection.version >= _HAS_DELIVERY_LIMIT
        for unlimited in [{"x-delivery-limit": -1}, {}] if is_limited else [{}]:
            try:
                connection.ask("queue_declare", name, durable=True, arguments=unlimited | settings)
            except ChannelClosedByBroker as error:
                if error.reply_code != PRECONDITION_FAILED:
                    raise
                refusals.append(error.reply_text)
                continue
            if is_limited and not unlimited:  # it was declared under version 3
                logger.warning("Give the queue %s a policy of delivery-limit -1", name)
            return str(kind)
    cause = next((each for each in refusals if _TYPE not in each), refusals[0])
    raise ConfigurationError(
        f"RabbitMQ has this queue with other settings ({cause}). "
        "To change ordered or queue_arguments, drain the queue and delete it"
    )


def check_queue_type(
    connection: AmqpConnection, name: str, arguments: Mapping[str, Any], *, exists: bool
) -> None:
    """Refuse to make a classic queue unasked on what may be an old cluster."""
    if _TYPE in arguments or connection.version >= _QUORUM_BY_DEFAULT or _is_local(connection.host):
        return
    if not exists:
        raise ConfigurationError(f"the queue {name} needs a type: {_MAY_BE_A_CLUSTER}")
    logger.warning(
        "The queue %s has no type in its consumer's options: %s", name, _MAY_BE_A_CLUSTER
    )


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
