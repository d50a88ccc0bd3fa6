"""Messages that take effect once: an outbox, an inbox, and ACKs in the right order."""

from onceward.messaging.blocking import Consumer, Processor, Producer, Relay
from onceward.messaging.bodies import TOMBSTONE
from onceward.messaging.message import Message
from onceward.messaging.outbox.sending import cancel, send
from onceward.messaging.processor import Outputs

__all__ = [
    "TOMBSTONE",
    "Consumer",
    "Message",
    "Outputs",
    "Processor",
    "Producer",
    "Relay",
    "cancel",
    "send",
]
