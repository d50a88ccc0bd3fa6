"""Reading Kafka in a group, and committing only what is finished."""

import contextlib
import logging
import math
import re
import time
from collections.abc import Sequence
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from onceward.errors import ConfigurationError
from onceward.messaging import gaps
from onceward.messaging.brokers.base import (
    TIMEOUT,
    Delivery,
    Guarantee,
    Ownership,
    Source,
    Subscription,
)
from onceward.messaging.brokers.kafka.base import KafkaBase, message_of
from onceward.messaging.brokers.kafka.positions import Partition, Proof, find_starts
from onceward.messaging.brokers.kafka.topics import TopicIdentity, Topics, TopicWatch
from onceward.messaging.checkpoints import Checkpoint
from onceward.runtime.service import Outage

logger = logging.getLogger("onceward")

# Pausing drops what librdkafka has fetched, so it waits until a poll is nearly due.
_PAUSE_AFTER_SECONDS = 0.5
_COMMIT_RETRY_SECONDS = 0.5
_CHECKPOINT_SECONDS = 1.0
# Unchanged checkpoints are saved again, as an earlier owner's late write may have replaced them.
_RESAVE_SECONDS = 60.0
# librdkafka says only in words where a new leader's log parts from the one that we read.
_TRUNCATION = re.compile(r"log truncation detected.*broker end offset is (\d+)")


class KafkaSource(Source):
    confirms_in_sequence = True

    def __init__(self, broker: KafkaBase, subscription: Subscription) -> None:
        self.broker, self.subscription = broker, subscription
        self.outage = Outage(str(subscription))
        self.partitions: dict[int, Partition] = {}
        self._paused: set[int] = set()
        self._is_paused = self._is_leaving = self._is_closing = False
        self._assigned_at = math.inf
        self._polled_at = self._commit_at = self._save_at = self._resave_at = time.monotonic()
        self._saved: dict[str, Checkpoint] = {}
        self._fatal: Any = None
        settings = broker.settings.for_consumer(subscription.group, subscription.lease)
        if subscription.is_one_of_several and "group.instance.id" in settings:
            # Each topic is a member of its own, and two of one name would fence each other.
            settings["group.instance.id"] += f"-{subscription.topic}"
        self._longest_rebalance = int(settings["max.poll.interval.ms"]) / 1000
        self.consumer = broker.make_client(Consumer, settings, self.note_error)
        may_create = broker.settings.creates_topics(by_default=False)
        self._topics = Topics(broker, self.consumer, may_create)
        self._watch = TopicWatch(self._topics, subscription.topic, TopicIdentity())
        self._subscribe()

    @property
    def is_connected(self) -> bool:
        return bool(self.partitions)

    def fetch(self, room: int, wait: float) -> list[Delivery]:
        self._rejoin_if_needed()
        found = self._poll(room, wait)
        if self._fatal:
            raise KafkaException(self._fatal)
        is_reading = self.partitions and not self._is_leaving
        if is_reading and self._watch.was_remade(has_new_records=bool(found)):
            self._start_again()
            return []
        # A busy worker's next ACK commits anyway.
        if wait and not found and time.monotonic() >= self._commit_at:
            self.commit_finished()
        if time.monotonic() >= self._save_at:
            self._save_checkpoints()
        return found

    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool) -> bool:
        if confirm:
            return all(map(self._commit_before_handling, deliveries))
        for delivery in deliveries:
            partition, offset = delivery.receipt
            partition.finished(offset)
            if delivery.outputs:
                partition.with_outputs[offset] = delivery
        return self.commit_finished()

    def is_drained(self) -> bool:
        ours = self.partitions.values()
        # In the consumer protocol, a member's first assignment may be empty, with another to come.
        patience = 0 if ours or self.broker.settings.has_generations else self.subscription.lease
        is_member = not self._is_leaving and time.monotonic() >= self._assigned_at + patience
        return is_member and all((p.is_at_end or p.is_held_up) and p.is_committed for p in ours)

    def close(self) -> None:
        self._is_closing = True
        self.drop_partitions()
        self._topics.close()
        with contextlib.suppress(KafkaException):
            self.consumer.close()

    def drop_partitions(self) -> None:
        """Make sure that nothing more is committed."""
        self._save_checkpoints()
        self.partitions.clear()

    def commit_finished(self) -> bool:
        due = {p: p.checkpoint() for p in self.partitions.values() if not p.is_committed}
        if due and not self.commit(due):
            self._commit_at = time.monotonic() + _COMMIT_RETRY_SECONDS
            return False
        for partition, checkpoint in due.items():
            partition.committed(checkpoint)
            self.outage.end()
        return True

    def commit(self, checkpoints: dict[Partition, Checkpoint]) -> bool:
        try:
            answers = self.consumer.commit(offsets=self.offsets_of(checkpoints), asynchronous=False)
        except KafkaException as error:  # which any rebalance can cause
            if error.args[0].code() != KafkaError.REBALANCE_IN_PROGRESS:
                self.note_error(error.args[0])
            return False
        return not any(answer.error for answer in answers)

    def offsets_of(self, checkpoints: dict[Partition, Checkpoint]) -> list[TopicPartition]:
        return [
            TopicPartition(self.subscription.topic, partition.number, position, proof)
            for partition, (position, proof) in checkpoints.items()
        ]

    def note_error(self, error: Any) -> None:
        if error.fatal() or error.code() == KafkaError._FATAL:  # poll()'s form of a fatal one
            self._fatal = error
        self._watch.doubt()
        self.outage.note(self.broker.unavailable(error))

    def _poll(self, room: int, wait: float) -> list[Delivery]:
        can_skip_poll = time.monotonic() < self._polled_at + _PAUSE_AFTER_SECONDS
        if can_skip_poll and not (room or self._is_paused):
            time.sleep(wait)
            return []
        self._pause(not room)
        found: list[Delivery] = []
        for record in self._take_records(room, wait):
            partition = self.partitions.get(record.partition())
            if error := record.error():
                found += self._handle_poll_error(error, partition, record.offset())
            elif partition and partition.expects(offset := record.offset()):
                partition.fetched(offset, offset + 1, record)
                message, fault = message_of(record, derives_id=self.broker.derives_ids)
                location = f"{partition.number}:{offset}:{partition.topic.topic_id}"
                receipt = partition, offset
                found.append(Delivery(message, fault, partition.ownership, receipt, location))
        self._polled_at = time.monotonic()
        return found

    def _take_records(self, room: int, wait: float) -> list[Any]:
        """Take records in as few calls as can be, since after each it must wait for the GIL."""
        records = []
        if wait:  # consume() would wait for as many as it was asked for
            if (first := self.consumer.poll(wait)) is None:
                return []
            records.append(first)
        before = self.partitions.copy()
        if (rest := max(room, 1) - len(records)) > 0:
            records += self.consumer.consume(rest, 0)
        # A rebalance runs inside that call, so records from before it could pass for later ones.
        renewed = {n for n, old in before.items() if self.partitions.get(n, old) is not old}
        if renewed and any(record.partition() in renewed for record in records):
            raise self.broker.unavailable("a rebalance cut into a fetch")
        return records

    def _commit_before_handling(self, delivery: Delivery) -> bool:
        partition, offset = delivery.receipt
        if delivery.ownership.is_over or offset != partition.offset_to_commit:
            return False
        checkpoint = partition.checkpoint(skipping=offset)
        if is_committed := self.commit({partition: checkpoint}):
            partition.finished(offset)
            partition.committed(checkpoint)
            self._save_checkpoints()  # no inbox would stop a repeat from an older checkpoint
        return is_committed

    def _save_checkpoints(self) -> None:
        """Have the committed offsets written to the store, well before the inbox forgets any."""
        now, subscription = time.monotonic(), self.subscription
        self._save_at = now + min(_CHECKPOINT_SECONDS, subscription.retention / 2)
        if now >= self._resave_at:
            self._saved, self._resave_at = {}, now + _RESAVE_SECONDS
        latest = {str(p.number): p.start for p in self.partitions.values() if p.has_commit}
        if subscription.checkpoints:
            subscription.checkpoints.save(dict(latest.items() - self._saved.items()))
        self._saved = latest

    def _handle_poll_error(
        self, error: Any, partition: Partition | None, offset: int
    ) -> list[Delivery]:
        if error.code() == KafkaError._PARTITION_EOF:
            if partition and not partition.is_stopped:
                partition.reached_end(offset)
        elif error.code() == KafkaError._AUTO_OFFSET_RESET:
            if partition and not partition.is_stopped:
                return self._handle_missing_offset(partition, error)
        elif error.code() == KafkaError.INVALID_SESSION_TIMEOUT:
            raise ConfigurationError(
                f"Kafka refuses a lease of {self.subscription.lease:g} s as the session "
                "timeout: brokers allow 6 s to 30 min, unless "
                "group.min.session.timeout.ms says otherwise"
            )
        elif error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
            # librdkafka would look again only after five minutes.
            self._topics.forget(topic := self.subscription.topic)
            raise KafkaException(self._topics.ensure(topic) or error)
        else:
            self.note_error(error)
        return []

    def _handle_missing_offset(self, partition: Partition, error: Any) -> list[Delivery]:
        """Choose where to go on when the next offset is not in the log, and return any gap."""
        topic, number, wanted = self.subscription.topic, partition.number, partition.next_offset
        partition.is_stopped, partition.is_at_end = True, False
        if self._topics.identify(topic).replaces(partition.topic):
            self._start_again()
        if wanted < 0 or self._is_leaving:
            return []
        oldest, end = self.consumer.get_watermark_offsets(TopicPartition(topic, number), TIMEOUT)
        if wanted < oldest:
            message, fault = gaps.gap(topic, number, wanted, oldest - 1, partition.topic.topic_id)
            logger.warning("%s has a gap: %s", self.subscription, fault)
            partition.fetched(wanted, oldest)
            return [Delivery(message, fault, partition.ownership, (partition, wanted), message.id)]
        if truncation := _TRUNCATION.search(error.str()):
            self._go_back(partition, int(truncation[1]))
        elif wanted > end:
            # Any of its records may be new, and only an inbox can tell which.
            may_repeat = self.subscription.guarantee is not Guarantee.AT_MOST_ONCE
            self._go_back(partition, oldest if may_repeat else end)
        return []

    def _go_back(self, old: Partition, offset: int) -> None:
        offset = min(offset, old.offset_to_commit)
        if old.with_outputs:
            offset = min(offset, *old.with_outputs)
        logger.warning(
            "%s goes back from offset %d to %d in partition %d, whose log has become shorter",
            *(self.subscription, old.next_offset, offset, old.number),
        )
        old.ownership.end()
        start = Checkpoint(offset, str(Proof(old.topic)))
        new = self.partitions[old.number] = Partition(old.number, Ownership(self), start, False)
        new.is_stopped = True

    def _rejoin_if_needed(self) -> None:
        """Have the partitions assigned anew, which alone makes librdkafka fetch a stopped one."""
        stopped = [partition for partition in self.partitions.values() if partition.is_stopped]
        if self._is_leaving and not self.partitions:
            self._subscribe()
        elif stopped and all(partition.is_settled for partition in stopped):
            self._leave()

    def _leave(self) -> None:
        if not self._is_leaving:
            self._is_leaving = True
            self.consumer.unsubscribe()

    def _start_again(self) -> None:
        logger.warning("%s starts again, as its topic has been made anew", self.subscription)
        for partition in self.partitions.values():
            partition.is_stopped = True
        self._leave()

    def _subscribe(self) -> None:
        self._is_leaving, self._assigned_at = False, math.inf
        self.consumer.subscribe(
            [self.subscription.topic],
            on_assign=self._assigned,
            on_revoke=self._revoked,
            on_lost=self._lost,
        )

    def _pause(self, wanted: bool) -> None:
        """Pause all partitions, or else only those in which a message has to wait."""
        self._set_paused({n for n, p in self.partitions.items() if wanted or p.is_held_up})
        self._is_paused = wanted

    def _set_paused(self, numbers: set[int]) -> None:
        for change, changed in (
            (self.consumer.pause, numbers - self._paused),
            (self.consumer.resume, self._paused - numbers),
        ):
            if changed:
                change([TopicPartition(self.subscription.topic, number) for number in changed])
        self._paused = numbers

    def _assigned(self, consumer: Any, given: list[TopicPartition]) -> None:
        if given and not self._is_closing:
            identity = self._topics.identify(topic := self.subscription.topic)
            if not self.partitions:  # or the watch would miss that theirs is an older topic
                self._watch = TopicWatch(self._topics, topic, identity)
            numbers = [each.partition for each in given]
            starts = find_starts(self.broker, consumer, self.subscription, identity, numbers)
            for each in given:
                partition = Partition(each.partition, Ownership(self), *starts[each.partition])
                self.partitions[each.partition], each.offset = partition, partition.next_offset
            is_incremental = self.broker.settings.is_incremental
            (consumer.incremental_assign if is_incremental else consumer.assign)(given)
        self._assigned_at = time.monotonic()

    def _revoked(self, consumer: object, taken: list[TopicPartition]) -> None:
        for each in taken:
            if partition := self.partitions.get(each.partition):
                partition.ownership.end()
        if self.partitions:
            self.subscription.on_revoke(self._longest_rebalance / 2)
            self.commit_finished()
        self._lost(consumer, taken)

    def _lost(self, _: object, taken: list[TopicPartition]) -> None:
        self._is_paused = False
        self._set_paused(set())  # a partition would come back paused
        self._save_checkpoints()
        for each in taken:
            if partition := self.partitions.pop(each.partition, None):
                partition.ownership.end()
        if not self.partitions:
            self._assigned_at = math.inf
