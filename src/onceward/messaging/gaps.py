"""The message that stands for records which Kafka deleted before a group had read them.

It reaches the consumer with a fault, and so becomes a dead letter.
"""

import functools
from collections.abc import Callable
from typing import Any

from onceward.errors import UnreadableMessage
from onceward.messaging.message import OUR_HEADERS, Message

_GAP = f"{OUR_HEADERS}gap"


def gap(topic: str, partition: int, first: int, last: int, log: str) -> tuple[Message, str]:
    """Return the message and its fault. `log` tells a topic from an earlier one of its name."""
    fault = (
        f"Kafka deleted the offsets {first} to {last} of partition {partition} before the group "
        "read them: send what they held again, and drop this dead letter"
    )
    id_ = f"gap:{partition}:{first}-{last}:{log}"
    return Message(topic, id_, b"", None, {_GAP: fault}, partition, first), fault


def refusing_gaps(function: Callable[..., object]) -> Callable[..., object]:
    """Keep a gap from a user's function. A dead letter that is retried has lost its fault."""

    @functools.wraps(function)
    def wrapper(*args: Any) -> object:
        if fault := args[-1].headers.get(_GAP):
            raise UnreadableMessage(fault)
        return function(*args)

    return wrapper
