"""The thread that talks to the broker, and the buffer between it and the worker.

All broker I/O is on this thread, so that heartbeats and leases go on during a slow handler.
"""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from onceward.messaging.brokers.base import (
    TIMEOUT,
    Broker,
    Delivery,
    Ownership,
    Source,
    Subscription,
)
from onceward.runtime import background
from onceward.runtime.flow import Flow, pause
from onceward.runtime.service import FATAL, Loop, Until

logger = logging.getLogger("onceward")

# This much can gather behind a key that is running, before the other keys have to wait too.
_MAX_BUFFERED_MESSAGES, _MAX_BUFFERED_BYTES = 5000, 64 << 20
_IDLE_POLL_SECONDS, _BUSY_POLL_SECONDS = 0.1, 0.05
_HEAD_START_SECONDS = 0.004


class Wakeup:
    """An event that any thread may set, and that the worker waits for in a thread or on a loop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_set = False
        self._waiter: Future[None] | None = None

    def set(self) -> None:
        with self._lock:
            waiter, self._waiter, self._is_set = self._waiter, None, True
        if waiter:
            waiter.set_result(None)

    def wait(self, seconds: float) -> Flow[None]:
        """Wait for at most `seconds`, unless it has been set since the last wait."""
        with self._lock:
            waiter = self._waiter = None if self._is_set else Future()
        if waiter:
            yield background.finished(waiter, seconds)
        self._is_set = False


class DeliveryBuffer:
    """Passes deliveries from the fetcher to the worker, and acknowledgements back."""

    def __init__(self, wanted: int, worker_wakeup: Wakeup) -> None:
        # The worker sets these.
        self.wanted = wanted
        """How many runnable deliveries the worker would like to have."""
        self.held_back = 0
        """How many deliveries do not count as runnable."""
        self.late = 0
        """How many deliveries wait for longer than a drain does."""
        self.in_progress: Sequence[Delivery] = ()
        # The fetcher sets these.
        self.is_connected = False
        self.drained_at: float | None = None
        """When the broker was last asked, if it said that it has nothing more for this run."""
        self.failure: BaseException | None = None
        """The error that ended the fetcher, for the worker to raise."""

        self.fetcher_wakeup, self.worker_wakeup = threading.Event(), worker_wakeup
        self._lock = threading.Lock()
        self._arrivals: list[Delivery] = []
        self._acks: list[Delivery] = []
        self._acks_to_confirm: list[tuple[Delivery, Future[bool]]] = []
        self._count = self._bytes = self._average_bytes = 0

    @property
    def is_empty(self) -> bool:
        """Whether it has nothing that a drain would wait for."""
        with self._lock:
            return not (self._count > self.late or self._acks)

    @property
    def is_busy(self) -> bool:
        """Whether acknowledgements are waiting, or can be expected soon."""
        with self._lock:
            return self._count > self.held_back or bool(self._acks or self.in_progress)

    # The fetcher calls these.

    def is_in_use(self, ownership: Ownership) -> bool:
        running = self.in_progress  # read first, since a delivery goes from there to the ACKs
        with self._lock:
            unsent = [*self._acks, *(delivery for delivery, _ in self._acks_to_confirm)]
        return any(each.ownership is ownership for each in (*running, *unsent))

    def room(self) -> int:
        """Return how many deliveries to fetch now."""
        runnable = max(self._count - self.held_back, 0)
        if runnable > self.wanted // 2:  # so that fetches are few and large
            return 0
        by_size = (_MAX_BUFFERED_BYTES - self._bytes) // max(self._average_bytes, 1)
        return max(min(self.wanted - runnable, _MAX_BUFFERED_MESSAGES - self._count, by_size), 0)

    def deliver(self, deliveries: Sequence[Delivery]) -> None:
        size = sum(len(delivery.message.body) for delivery in deliveries)
        with self._lock:
            self._arrivals += deliveries
            self._count += len(deliveries)
            self._bytes += size
            self._average_bytes = size // len(deliveries)
        self.worker_wakeup.set()

    def take_acks(self) -> tuple[list[Delivery], list[tuple[Delivery, Future[bool]]]]:
        with self._lock:
            taken, self._acks, self._acks_to_confirm = (self._acks, self._acks_to_confirm), [], []
        return taken

    # The worker calls these.

    def take_arrivals(self) -> list[Delivery]:
        with self._lock:
            taken, self._arrivals = self._arrivals, []
        return taken

    def release(self, deliveries: Sequence[Delivery], *, ack: bool) -> None:
        """Free the room that these deliveries took, and have them acknowledged if `ack`."""
        with self._lock:
            self._acks += deliveries if ack else ()
            self._count, self.late = self._count - len(deliveries), 0
            self._bytes -= sum(len(delivery.message.body) for delivery in deliveries)
        self.fetcher_wakeup.set()

    def request_confirmed_ack(self, delivery: Delivery) -> Future[bool]:
        """Have a delivery acknowledged. The future says whether the broker confirmed that."""
        answer: Future[bool] = Future()
        with self._lock:
            self._acks_to_confirm.append((delivery, answer))
        self.fetcher_wakeup.set()
        return answer


class Fetcher(Loop):
    """Fills the buffer and sends its acknowledgements, until the worker's run has ended."""

    def __init__(
        self,
        broker: Broker,
        subscription: Subscription,
        buffer: DeliveryBuffer,
        worker_until: Until,
    ) -> None:
        super().__init__(str(subscription), Until.STOPPED, lambda: self._is_ending)
        self._broker, self._buffer, self._worker_until = broker, buffer, worker_until
        self._subscription = dataclasses.replace(
            subscription, on_revoke=self._finish_revoked, is_in_use=buffer.is_in_use
        )
        self._source: Source | None = None
        self._is_ending = self._has_waited = False

    def end(self) -> None:
        self._is_ending = True
        self._buffer.fetcher_wakeup.set()

    def wait_for_first_fetch(self, is_stopping: Callable[[], bool]) -> Flow[None]:
        """Wait, on the worker's side, until the broker has delivered or has nothing to deliver."""
        # Kafka assigns no partition until a dead member's session, which is its lease, has ended.
        buffer, seconds = self._buffer, TIMEOUT + self._subscription.lease
        deadline = time.monotonic() + seconds
        while buffer.is_empty and not (buffer.drained_at or buffer.failure or is_stopping()):
            if time.monotonic() >= deadline:
                if buffer.is_connected:  # a standby
                    return
                raise self._broker.unavailable(f"no answer within {seconds:.0f} s")
            yield from buffer.worker_wakeup.wait(_IDLE_POLL_SECONDS)

    def run(self) -> Flow[bool]:
        try:
            return (yield from super().run())
        except Exception as error:
            is_fatal = isinstance(error, FATAL)
            self._buffer.failure = error if is_fatal else self._broker.unavailable(error)
            self._buffer.worker_wakeup.set()
            return False
        finally:
            try:
                self._send_acks()
            except Exception as error:
                cause = self._broker.unavailable(error)
                logger.warning("%s could not send its last ACKs: %s", self._subscription, cause)
            self._disconnect()

    def run_pass(self) -> Flow[bool]:
        yield from ()
        buffer = self._buffer
        source = self._source = self._source or self._broker.source(self._subscription)
        buffer.fetcher_wakeup.clear()
        self._send_acks()
        # Blocking in the broker would keep a busy worker's ACKs waiting.
        self._has_waited = not buffer.is_busy
        deliveries = source.fetch(buffer.room(), _IDLE_POLL_SECONDS if self._has_waited else 0)
        buffer.is_connected = source.is_connected
        if deliveries:
            buffer.drained_at = None
            buffer.deliver(deliveries)
            if self._has_waited:  # the worker was idle, and starts sooner if it has the GIL
                buffer.fetcher_wakeup.wait(_HEAD_START_SECONDS)
        elif self._has_waited:
            asked_at = time.monotonic()
            buffer.drained_at = asked_at if self._has_fetched_all(source) else None
            if buffer.drained_at:
                buffer.worker_wakeup.set()
        return bool(deliveries)

    def wait_for_work(self) -> Flow[None]:
        yield from ()
        if not self._has_waited:
            self._buffer.fetcher_wakeup.wait(_BUSY_POLL_SECONDS)

    def back_off(self, error: Exception) -> Flow[None]:
        self._disconnect()
        if isinstance(error, FATAL) or self._worker_until is Until.ONE_PASS:
            raise error
        deadline = time.monotonic() + self.outage.note(self._broker.unavailable(error))
        while not self._is_ending and time.monotonic() < deadline:
            self._send_acks()  # with no source, this fails an ACK that the worker waits for
            yield pause(_BUSY_POLL_SECONDS)

    def _has_fetched_all(self, source: Source) -> bool:
        if self._worker_until is Until.STOPPED or not self._buffer.is_empty:
            return False
        return source.is_drained() if self._worker_until is Until.DRAINED else source.is_caught_up()

    def _disconnect(self) -> None:
        source, self._source, self._buffer.is_connected = self._source, None, False
        if source:
            source.is_closed = True
            with contextlib.suppress(Exception):  # the broker takes back what we held anyway
                source.close()

    def _send_acks(self) -> None:
        """Send the waiting ACKs, except those of an earlier connection, whose messages return."""
        source, (acks, acks_to_confirm) = self._source, self._buffer.take_acks()
        try:
            if source and (ours := [each for each in acks if each.ownership.source is source]):
                source.ack(ours, confirm=False)
            for delivery, answer in acks_to_confirm:
                if source and not delivery.ownership.is_over:
                    answer.set_result(source.ack([delivery], confirm=True))
        finally:
            for _, answer in acks_to_confirm:
                if not answer.done():
                    answer.set_result(False)

    def _finish_revoked(self, timeout: float) -> None:
        """Wait for the worker to finish the deliveries that are being taken away, and ACK them."""
        deadline = time.monotonic() + timeout
        while True:
            is_finished = not any(each.ownership.is_over for each in self._buffer.in_progress)
            self._send_acks()
            if is_finished or time.monotonic() >= deadline:
                return
            time.sleep(0.01)
