"""The thread that talks to the broker, so that no handler is too slow for its heartbeats."""

import dataclasses
import time

from onceward.messaging.brokers.base import Broker, Source, Terms
from onceward.messaging.consuming.handoff import Handoff
from onceward.runtime.outages import FATAL, Outage

_WHILE_IDLE, _WHILE_BUSY = 0.1, 0.05


class Feeder:
    def __init__(self, broker: Broker, terms: Terms, handoff: Handoff, *, drains: bool) -> None:
        self._broker, self._handoff, self._drains = broker, handoff, drains
        self._terms = dataclasses.replace(terms, hand_over=self._hand_over)
        self._outage = Outage(f"The group {terms.group} on {terms.topic}")
        self._source: Source | None = None
        self._is_ending = False

    def end(self) -> None:
        self._is_ending = True
        self._handoff.nudge.set()

    def serve(self) -> None:
        while not self._is_ending:
            try:
                self._feed()
            except FATAL as error:
                self._handoff.failure = error
                self._handoff.ring()
                return
            except Exception as error:
                until = time.monotonic() + self._outage.note(self._broker.unavailable(error))
                while not self._is_ending and time.monotonic() < until:
                    self._acknowledge()  # which tells a waiting worker no
                    time.sleep(_WHILE_BUSY)

    def _feed(self) -> None:
        handoff = self._handoff
        source = self._source = self._broker.source(self._terms)
        try:
            while not self._is_ending:
                handoff.nudge.clear()
                self._acknowledge()
                # Blocking in the broker would keep a busy worker's ACKs waiting.
                wait = 0 if handoff.is_busy else _WHILE_IDLE
                deliveries = source.fetch(handoff.room(), wait)
                handoff.is_connected = source.is_connected
                if deliveries:
                    handoff.is_drained = False
                    handoff.deliver(deliveries)
                elif not wait:
                    handoff.nudge.wait(_WHILE_BUSY)
                elif self._drains and handoff.is_empty and source.is_drained():
                    handoff.is_drained = True
                    handoff.ring()
                self._outage.end()
            self._acknowledge()
        finally:
            self._source, handoff.is_connected, source.is_closed = None, False, True
            source.close()

    def _acknowledge(self) -> None:
        """What an earlier connection delivered comes again, and is acknowledged then."""
        source, (acks, sure_acks) = self._source, self._handoff.take_acks()
        try:
            if source and (ours := [each for each in acks if each.tenure.source is source]):
                source.ack(ours, surely=False)
            for delivery, answer in sure_acks:
                if source and not delivery.tenure.is_over:
                    answer.set_result(source.ack([delivery], surely=True))
        finally:
            for _, answer in sure_acks:
                if not answer.done():
                    answer.set_result(False)

    def _hand_over(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        while True:
            is_through = not any(each.tenure.is_over for each in self._handoff.in_hand)
            self._acknowledge()
            if is_through or time.monotonic() >= deadline:
                return
            time.sleep(0.01)
