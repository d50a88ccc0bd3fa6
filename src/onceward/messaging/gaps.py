"""The message that stands for records which Kafka deleted before a group had read them.

It reaches the consumer with a fault, and so becomes a dead letter.
"""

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


def fault_of(message: Message) -> str | None:
    """Return the fault of a gap, which it has lost if it is a dead letter that is retried."""
    return message.headers.get(_GAP)
