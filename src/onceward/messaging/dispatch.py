"""Publishing a topic's messages so that no failure can reorder a partition key."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from onceward.errors import BrokerUnavailable, MessageRefused
from onceward.messaging.brokers.base import Broker, Postponed, Publisher, PublishResult, Route
from onceward.messaging.message import Message, count_that_fit
from onceward.runtime.service import FATAL

T = TypeVar("T")

_MAX_ROUNDS = 50  # each is a round trip, and other topics wait


class Dispatcher:
    """Publishes in rounds, and connects when it needs to. Only one thread may use it."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._publisher: Publisher | None = None

    def send(self, messages: Sequence[Message], route: Route | None = None) -> list[PublishResult]:
        """Publish the first few messages, and return a result for each of those.

        Once the broker is unavailable for one message, all in later rounds are postponed.
        """
        try:
            rounds = _rounds(messages, self.call(lambda publisher: publisher.is_atomic))
        except BrokerUnavailable as error:
            return [Postponed(str(error))] * len(messages)
        results: list[PublishResult] = [None] * sum(map(len, rounds))
        while rounds:
            round_ = rounds.pop(0)
            answers = self._publish(messages, round_, route)
            for index, answer in reversed(list(zip(round_, answers, strict=True))):
                if isinstance(answer, MessageRefused) and len(round_) > 1:
                    rounds.insert(0, [index])  # a broker may refuse a whole batch for one message
                results[index] = answer
            if failure := next((a for a in answers if isinstance(a, BrokerUnavailable)), None):
                for index in itertools.chain(*rounds):
                    was_tried = results[index] is not None
                    results[index] = failure if was_tried else Postponed(str(failure))
                break
        return results

    @property
    def has_marked(self) -> bool:
        return bool(self._publisher and self._publisher.has_marked)

    def call(self, work: Callable[[Publisher], T]) -> T:
        """Call `work` with a connected publisher, and raise its failure as `BrokerUnavailable`."""
        try:
            self._publisher = self._publisher or self._broker.publisher()
            return work(self._publisher)
        except FATAL:
            raise
        except Exception as error:
            self.close()
            raise self._broker.unavailable(error) from None

    def idle(self) -> None:
        """Keep the connection alive, or drop it if it has failed."""
        try:
            if self._publisher:
                self._publisher.idle()
        except Exception:
            self.close()

    def close(self) -> None:
        publisher, self._publisher = self._publisher, None
        if publisher:
            with contextlib.suppress(Exception):
                publisher.close()

    def _publish(
        self, messages: Sequence[Message], round_: Sequence[int], route: Route | None
    ) -> Sequence[PublishResult]:
        topic, some = messages[0].topic, [messages[index] for index in round_]
        try:
            if route is None:
                return self.call(lambda publisher: publisher.publish(topic, some))
            part = route._replace(positions=[route.positions[index] for index in round_])
            return self.call(lambda publisher: publisher.relay(topic, some, part))
        except BrokerUnavailable as error:
            return [error] * len(round_)


def _rounds(messages: Sequence[Message], is_atomic: bool) -> list[list[int]]:
    """Group the messages' indexes so that a key's next message follows its last one's result."""
    rounds: list[list[int]] = []
    for index, number in enumerate(_round_numbers(messages, is_atomic)):
        rounds += [[]] if number == len(rounds) else []
        rounds[number].append(index)
    return rounds


def _round_numbers(messages: Sequence[Message], is_atomic: bool) -> Iterator[int]:
    count_by_key: Counter[object] = Counter()
    for message in messages[: count_that_fit([len(each.body) for each in messages])[0]]:
        number = count_by_key[message.partition_key]
        if number == _MAX_ROUNDS:
            return
        yield number
        count_by_key[message.partition_key] += not is_atomic and message.partition_key is not None
