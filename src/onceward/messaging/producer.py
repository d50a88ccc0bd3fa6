"""Publishing straight to a broker, for a sender that has no database."""

import atexit
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Literal, cast

from onceward.errors import BrokerUnavailable, ConfigurationError
from onceward.messaging.brokers import open_broker
from onceward.messaging.brokers.base import TIMEOUT, Broker, PublishResult
from onceward.messaging.dispatch import Dispatcher
from onceward.messaging.message import Message
from onceward.runtime import background
from onceward.runtime.backoff import Schedule
from onceward.runtime.durations import Duration
from onceward.runtime.flow import Flow, run
from onceward.runtime.scoped import PerProcess
from onceward.storage import risks
from onceward.storage.registry import StoreLike

if TYPE_CHECKING:
    from onceward.messaging.brokers.redis import Streams

logger = logging.getLogger("onceward")

_MESSAGES_AT_ONCE = 250
_MAX_WAITING_MESSAGES, _MAX_WAITING_BYTES = 100_000, 256 << 20
_KEEP_ALIVE_SECONDS = 0.25

_Request = tuple[Message, Future[PublishResult]]
_publishers: PerProcess["weakref.WeakSet[_BackgroundPublisher]"] = PerProcess(weakref.WeakSet)


class _BackgroundPublisher:
    """A thread that owns the connection, so that concurrent senders share its round trips."""

    def __init__(self, broker: Broker) -> None:
        self._dispatcher = Dispatcher(broker)
        self._waiting: deque[_Request] = deque()
        self._bytes = 0
        self._changed = threading.Condition()
        self._serving: Future[None] | None = None
        self._is_closing = False

    def submit(self, message: Message) -> Future[PublishResult]:
        answer: Future[PublishResult] = Future()
        with self._changed:
            if len(self._waiting) >= _MAX_WAITING_MESSAGES or self._bytes >= _MAX_WAITING_BYTES:
                answer.set_result(BrokerUnavailable("too many messages wait for the broker"))
                return answer
            self._waiting.append((message, answer))
            self._bytes += len(message.body)
            if not self._serving:
                self._serving, self._is_closing = background.in_thread(self._serve), False
                _publishers.get().add(self)
            self._changed.notify()
        return answer

    def close(self) -> Flow[None]:
        """Wait until the waiting messages are published and the thread has ended."""
        with self._changed:
            serving, self._is_closing = self._serving, True
            self._changed.notify()
        left = None
        while serving and left != (left := len(self._waiting)):  # while it makes progress
            if (yield background.finished(serving, TIMEOUT)):
                return

    def _serve(self) -> None:
        used_at = time.monotonic()
        while True:
            with self._changed:
                if not (self._waiting or self._is_closing):
                    self._changed.wait(_KEEP_ALIVE_SECONDS)
                batch = [
                    self._waiting.popleft()
                    for _ in range(min(len(self._waiting), _MESSAGES_AT_ONCE))
                ]
                self._bytes -= sum(len(message.body) for message, _ in batch)
                if not batch and (
                    self._is_closing or time.monotonic() > used_at + background.IDLE_THREAD_LIFE
                ):
                    self._dispatcher.close()
                    self._serving = None
                    return
            self._dispatcher.idle()
            used_at = time.monotonic() if batch else used_at
            for topic in dict.fromkeys(message.topic for message, _ in batch):
                self._publish(topic, [request for request in batch if request[0].topic == topic])

    def _fail_waiting(self, topic: str, result: PublishResult) -> None:
        """Fail a topic's waiting messages, as trying each batch would delay the process's exit."""
        with self._changed:
            failed = [request for request in self._waiting if request[0].topic == topic]
            self._waiting = deque(each for each in self._waiting if each[0].topic != topic)
            self._bytes -= sum(len(message.body) for message, _ in failed)
        for _, answer in failed:
            answer.set_result(result)

    def _publish(self, topic: str, requests: list[_Request]) -> None:
        try:
            while requests:
                results = self._dispatcher.send([message for message, _ in requests])
                for (_, answer), result in zip(requests, results, strict=False):
                    answer.set_result(result)
                del requests[: len(results)]
                if self._is_closing and all(map(_is_transient, results)):
                    self._fail_waiting(topic, results[0])
        except Exception as error:
            for _, answer in requests:
                answer.set_exception(error)


@atexit.register
def _flush_at_exit() -> None:
    for publisher in list(_publishers.get()):
        run(publisher.close())


def open_destination(
    given: "StoreLike", options: Mapping[str, Any] | None, accepted: risks.Risks
) -> Broker:
    """Return the broker to publish to. A Redis is refused for any risk that is not `accepted`."""
    broker = open_broker(given, options)
    if broker.system == "redis":
        cast("Streams", broker).accepted = accepted
    return broker


class BaseProducer:
    def __init__(
        self,
        broker: "StoreLike",
        *,
        delivery: Literal["at-least-once", "at-most-once"] = "at-least-once",
        attempts: int | None = 5,
        deadline: Duration | None = None,
        backoff: Literal["fixed", "exponential", "jittered"] = "jittered",
        delay: Duration = 0.2,
        max_delay: Duration | None = None,
        options: Mapping[str, Any] | None = None,
        allow_loss: bool = False,
    ) -> None:
        """Check the options. It connects at the first `send`. Durations are seconds or timedeltas.

        Args:
            broker: The URL of Kafka, RabbitMQ, Redis or a SQL store, or your own client or engine.
            delivery: At least once, `send` waits for the broker's ACK and retries under the same
                id. At most once, it returns at once, and a thread tries once.
            attempts: How many tries a message gets in all, or None for no limit.
            deadline: How long after the first try the last may start. By default there is no limit.
            backoff: How the pauses between tries grow.
            delay: The first pause.
            max_delay: The longest pause. By default it is 10 s, or `delay` if that is longer.
            options: Settings for librdkafka or pika.
            allow_loss: Whether to accept a Redis that may forget messages.
        """
        if delivery not in ("at-least-once", "at-most-once"):
            raise ConfigurationError(
                f'a producer\'s delivery is "at-least-once" or "at-most-once", not {delivery!r}'
            )
        accepted = risks.accepted(allow_loss=allow_loss)
        if delivery == "at-most-once":  # no caller would see a refusal, so all would be lost
            accepted |= risks.FORGETTING
        self._broker = opened = open_destination(broker, options, accepted)
        self._schedule: Schedule | None = None
        if delivery == "at-least-once":
            self._schedule = Schedule(
                attempts=attempts,
                deadline=deadline,
                backoff=backoff,
                delay=delay,
                max_delay=max_delay,
            )
        self._publisher = PerProcess(lambda: _BackgroundPublisher(opened))

    def _send(self, message: Message) -> Flow[str]:
        def attempt() -> Flow[None]:
            answer = self._publisher.get().submit(message)
            yield from background.until_done(answer)  # the thread has time-outs of its own
            if result := answer.result():
                failure = BrokerUnavailable(*result.args) if _is_transient(result) else result
                failure.message_id = message.id  # type: ignore[union-attr]
                raise failure

        if self._schedule:
            self._broker.check_caller()
            yield from self._schedule.repeat(attempt, _is_transient)
        else:
            self._publisher.get().submit(message).add_done_callback(_log_loss)
        return message.id


def _is_transient(error: Exception | None) -> bool:
    return isinstance(error, BrokerUnavailable)


def _log_loss(answer: Future[PublishResult]) -> None:
    if failure := answer.exception() or answer.result():
        logger.warning("A message that was sent at most once may be lost: %s", failure)
