"""Reading Kafka in a group, and committing only what is finished."""

import contextlib
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from onceward.errors import ConfigurationError
from onceward.messaging.brokers.base import Delivery, Ownership, Source, Subscription
from onceward.messaging.brokers.kafka.base import KafkaBase, message_of
from onceward.messaging.message import Message
from onceward.runtime.service import Outage

# Pausing drops what librdkafka has fetched, so it waits until a poll is nearly due.
_PAUSE_AFTER_SECONDS = 0.5
_COMMIT_RETRY_SECONDS = 0.5


class Partition:
    """How far this consumer has fetched, finished and committed one partition."""

    def __init__(self, number: int, ownership: Ownership) -> None:
        self.number, self.ownership = number, ownership
        self.unfinished: OrderedDict[int, None] = OrderedDict()
        self.outputs: dict[int, Sequence[Message]] = {}
        self.committed = self.next_offset = -1
        self.is_at_end = False

    @property
    def offset_to_commit(self) -> int:
        """The offset before which all are finished. Offsets have gaps, so it cannot be counted."""
        return next(iter(self.unfinished), self.next_offset)

    @property
    def is_committed(self) -> bool:
        return self.offset_to_commit <= self.committed

    def fetched(self, offset: int) -> None:
        self.committed = offset if self.committed < 0 else min(self.committed, offset)
        self.unfinished[offset] = None
        self.next_offset, self.is_at_end = offset + 1, False


class KafkaSource(Source):
    def __init__(self, broker: KafkaBase, subscription: Subscription) -> None:
        self.broker, self.subscription = broker, subscription
        self.outage = Outage(str(subscription))
        self.partitions: dict[int, Partition] = {}
        self._is_member = self._is_paused = False
        self._polled_at = self._commit_at = time.monotonic()
        self._fatal: Any = None
        settings = broker.settings.for_consumer(subscription.group, subscription.lease)
        self._longest_rebalance = int(settings["max.poll.interval.ms"]) / 1000
        self.consumer = broker.make_client(Consumer, settings, self.note_error)
        self.consumer.subscribe(
            [subscription.topic],
            on_assign=self._assigned,
            on_revoke=self._revoked,
            on_lost=self._lost,
        )

    @property
    def is_connected(self) -> bool:
        return bool(self.partitions)

    def fetch(self, room: int, wait: float) -> list[Delivery]:
        if time.monotonic() >= self._commit_at:
            self.commit_finished()
        can_skip_poll = time.monotonic() < self._polled_at + _PAUSE_AFTER_SECONDS
        if can_skip_poll and not (room or self._is_paused):
            time.sleep(wait)
            return []
        self._pause(not room)
        found: list[Delivery] = []
        # One at a time: consume() can return records from before a rebalance after it.
        while len(found) < max(room, 1) and (record := self.consumer.poll(wait)) is not None:
            wait, partition = 0, self.partitions.get(record.partition())
            if error := record.error():
                self._handle_poll_error(error, partition)
            elif partition:
                partition.fetched(offset := record.offset())
                receipt, location = (partition, offset), f"{partition.number}:{offset}"
                found.append(Delivery(*message_of(record), partition.ownership, receipt, location))
        if self._fatal:
            raise KafkaException(self._fatal)
        self._polled_at = time.monotonic()
        return found

    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool) -> bool:
        if confirm:
            return all(map(self._commit_before_handling, deliveries))
        for delivery in deliveries:
            partition, offset = delivery.receipt
            partition.unfinished.pop(offset, None)
            if delivery.outputs:
                partition.outputs[offset] = delivery.outputs
        return self.commit_finished()

    def is_drained(self) -> bool:
        ours = self.partitions.values()
        return self._is_member and all(p.is_at_end and p.is_committed for p in ours)

    def close(self) -> None:
        self.partitions.clear()
        with contextlib.suppress(KafkaException):
            self.consumer.close()

    def commit_finished(self) -> bool:
        offsets = {p: p.offset_to_commit for p in self.partitions.values() if not p.is_committed}
        if offsets and not self.commit(offsets):
            self._commit_at = time.monotonic() + _COMMIT_RETRY_SECONDS
            return False
        for partition, offset in offsets.items():
            partition.committed = offset
            self.outage.end()
        return True

    def commit(self, offsets: dict[Partition, int]) -> bool:
        try:
            answers = self.consumer.commit(offsets=self.positions_of(offsets), asynchronous=False)
        except KafkaException as error:  # which any rebalance can cause
            if error.args[0].code() != KafkaError.REBALANCE_IN_PROGRESS:
                self.note_error(error.args[0])
            return False
        return not any(answer.error for answer in answers)

    def _commit_before_handling(self, delivery: Delivery) -> bool:
        partition, offset = delivery.receipt
        if delivery.ownership.is_over or offset != partition.offset_to_commit:
            return False
        if is_committed := self.commit({partition: offset + 1}):
            del partition.unfinished[offset]
            partition.committed = offset + 1
        return is_committed

    def positions_of(self, offsets: dict[Partition, int]) -> list[TopicPartition]:
        return [
            TopicPartition(self.subscription.topic, p.number, offset)
            for p, offset in offsets.items()
        ]

    def note_error(self, error: Any) -> None:
        if error.fatal() or error.code() == KafkaError._FATAL:  # poll()'s form of a fatal one
            self._fatal = error
        self.outage.note(self.broker.unavailable(error))

    def _handle_poll_error(self, error: Any, partition: Partition | None) -> None:
        if error.code() == KafkaError._PARTITION_EOF:
            if partition:
                partition.is_at_end = True
        elif error.code() == KafkaError.INVALID_SESSION_TIMEOUT:
            raise ConfigurationError(
                f"Kafka refuses a lease of {self.subscription.lease:g} s as the session "
                "timeout: brokers allow 6 s to 30 min, unless "
                "group.min.session.timeout.ms says otherwise"
            )
        elif error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise KafkaException(error)  # librdkafka would look again only after five minutes
        else:
            self.note_error(error)

    def _pause(self, wanted: bool) -> None:
        if wanted or self._is_paused:
            (self.consumer.pause if wanted else self.consumer.resume)(self.consumer.assignment())
        self._is_paused = wanted

    def _assigned(self, _: object, given: list[TopicPartition]) -> None:
        self._is_member = True
        for each in given:
            self.partitions[each.partition] = Partition(each.partition, Ownership(self))

    def _revoked(self, consumer: object, taken: list[TopicPartition]) -> None:
        for each in taken:
            if partition := self.partitions.get(each.partition):
                partition.ownership.end()
        if self.partitions:
            self.subscription.on_revoke(self._longest_rebalance / 2)
            self.commit_finished()
        self._lost(consumer, taken)

    def _lost(self, _: object, taken: list[TopicPartition]) -> None:
        self._pause(False)  # a partition would come back paused
        for each in taken:
            if partition := self.partitions.pop(each.partition, None):
                partition.ownership.end()
        self._is_member = bool(self.partitions)
