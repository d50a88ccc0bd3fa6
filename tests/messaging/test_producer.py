"""What a Producer does on any broker, beyond the brokers' contract."""

import threading

from onceward.messaging import Producer
from tests.support.waiting import PATIENCE


def test_closing_in_an_outage_tries_once(monkeypatch, caplog):
    tries, may_fail = [], threading.Event()

    def connect():
        tries.append(may_fail.wait(PATIENCE))
        raise ConnectionError

    producer = Producer("redis://127.0.0.1:1", delivery="at-most-once")
    monkeypatch.setattr(producer._broker, "publisher", connect)
    for n in range(2000):
        producer.send("t", n)
    producer._publisher.get()._is_closing = True
    may_fail.set()
    producer.close()
    assert (len(tries), len(caplog.records)) == (1, 2000)
