"""Decides whether and when a request is sent again, for every client library alike."""

import math
import ssl
import time
import uuid
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlsplit

from onceward.http.client import replies
from onceward.http.client.bodies import BufferedBody
from onceward.http.client.keys import KeyAssigner, end_operation, key_of
from onceward.http.rules import KEY_HEADER, KEYED_METHODS
from onceward.retry.budget import DEFAULT_BUDGET, Budget
from onceward.retry.calls import Operation
from onceward.runtime.backoff import RetryState, Schedule
from onceward.runtime.flow import Flow, Step, pause

# Without a deadline, a response that asks for a longer pause is returned to the caller.
MAX_RETRY_AFTER = 60.0
# Without a deadline, a bare 409 this long after a lost attempt is taken for a real conflict.
MAX_LOST_ATTEMPT_TIME = 60.0

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})
_MIN_TIMEOUT = 0.001
_MAX_LOST_KEYS = 1000


class Sender(ABC):
    """Sends one request through its client library."""

    request: Any
    body: bytes | BufferedBody
    errors: tuple[type[Exception], ...]  # the library's network errors

    @abstractmethod
    def send(self, limit: Callable[[float | None], float | None]) -> Step:
        """Return the step that makes one attempt, with each time-out passed through `limit`."""

    @abstractmethod
    def peek(self, response: Any) -> Flow[bytes]:
        """Read the body, and leave it readable."""

    @abstractmethod
    def close(self, response: Any) -> Step: ...

    @abstractmethod
    def is_unsent(self, error: Exception) -> bool:
        """Whether this network error came before any of the request had left."""


class Retrier:
    """The options and state that all the requests of one client share."""

    def __init__(
        self,
        schedule: Schedule,
        budget: int | None = DEFAULT_BUDGET,
        new_key: Callable[[], object] = uuid.uuid4,
        methods: Iterable[str] = KEYED_METHODS,
        header: str = KEY_HEADER,
    ) -> None:
        self.schedule = schedule
        self.budget = Budget(budget)
        self.keys = KeyAssigner(new_key, methods, header)
        # This has the time of each key's last lost attempt, in case the caller resends the key.
        self.losses: OrderedDict[str, float] = OrderedDict()


class RetryLoop:
    """Makes the attempts of one request."""

    def __init__(self, retrier: Retrier, sender: Sender) -> None:
        self._keys = retrier.keys
        self._server = urlsplit(str(sender.request.url)).netloc
        self._budget = retrier.budget
        self._losses = retrier.losses
        self._lost_at: float | None = None
        self._operation: Operation | None = None
        self._sender = sender
        self._state = RetryState(retrier.schedule)
        self._charged = 0.0
        self._asks_for_retry = False  # whether the latest response asked for a retry

    def begin(self) -> Flow[Any]:
        """Return a response. After reading its body, call `finish` or else `retry_body`."""
        self._operation = yield from self._keys.assign(self._sender.request, self._sender.body)
        if self._losses:
            self._lost_at = self._losses.get(key_of(self._sender) or "")
        return (yield from self._response())

    def retry_body(self, error: Exception) -> Flow[Any]:
        """Return a new response in place of one whose body failed with `error`."""
        if not (yield from self._pause_after(error)):
            raise error
        return (yield from self._response())

    def finish(self, response: Any) -> None:
        """Record that the caller has received this response."""
        if response.status_code < 500 and not self._asks_for_retry:
            self._budget.reward(self._server, self._charged)

    def _response(self) -> Flow[Any]:
        if not self._operation:
            return (yield from self._attempts())
        try:
            response = yield from self._attempts()
        except BaseException:
            if self._operation.is_running:  # it has ended already if this retries a body
                self._operation.end(has_succeeded=False)
            raise
        end_operation(self._operation, response)
        return response

    def _attempts(self) -> Flow[Any]:
        sender = self._sender
        while True:
            response = None
            try:
                response = yield sender.send(self._limit)
                status, headers, body = response.status_code, response.headers, b""
                if status >= 500:  # a gateway may have lost the reply, or given up waiting
                    self._note_loss()
                follows_loss = self._follows_loss()
                if replies.is_worth_reading(status, headers, follows_loss):
                    body = yield from sender.peek(response)
                self._asks_for_retry = replies.asks_for_retry(status, headers, body, follows_loss)
                if self._asks_for_retry:
                    asked = replies.retry_after(headers)
                    # A server that says "still running" is healthy, so that is no outage.
                    if not (yield from self._pause(asked, is_outage=status != 409)):
                        continue
                passed_on, response = response, None
                return passed_on
            except Exception as error:
                failure = error
            finally:
                if response is not None:
                    yield sender.close(response)
            if not (yield from self._pause_after(failure)):
                raise failure

    def _pause_after(self, error: Exception) -> Flow[bool]:
        if not isinstance(error, self._sender.errors) or _is_certificate_error(error):
            return False
        if not self._sender.is_unsent(error):
            self._note_loss()
        if reason := (yield from self._pause(0.0, is_outage=True)):
            self.add_note(error, reason)
        return not reason

    def _note_loss(self) -> None:
        self._lost_at = time.monotonic()
        if key := key_of(self._sender):
            self._losses[key] = self._lost_at
            if len(self._losses) > _MAX_LOST_KEYS:
                self._losses.popitem(last=False)

    def _follows_loss(self) -> bool:
        """Whether an attempt whose reply was lost may still be running on the server."""
        if self._lost_at is None:
            return False
        has_deadline = self._state.time_left < math.inf
        return has_deadline or time.monotonic() - self._lost_at < MAX_LOST_ATTEMPT_TIME

    def add_note(self, error: Exception, reason: str) -> None:
        note = f"onceward: gave up at attempt {self._state.failures}, because {reason}."
        if key := key_of(self._sender):
            note += f" It may have taken effect: send it again only with the key {key!r}."
        error.add_note(note)

    def _pause(self, asked: float, *, is_outage: bool) -> Flow[str | None]:
        """Count a failure and wait, or else return why not to try again."""
        if self._state.failures and is_outage:
            self._charged += self._budget.charge(self._server)
        wait, request, body = self._state.next_pause(asked), self._sender.request, self._sender.body
        if not (request.method in _IDEMPOTENT or self._keys.header in request.headers):
            return "the request has no key"
        if isinstance(body, BufferedBody) and not body.is_whole:
            return "its body cannot be sent again"
        if wait is None or (asked > MAX_RETRY_AFTER and self._state.time_left == math.inf):
            return "the attempts or the time ran out"
        if not (is_outage and self._is_over_budget()):
            yield pause(wait)
        # The budget is checked again, since other requests may have spent it during the pause.
        return "the retry budget is spent" if is_outage and self._is_over_budget() else None

    def _is_over_budget(self) -> bool:
        # A request that was charged may go on, or a short outage would fail all running requests.
        return not self._charged and self._budget.is_spent(self._server)

    def _limit(self, timeout: float | None) -> float | None:
        left = max(self._state.time_left, _MIN_TIMEOUT)
        return timeout if left == math.inf else left if timeout is None else min(timeout, left)


def _is_certificate_error(error: BaseException | None) -> bool:
    """Whether a certificate check caused the error, in which case a retry would fail too."""
    for _ in range(10):
        if error is None or isinstance(error, ssl.SSLCertVerificationError):
            return error is not None
        error = error.__cause__ or error.__context__
    return False
