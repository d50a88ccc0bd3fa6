"""The thread that talks to the broker, so that no handler is too slow for its heartbeats."""

import dataclasses
import time

from onceward.messaging.brokers.base import Broker, Source, Subscription
from onceward.messaging.consuming.delivery_buffer import DeliveryBuffer
from onceward.runtime.outages import FATAL, Outage

_WHILE_IDLE, _WHILE_BUSY = 0.1, 0.05


class Fetcher:
    def __init__(
        self, broker: Broker, subscription: Subscription, buffer: DeliveryBuffer, *, drains: bool
    ) -> None:
        self._broker, self._buffer, self._drains = broker, buffer, drains
        self._subscription = dataclasses.replace(subscription, hand_over=self._hand_over)
        self._outage = Outage(f"The group {subscription.group} on {subscription.topic}")
        self._source: Source | None = None
        self._is_ending = False

    def end(self) -> None:
        self._is_ending = True
        self._buffer.nudge.set()

    def serve(self) -> None:
        while not self._is_ending:
            try:
                self._feed()
            except FATAL as error:
                self._buffer.failure = error
                self._buffer.ring()
                return
            except Exception as error:
                until = time.monotonic() + self._outage.note(self._broker.unavailable(error))
                while not self._is_ending and time.monotonic() < until:
                    self._acknowledge()  # which tells a waiting worker no
                    time.sleep(_WHILE_BUSY)

    def _feed(self) -> None:
        buffer = self._buffer
        source = self._source = self._broker.source(self._subscription)
        try:
            while not self._is_ending:
                buffer.nudge.clear()
                self._acknowledge()
                # Blocking in the broker would keep a busy worker's ACKs waiting.
                wait = 0 if buffer.is_busy else _WHILE_IDLE
                deliveries = source.fetch(buffer.room(), wait)
                buffer.is_connected = source.is_connected
                if deliveries:
                    buffer.is_drained = False
                    buffer.deliver(deliveries)
                elif not wait:
                    buffer.nudge.wait(_WHILE_BUSY)
                elif self._drains and buffer.is_empty and source.is_drained():
                    buffer.is_drained = True
                    buffer.ring()
                self._outage.end()
            self._acknowledge()
        finally:
            self._source, buffer.is_connected, source.is_closed = None, False, True
            source.close()

    def _acknowledge(self) -> None:
        """What an earlier connection delivered comes again, and is acknowledged then."""
        source, (acks, sure_acks) = self._source, self._buffer.take_acks()
        try:
            if source and (ours := [each for each in acks if each.ownership.source is source]):
                source.ack(ours, surely=False)
            for delivery, answer in sure_acks:
                if source and not delivery.ownership.is_over:
                    answer.set_result(source.ack([delivery], surely=True))
        finally:
            for _, answer in sure_acks:
                if not answer.done():
                    answer.set_result(False)

    def _hand_over(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        while True:
            is_through = not any(each.ownership.is_over for each in self._buffer.in_hand)
            self._acknowledge()
            if is_through or time.monotonic() >= deadline:
                return
            time.sleep(0.01)
