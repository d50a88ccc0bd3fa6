"""A pika connection whose I/O loop runs only while its one thread waits for something.

This file has every use of pika's private names, and checks each one before it is needed.
"""

import contextlib
import logging
import re
import time
from collections.abc import Callable
from typing import Any, Literal

import pika
from pika.adapters.select_connection import IOLoop
from pika.exceptions import ChannelClosedByBroker

from onceward.errors import ConfigurationError
from onceward.messaging.brokers.base import TIMEOUT
from onceward.messaging.message import header_text

ACCESS_REFUSED, NOT_FOUND, PRECONDITION_FAILED = 403, 404, 406
PERSISTENT = 2

# pika logs each failed connection as a dozen errors. We report it once.
logging.getLogger("pika").addHandler(logging.NullHandler())


class AmqpConnection:
    def __init__(self, parameters: pika.URLParameters) -> None:
        self.host: str = parameters.host
        self._failure: BaseException | None = None
        self._asking: Any = None
        self.blocked_by: str | None = None
        self._closed: dict[object, BaseException] = {}
        self._loop: Any = IOLoop()
        self._loop.activate_poller()
        self._pika: Any = pika.SelectConnection(
            parameters,
            on_open_error_callback=self._fail,
            on_close_callback=self._fail,
            custom_ioloop=self._loop,
        )
        self._pika.add_on_connection_blocked_callback(self._note_block)
        self._pika.add_on_connection_unblocked_callback(self._note_block)
        try:
            _require_private(self._pika, "_terminate_stream")
            self.wait_until(lambda: self._pika.is_open)
        except BaseException:
            self.close()
            raise

    @property
    def version(self) -> tuple[int, ...]:
        """The server's major and minor version."""
        text = header_text(self._pika.server_properties.get("version"))
        return (*map(int, re.findall(r"\d+", text)[:2]),)

    def channel(self) -> Any:
        channel = self._pika.channel()
        _require_private(channel, "_consumers")
        channel.add_on_close_callback(self._closed.__setitem__)
        self.wait_until(lambda: channel.is_open, channel)
        return channel

    def call(self, method: Any, *args: Any, **options: Any) -> Any:
        """Call a channel's method, and return the broker's answer."""
        answers: list[Any] = []
        method(*args, **options, callback=answers.append)
        self.wait_until(lambda: bool(answers), method.__self__)
        return answers[0].method

    def ask(self, method: str, *args: Any, **options: Any) -> Any:
        """Call a method on a channel that has no other use, since a refusal closes it."""
        if not (self._asking and self._asking.is_open):
            self._asking = self.channel()
        return self.call(getattr(self._asking, method), *args, **options)

    def has(self, kind: Literal["exchange", "queue"], name: str) -> bool:
        try:
            self.ask(f"{kind}_declare", name, passive=True)
        except ChannelClosedByBroker as error:
            # A classic queue whose node is down is "not found" too, in other words.
            return not (error.reply_code == NOT_FOUND and f"no {kind} " in error.reply_text)
        return True

    def get(self, channel: Any, queue: str) -> tuple[int, bytes] | None:
        """Take a queue's first message, and return its tag and body."""
        answers: list[tuple[int, bytes] | None] = []
        channel.add_callback(lambda _: answers.append(None), [pika.spec.Basic.GetEmpty])
        channel.basic_get(queue, lambda _, got, __, body: answers.append((got.delivery_tag, body)))
        self.wait_until(lambda: bool(answers), channel)
        return answers[0]

    def wait_until(self, is_done: Callable[[], bool], channel: object = None) -> None:
        if not self.run(is_done, TIMEOUT, channel):
            raise TimeoutError(f"no answer within {TIMEOUT:.0f} s")

    def run(self, is_done: Callable[[], bool], seconds: float, channel: object = None) -> bool:
        """Do I/O until `is_done`, and return False after `seconds`. Raise if `channel` closes."""
        deadline = time.monotonic() + seconds
        while True:
            if self._failure:
                raise self._failure
            if channel in self._closed:
                raise self._closed.pop(channel)
            left = 0 if is_done() else max(deadline - time.monotonic(), 0)
            timer = self._loop.call_later(left, lambda: None)
            self._loop.poll()
            self._loop.process_timeouts()
            self._loop.remove_timeout(timer)
            if is_done():
                return True
            if not left and not self._failure and channel not in self._closed:
                return False

    def forget_consumers(self, channel: Any) -> None:
        """Keep pika from cancelling a channel's consumers before it closes the channel.

        After a cancel, a standby would get later messages while we still hold earlier ones.
        """
        channel._consumers.clear()

    def close(self) -> None:
        with contextlib.suppress(Exception):  # it is closed already
            self._pika.close()
            self.run(lambda: False, 1)
        with contextlib.suppress(Exception):
            if not self._pika.is_closed:  # a hung broker; pika has no public way to hang up
                self._pika._terminate_stream(TimeoutError())
                self.run(lambda: False, 1)
        self._loop.close()

    def _note_block(self, _: object, frame: Any) -> None:
        self.blocked_by = getattr(frame.method, "reason", None)

    def _fail(self, _: object, error: BaseException) -> None:
        # Most of pika's errors tell their cause only in their repr.
        self._failure = ConnectionError(repr(error))


def _require_private(holder: object, name: str) -> None:
    if not hasattr(holder, name):
        raise ConfigurationError(
            f"pika {pika.__version__} has no {type(holder).__name__}.{name}, which onceward needs "
            "to close a connection safely: install pika 1.5, or a newer onceward"
        )
