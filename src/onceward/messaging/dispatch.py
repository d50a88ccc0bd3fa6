"""Publishing a topic's messages so that no failure can reorder a partition key."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from onceward.errors import BrokerUnavailable, MessageRefused
from onceward.messaging.brokers.base import Broker, Postponed, Publisher, PublishResult
from onceward.messaging.message import BATCH_BYTES, Message
from onceward.runtime.service import FATAL

_MAX_WAVES = 50  # each is a round trip, and other topics wait


class Dispatcher:
    """It connects when needed, and is used by one thread."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._publisher: Publisher | None = None

    def send(self, messages: Sequence[Message]) -> list[PublishResult]:
        """Return a verdict for each of the first few. After a passing failure, the rest wait."""
        try:
            publisher = self._publisher = self._publisher or self._broker.publisher()
        except FATAL:
            raise
        except Exception as error:
            return [Postponed(str(self._broker.unavailable(error)))] * len(messages)
        waves = _waves(messages, publisher.is_atomic)
        verdicts: list[PublishResult] = [None] * sum(map(len, waves))
        while waves:
            wave = waves.pop(0)
            answers = self._publish(publisher, [messages[index] for index in wave])
            for index, answer in reversed(list(zip(wave, answers, strict=True))):
                if isinstance(answer, MessageRefused) and len(wave) > 1:
                    waves.insert(0, [index])  # a broker may refuse a whole batch for one message
                verdicts[index] = answer
            if failure := next((a for a in answers if isinstance(a, BrokerUnavailable)), None):
                for index in itertools.chain(*waves):
                    was_tried = verdicts[index] is not None
                    verdicts[index] = failure if was_tried else Postponed(str(failure))
                break
        return verdicts

    def idle(self) -> None:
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

    def _publish(self, publisher: Publisher, wave: Sequence[Message]) -> Sequence[PublishResult]:
        try:
            return publisher.publish(wave[0].topic, wave)
        except FATAL:
            raise
        except Exception as error:
            self.close()
            return [self._broker.unavailable(error)] * len(wave)


def _waves(messages: Sequence[Message], is_atomic: bool) -> list[list[int]]:
    """A key's next message goes only once its last one is confirmed."""
    waves: list[list[int]] = []
    for index, depth in enumerate(_depths(messages, is_atomic)):
        waves += [[]] if depth == len(waves) else []
        waves[depth].append(index)
    return waves


def _depths(messages: Sequence[Message], is_atomic: bool) -> Iterator[int]:
    seen: Counter[object] = Counter()
    size = 0
    for message in messages:
        depth = seen[message.partition_key]
        if size >= BATCH_BYTES or depth == _MAX_WAVES:
            return
        yield depth
        size += len(message.body)
        seen[message.partition_key] += not is_atomic and message.partition_key is not None
