"""How far a group has come in a partition, and where it starts when the partition is assigned.

An offset means something only in the log that it was taken from, so each is kept with a `Proof`:
in the metadata of Kafka's committed offset, and in the store's checkpoint.
"""

import contextlib
import re
import time
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition

from onceward.errors import BrokerUnavailable, StoreUnavailable
from onceward.keys.identity import digest
from onceward.messaging.brokers.base import TIMEOUT, Delivery, Ownership, Subscription
from onceward.messaging.brokers.kafka.base import KafkaBase, message_of
from onceward.messaging.brokers.kafka.topics import TopicIdentity
from onceward.messaging.checkpoints import Checkpoint

# Kafka withholds an offset while a dead member's transaction, which may commit it, is open.
_COMMITTED_TIMEOUT = 2 * TIMEOUT


class Proof(NamedTuple):
    """The topic that an offset belongs to, and the last record before that offset if known."""

    topic: TopicIdentity
    record_offset: int = -1
    record_digest: str = ""

    def __str__(self) -> str:
        return ":".join(("onceward", *self.topic, str(self.record_offset), self.record_digest))

    @classmethod
    def parse(cls, text: str | None) -> "Proof":
        """Read a proof. Other metadata, as in an offset that an operator set, proves nothing."""
        if match := re.fullmatch(r"onceward:(\w*):([^:]*):(-1|\d{1,18}):(\w*)", text or ""):
            return cls(TopicIdentity(match[1], match[2]), int(match[3]), match[4])
        return cls(TopicIdentity())


class Partition:
    """How far this consumer has fetched, finished and committed one partition."""

    def __init__(
        self, number: int, ownership: Ownership, start: Checkpoint, has_commit: bool
    ) -> None:
        self.number, self.ownership = number, ownership
        self.start = start
        """Where this consumer would start again. Its position may be `OFFSET_BEGINNING`."""
        self.has_commit = has_commit
        """Whether `start` is Kafka's committed offset."""
        self.next_offset = start.position
        self.with_outputs: dict[int, Delivery] = {}
        """The finished deliveries whose outputs are not committed yet, by offset."""
        self.is_at_end = False
        self.is_stopped = False
        """Whether librdkafka has stopped fetching it, because its offset is not in the log."""
        self.topic = Proof.parse(start.proof).topic
        # Each unfinished offset, with the record that was fetched before it.
        self._unfinished: OrderedDict[int, Any] = OrderedDict()
        self._last_record: Any = None

    @property
    def offset_to_commit(self) -> int:
        """The offset before which all are finished. Offsets have gaps, so it cannot be counted."""
        return next(iter(self._unfinished), self.next_offset)

    @property
    def is_committed(self) -> bool:
        return self.offset_to_commit <= (self.start.position if self.has_commit else -1)

    @property
    def is_settled(self) -> bool:
        return self.is_committed and not self._unfinished

    @property
    def is_held_up(self) -> bool:
        """Whether it is paused for a message that has to wait."""
        return self.ownership.is_paused and bool(self._unfinished)

    def expects(self, offset: int) -> bool:
        """Return whether a record is new. librdkafka may fetch some again after it has paused."""
        return offset >= self.next_offset and not self.is_stopped

    def fetched(self, offset: int, next_offset: int, record: Any = None) -> None:
        """Note a record, or a gap that takes up the offsets before `next_offset`."""
        self._unfinished[offset] = self._last_record
        self.next_offset, self.is_at_end = next_offset, False
        if record is not None:
            self._last_record = record

    def reached_end(self, offset: int) -> None:
        """Move past any transaction markers, which would look like a gap once they are deleted."""
        self.next_offset, self.is_at_end = max(self.next_offset, offset), True

    def finished(self, offset: int) -> None:
        self._unfinished.pop(offset, None)

    def checkpoint(self, skipping: int | None = None) -> Checkpoint:
        """Return what to commit, or what there would be if the offset `skipping` were finished."""
        unfinished = (each for each in self._unfinished.items() if each[0] != skipping)
        offset, record = next(unfinished, (self.next_offset, self._last_record))
        if record is None:
            return Checkpoint(offset, self.start.proof)
        return Checkpoint(offset, str(Proof(self.topic, record.offset(), _digest_of(record))))

    def committed(self, checkpoint: Checkpoint) -> None:
        self.start, self.has_commit = checkpoint, True


def find_starts(
    broker: KafkaBase,
    consumer: Any,
    subscription: Subscription,
    topic: TopicIdentity,
    numbers: Collection[int],
) -> dict[int, tuple[Checkpoint, bool]]:
    """Return where each partition starts, and whether that is Kafka's committed offset.

    It is the committed offset, else the store's checkpoint, else the oldest record.
    """
    wanted = [TopicPartition(subscription.topic, number) for number in numbers]
    committed, remade = {}, set()
    for each in consumer.committed(wanted, _COMMITTED_TIMEOUT):
        if each.error:
            raise KafkaException(each.error)
        # A member can commit to a remade topic before it notices. An offset from another cluster
        # holds, as a tool such as MirrorMaker has put it here on purpose.
        if topic.replaces(Proof.parse(each.metadata).topic):
            remade.add(each.partition)
        elif each.offset >= 0:
            committed[each.partition] = Checkpoint(each.offset, each.metadata or "")
    saved = _load_checkpoints(subscription, {*numbers} - committed.keys())
    known = _in_this_log(broker, subscription, topic, saved) | committed
    remade |= {n for n, each in saved.items() if topic.replaces(Proof.parse(each.proof).topic)}
    starts = {}
    for number in numbers:
        # The group was to read all of a remade topic, so what it has lost already is a gap.
        oldest = Checkpoint(0 if number in remade else OFFSET_BEGINNING)
        position, text = known.get(number, oldest)
        proof = Proof.parse(text)._replace(topic=topic)
        starts[number] = Checkpoint(position, str(proof)), number in committed
    return starts


def _load_checkpoints(subscription: Subscription, numbers: set[int]) -> dict[int, Checkpoint]:
    try:
        saved = subscription.checkpoints.load() if numbers and subscription.checkpoints else {}
    except (StoreUnavailable, TimeoutError) as error:
        raise BrokerUnavailable(
            f"Kafka has no offset for the group, and its checkpoints cannot be read: {error}"
        ) from None
    return {number: saved[str(number)] for number in numbers if str(number) in saved}


def _in_this_log(
    broker: KafkaBase,
    subscription: Subscription,
    topic: TopicIdentity,
    checkpoints: Mapping[int, Checkpoint],
) -> dict[int, Checkpoint]:
    """Return the checkpoints that are from this topic, or from its copy on another cluster."""
    proofs = {number: Proof.parse(each.proof) for number, each in checkpoints.items()}
    proven = {number for number, proof in proofs.items() if proof.topic.is_same(topic)}
    # In a remade topic a record proves nothing: a member may have read it before it noticed.
    unread = {
        number: proof
        for number, proof in proofs.items()
        if proof.record_digest and number not in proven and not topic.replaces(proof.topic)
    }
    if unread:
        proven |= _with_their_records(broker, subscription, topic, unread)
    return {number: checkpoints[number] for number in proven}


def _with_their_records(
    broker: KafkaBase, subscription: Subscription, topic: TopicIdentity, unread: dict[int, Proof]
) -> set[int]:
    """Return the partitions that have the record of their proof at its offset."""
    name, found, deadline = subscription.topic, set(), time.monotonic() + TIMEOUT
    settings = broker.settings.for_consumer(subscription.group, subscription.lease)
    with contextlib.closing(broker.make_client(Consumer, settings, lambda _: None)) as reader:
        reader.assign([TopicPartition(name, n, p.record_offset) for n, p in unread.items()])
        while unread:
            if time.monotonic() >= deadline:
                raise broker.unavailable(f"no answer within {TIMEOUT:.0f} s")
            record = reader.poll(0.1)
            if record is None or not (proof := unread.pop(number := record.partition(), None)):
                continue
            deadline, place = time.monotonic() + TIMEOUT, TopicPartition(name, number)
            reader.pause([place])
            if not (error := record.error()):
                is_same = Proof(proof.topic, record.offset(), _digest_of(record)) == proof
            elif error.code() not in (KafkaError._AUTO_OFFSET_RESET, KafkaError._PARTITION_EOF):
                raise KafkaException(error)
            elif proof.topic.is_same(topic) is None:
                # If the record was deleted, going on skips nothing, and any gap is reported.
                is_same = reader.get_watermark_offsets(place, TIMEOUT)[0] > proof.record_offset
            else:
                is_same = False
            found |= {number} if is_same else set()
    return found


def _digest_of(record: Any) -> str:
    return digest(message_of(record)[0].id, record.key(), record.value()).hex()
