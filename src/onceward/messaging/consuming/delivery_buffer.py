"""What passes between a consumer's feeder thread and its worker."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future

from onceward.messaging.brokers.base import Delivery
from onceward.runtime import background
from onceward.runtime.flow import Flow

# A key that is held back can gather this much behind it before the other keys wait too.
_MAX_HELD, _MAX_BYTES = 5000, 64 << 20


class DeliveryBuffer:
    def __init__(self, wanted: int) -> None:
        self.wanted = wanted
        """How many runnable deliveries the worker would like to have."""
        self.held_back = 0
        self.in_hand: Sequence[Delivery] = ()
        self.is_connected = self.is_drained = False
        self.failure: BaseException | None = None
        self.nudge = threading.Event()
        self._lock = threading.Lock()
        self._bell: Future[None] | None = None
        self._arrivals: list[Delivery] = []
        self._acks: list[Delivery] = []
        self._sure_acks: list[tuple[Delivery, Future[bool]]] = []
        self._count = self._bytes = self._usual_size = 0

    @property
    def is_empty(self) -> bool:
        with self._lock:
            return not (self._count or self._acks)

    @property
    def is_busy(self) -> bool:
        with self._lock:
            return self._count > self.held_back or bool(self._acks)

    def room(self) -> int:
        runnable = max(self._count - self.held_back, 0)
        if runnable > self.wanted // 2:  # so that fetches are few and large
            return 0
        by_size = (_MAX_BYTES - self._bytes) // max(self._usual_size, 1)
        return max(min(self.wanted - runnable, _MAX_HELD - self._count, by_size), 0)

    def deliver(self, deliveries: Sequence[Delivery]) -> None:
        size = sum(len(delivery.message.body) for delivery in deliveries)
        with self._lock:
            self._arrivals += deliveries
            self._count += len(deliveries)
            self._bytes += size
            self._usual_size = size // len(deliveries)
        self.ring()

    def ring(self) -> None:
        with self._lock:
            bell, self._bell = self._bell, None
        if bell:
            bell.set_result(None)

    def take_acks(self) -> tuple[list[Delivery], list[tuple[Delivery, Future[bool]]]]:
        with self._lock:
            taken, self._acks, self._sure_acks = (self._acks, self._sure_acks), [], []
        return taken

    def take_arrivals(self) -> list[Delivery]:
        with self._lock:
            taken, self._arrivals = self._arrivals, []
        return taken

    def wait(self, seconds: float) -> Flow[None]:
        """Until something arrives."""
        with self._lock:
            if self._arrivals:
                return
            bell = self._bell = Future()
        yield background.finished(bell, seconds)

    def release(self, deliveries: Sequence[Delivery], *, ack: bool) -> None:
        with self._lock:
            self._acks += deliveries if ack else ()
            self._count -= len(deliveries)
            self._bytes -= sum(len(delivery.message.body) for delivery in deliveries)
        self.nudge.set()

    def ack_surely(self, delivery: Delivery) -> Future[bool]:
        answer: Future[bool] = Future()
        with self._lock:
            self._sure_acks.append((delivery, answer))
        self.nudge.set()
        return answer
