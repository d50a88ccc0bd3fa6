"""Committing a group's offsets in one Kafka transaction with what its handler sent."""

import contextlib
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from confluent_kafka import KafkaException, Producer, TopicPartition

from onceward.messaging.brokers.base import TIMEOUT, Delivery, Ownership, Source, Subscription
from onceward.messaging.brokers.kafka import Kafka
from onceward.messaging.brokers.kafka.base import produce
from onceward.messaging.brokers.kafka.positions import Partition
from onceward.messaging.brokers.kafka.publisher import PERMANENT_ERRORS
from onceward.messaging.brokers.kafka.source import KafkaSource
from onceward.messaging.brokers.kafka.topics import Topics
from onceward.messaging.checkpoints import Checkpoint
from onceward.messaging.message import Message
from onceward.runtime import background

# Outputs wait in memory until all earlier offsets of their partition are finished.
_MAX_WAITING_INPUTS = 5000
_MAX_QUEUED_OUTPUTS = 1000  # librdkafka's queue holds this many of the largest size
_TRIES = 6
_MAX_SUSPECTS = 100_000

# Each output, with the location of its input.
_Outputs = Sequence[tuple[str | None, Message]]


class TransactionalKafka(Kafka):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        # These outlive a source, because finding a refused output takes several transactions.
        self.suspects: dict[str | None, bool] = {}
        """The inputs of aborted transactions, by location, and whether each must be sent alone."""
        self.refused: dict[str | None, str] = {}
        """Why Kafka refuses an output, by the location of the input that it came from."""

    def source(self, subscription: Subscription) -> Source:
        return _Source(self, subscription)


class _Source(KafkaSource):
    broker: TransactionalKafka

    def __init__(self, broker: TransactionalKafka, subscription: Subscription) -> None:
        super().__init__(broker, subscription)
        self._group_metadata: bytes | None = None
        self._refusals: list[tuple[str | None, Any]] = []
        self._given_up: dict[str | None, tuple[Partition, int]] = {}
        # The group's generation fences a zombie (KIP-447), so the id need not outlive us.
        ours = {"transactional.id": f"{subscription.group}-{subscription.owner}"}
        defaults = {
            "transaction.timeout.ms": int(min(max(subscription.lease, TIMEOUT), 900) * 1000)
        }
        try:
            settings = defaults | broker.settings.for_producer() | ours
            self._producer = broker.make_client(Producer, settings, self.note_error)
            may_create = broker.settings.creates_topics(by_default=True)
            self._output_topics = Topics(broker, self._producer, may_create)
            _call_resuming(self._producer.init_transactions)
        except BaseException:
            self.close()
            raise

    def fetch(self, room: int, wait: float) -> list[Delivery]:
        if wait:  # while there is work, each transaction polls the producer
            self._producer.poll(0)
            self._output_topics.idle()
        waiting = sum(len(partition.with_outputs) for partition in self.partitions.values())
        deliveries = super().fetch(room if waiting < _MAX_WAITING_INPUTS else 0, wait)
        for delivery in deliveries:
            delivery.fault = delivery.fault or self.broker.refused.get(delivery.location)
        return deliveries

    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool) -> bool:
        if deliveries[0].receipt is None:  # a dead letter, which has no offset to commit
            outputs = [(None, output) for output in deliveries[0].outputs]
            is_sent = self._have_topics(outputs) and self._transact(outputs, [])
            deliveries[0].fault = self.broker.refused.pop(None, None)
            return is_sent
        # A refusal is kept until its offset commits. After an abort, the input would run again.
        refused = (each for each in deliveries if each.location in self.broker.refused)
        self._given_up |= {each.location: each.receipt for each in refused}
        return super().ack(deliveries, confirm=confirm)

    def commit(self, checkpoints: dict[Partition, Checkpoint]) -> bool:
        inputs = [
            (partition, offset)
            for partition, checkpoint in checkpoints.items()
            for offset in sorted(o for o in partition.with_outputs if o < checkpoint.position)
        ]
        deliveries = (partition.with_outputs[offset] for partition, offset in inputs)
        outputs = [(each.location, output) for each in deliveries for output in each.outputs]
        if not self._have_topics(outputs):
            return False
        try:
            is_committed = self._transact(outputs, self.offsets_of(checkpoints))
        except BaseException:
            self.drop_partitions()  # it may have committed, so it must never be sent again
            raise
        for partition, offset in inputs:
            del partition.with_outputs[offset]
        if not is_committed:
            self._rewind()
            return False
        for location, (partition, offset) in list(self._given_up.items()):
            if partition in checkpoints and offset < checkpoints[partition].position:
                del self._given_up[location], self.broker.refused[location]
        return True

    def close(self) -> None:
        super().close()
        # The producer refers back to us, and keeps its threads and sockets until it is freed.
        vars(self).pop("_output_topics", None)
        with contextlib.suppress(KafkaException, KeyError):
            vars(self).pop("_producer").purge(blocking=False)

    def _assigned(self, consumer: Any, given: list[TopicPartition]) -> None:
        self._keep_group_metadata(consumer)
        super()._assigned(consumer, given)

    def _revoked(self, consumer: Any, taken: list[TopicPartition]) -> None:
        self._keep_group_metadata(consumer)  # a cooperative revocation comes in a new generation
        super()._revoked(consumer, taken)

    def _keep_group_metadata(self, consumer: Any) -> None:
        """Remember the generation in which the partitions were ours.

        An expelled member has no generation, and a broker cannot fence a commit that names none.
        """
        if self.broker.settings.has_generations:
            self._group_metadata = consumer.consumer_group_metadata()

    def _have_topics(self, outputs: _Outputs) -> bool:
        """Return whether the outputs' topics exist, after creating those that may be created."""
        for topic in {output.topic for _, output in outputs}:
            error = self._output_topics.ensure(topic)
            # The transaction finds out which input to blame for a permanent error.
            if error is not None and error.code() not in PERMANENT_ERRORS:
                self.outage.note(f"it cannot write to {topic}: {self.broker.describe(error)}")
                return False
        return True

    def _transact(self, outputs: _Outputs, offsets: list[TopicPartition]) -> bool:
        """Return whether the transaction committed. An exception leaves the producer unusable."""
        producer, is_producing = self._producer, True
        producer.begin_transaction()
        try:
            for location, alike in itertools.groupby(outputs, lambda each: each[0]):
                self._produce(location, [output for _, output in alike])
            is_producing = False
            if offsets:
                group = self._group_metadata or self.consumer.consumer_group_metadata()
                _call_resuming(self._send_offsets, offsets, group)
            _call_resuming(producer.commit_transaction)
        except KafkaException as failure:
            error = failure.args[0]
            # produce() has no flags for its errors; an abort finds out if they were fatal.
            if error.fatal() or not (is_producing or error.txn_requires_abort()):
                raise
            _call_resuming(producer.abort_transaction)
            self._find_refused_output(outputs)
            for _, output in outputs:
                self._output_topics.forget(output.topic)
            time.sleep(self.outage.note(f"a transaction failed: {self.broker.describe(error)}"))
            return False
        for location, _ in outputs if self.broker.suspects else ():
            self.broker.suspects.pop(location, None)
        return True

    def _send_offsets(self, offsets: list[TopicPartition], group: bytes, timeout: float) -> None:
        """Give up on the producer if the call outlasts its time-out.

        After the group's coordinator has died, librdkafka may wait for it for ever. The next
        producer has the same transactional id, so its start aborts this transaction.
        """
        send = self._producer.send_offsets_to_transaction
        sending = background.in_thread(lambda: send(offsets, group, timeout))
        try:
            sending.result(timeout * 1.2)
        except TimeoutError:
            raise self.broker.unavailable("the group's coordinator does not answer") from None

    def _produce(self, location: str | None, outputs: Sequence[Message]) -> None:
        """Send one input's outputs, in batches of their own if Kafka may be refusing them."""

        def report(error: Any, _: object = None) -> None:
            if error is not None:
                self._refusals.append((location, error))

        producer, suspects = self._producer, self.broker.suspects
        # Each report waits for the GIL, and a transaction fails by itself without them.
        reporting = {"on_delivery": report} if location in suspects else {}
        if is_alone := suspects.get(location):
            producer.flush(TIMEOUT)
        for output in outputs:
            if len(producer) >= _MAX_QUEUED_OUTPUTS:
                producer.flush(TIMEOUT)
            try:
                produce(producer, output, **reporting)
            except KafkaException as failure:
                report(failure.args[0])
                raise
        # This outlasts the transaction, in case so many round trips make that time out.
        if is_alone and not producer.flush(TIMEOUT) and not self._refusals:
            suspects[location] = False

    def _find_refused_output(self, outputs: _Outputs) -> None:
        """After an abort, note which input has an output that Kafka refuses for good.

        A broker refuses a whole batch for one record, so this takes a further try, one by one.
        """
        self._producer.poll(0)
        refusals = [each for each in self._refusals if each[1].code() in PERMANENT_ERRORS]
        self._refusals.clear()
        suspects = self.broker.suspects
        if len(suspects) > _MAX_SUSPECTS:  # those of partitions that have gone to other members
            suspects.clear()
        for location, _ in outputs:
            suspects.setdefault(location, False)
        if refusals and suspects.get(refusals[0][0]):
            location, error = refusals[0]
            cause = self.broker.describe(error)
            self.broker.refused[location] = f"Kafka refuses an output of it: {cause}"
            del suspects[location]
        else:
            suspects |= {location: True for location, _ in refusals}

    def _rewind(self) -> None:
        """Go back to the committed offsets, to fetch the inputs of an aborted transaction."""
        for old in list(self.partitions.values()):
            is_revoked = old.ownership.is_over
            old.ownership.end()
            new = Partition(old.number, Ownership(self), old.start, old.has_commit)
            self.partitions[old.number], new.is_stopped = new, old.is_stopped
            if is_revoked:
                new.ownership.end()
            elif old.next_offset == new.next_offset:
                new.is_at_end = old.is_at_end
            elif not old.is_stopped:
                place = TopicPartition(self.subscription.topic, new.number, new.next_offset)
                self.consumer.seek(place)


def _call_resuming(call: Callable[..., None], *args: Any) -> None:
    """Repeat a call after a retriable error, which leaves it under way and allows no other."""
    for tries_left in reversed(range(_TRIES)):
        try:
            return call(*args, TIMEOUT)
        except KafkaException as error:
            if not (tries_left and error.args[0].retriable()):
                raise
    return None
