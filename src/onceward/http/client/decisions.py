"""Whether and when a request is sent again: the same for every client library."""

import math
import ssl
import time
import uuid
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Unpack
from urllib.parse import urlsplit

from onceward.http.client import replies
from onceward.http.client.bodies import Recording
from onceward.http.client.keys import Keys, conclude, key_of
from onceward.http.rules import KEY_HEADER, KEYED_METHODS
from onceward.retry.budget import DEFAULT_SIZE, Budget
from onceward.retry.calls import Operation
from onceward.runtime.backoff import RetryOptions, Schedule, Tries
from onceward.runtime.flow import Flow, Step, pause

# Without a deadline, a server that asks for more gets its answer passed to the caller.
MAX_RETRY_AFTER = 60.0
# Without a deadline, a bare 409 this long after a lost attempt is taken for a real conflict.
MAX_LOST_ATTEMPT_TIME = 60.0

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})
_MIN_TIMEOUT = 0.001
_MAX_LOST_KEYS = 1000


class ClientOptions(RetryOptions, total=False):
    new_key: Callable[[], object]
    """Makes a request's key: a random UUID."""
    budget: int | None
    """How many retries may fail before this client stops retrying: 30. None for no limit."""
    methods: Iterable[str]
    """The methods that get a key: POST and PATCH."""
    header: str
    """Where the key goes: Idempotency-Key."""


class Wire(ABC):
    """One request, as its client library sends it."""

    request: Any
    body: bytes | Recording
    errors: tuple[type[Exception], ...]  # those of the network

    @abstractmethod
    def send(self, limit: Callable[[float | None], float | None]) -> Step:
        """Make one attempt, with each time-out passed through `limit`. Gives the response."""

    @abstractmethod
    def peek(self, response: Any) -> Flow[bytes]:
        """Read the body, and leave it readable."""

    @abstractmethod
    def close(self, response: Any) -> Step: ...

    @abstractmethod
    def is_unsent(self, error: Exception) -> bool:
        """Whether this network error came before any of the request had left."""


class Retrier:
    """What the requests of one client share."""

    def __init__(
        self,
        *,
        new_key: Callable[[], object] = uuid.uuid4,
        budget: int | None = DEFAULT_SIZE,
        methods: Iterable[str] = KEYED_METHODS,
        header: str = KEY_HEADER,
        **options: Unpack[RetryOptions],
    ) -> None:
        self.schedule = Schedule(**options)
        self.budget = Budget(budget)
        self.keys = Keys(new_key, methods, header)
        # When each key last lost an attempt, for a caller that sends the key again by itself.
        self.losses: OrderedDict[str, float] = OrderedDict()


class Delivery:
    """The attempts of one request."""

    def __init__(self, retrier: Retrier, wire: Wire) -> None:
        self._keys = retrier.keys
        self._server = urlsplit(str(wire.request.url)).netloc
        self._budget = retrier.budget
        self._losses = retrier.losses
        self._lost_at: float | None = None
        self._operation: Operation | None = None
        self._wire = wire
        self._tries = Tries(retrier.schedule)
        self._charged = 0.0
        self._is_refused = False  # by the latest response, for now

    def begin(self) -> Flow[Any]:
        """The response to pass on. Its body may be unread: report on it to `read` or `cut`."""
        self._operation = yield from self._keys.give(self._wire.request, self._wire.body)
        if self._losses:
            self._lost_at = self._losses.get(key_of(self._wire) or "")
        return (yield from self._response())

    def cut(self, error: Exception) -> Flow[Any]:
        """Another response, in place of one whose body failed with `error`."""
        if not (yield from self._pause_after(error)):
            raise error
        return (yield from self._response())

    def read(self, response: Any) -> None:
        """The caller has this response."""
        if response.status_code < 500 and not self._is_refused:
            self._budget.reward(self._server, self._charged)

    def _response(self) -> Flow[Any]:
        if not self._operation:
            return (yield from self._attempts())
        try:
            response = yield from self._attempts()
        except BaseException:
            if self._operation.is_running:  # or else a response with a cut body has ended it
                self._operation.end(has_succeeded=False)
            raise
        conclude(self._operation, response)
        return response

    def _attempts(self) -> Flow[Any]:
        wire = self._wire
        while True:
            response = None
            try:
                response = yield wire.send(self._limit)
                status, headers, body = response.status_code, response.headers, b""
                if status >= 500:  # a gateway may have lost the reply, or given up waiting
                    self._note_loss()
                follows_loss = self._follows_loss()
                if replies.is_worth_reading(status, headers, follows_loss):
                    body = yield from wire.peek(response)
                self._is_refused = replies.asks_for_retry(status, headers, body, follows_loss)
                if self._is_refused:
                    asked = replies.retry_after(headers)
                    # A server that says "still running" is well.
                    if not (yield from self._pause(asked, is_outage=status != 409)):
                        continue
                passed_on, response = response, None
                return passed_on
            except Exception as error:
                failure = error
            finally:
                if response is not None:
                    yield wire.close(response)
            if not (yield from self._pause_after(failure)):
                raise failure

    def _pause_after(self, error: Exception) -> Flow[bool]:
        if not isinstance(error, self._wire.errors) or _is_distrust(error):
            return False
        if not self._wire.is_unsent(error):
            self._note_loss()
        if obstacle := (yield from self._pause(0.0, is_outage=True)):
            self.explain(error, obstacle)
        return not obstacle

    def _note_loss(self) -> None:
        self._lost_at = time.monotonic()
        if key := key_of(self._wire):
            self._losses[key] = self._lost_at
            if len(self._losses) > _MAX_LOST_KEYS:
                self._losses.popitem(last=False)

    def _follows_loss(self) -> bool:
        """Whether an attempt whose reply was lost may still be running on the server."""
        if self._lost_at is None:
            return False
        has_deadline = self._tries.time_left < math.inf
        return has_deadline or time.monotonic() - self._lost_at < MAX_LOST_ATTEMPT_TIME

    def explain(self, error: Exception, obstacle: str) -> None:
        note = f"onceward: gave up at attempt {self._tries.failures}, because {obstacle}."
        if key := key_of(self._wire):
            note += f" It may have taken effect: send it again only with the key {key!r}."
        error.add_note(note)

    def _pause(self, asked: float, *, is_outage: bool) -> Flow[str | None]:
        """Count a failure and wait, or else return why not to try again."""
        if self._tries.failures and is_outage:
            self._charged += self._budget.charge(self._server)
        wait, request, body = self._tries.next_pause(asked), self._wire.request, self._wire.body
        if not (request.method in _IDEMPOTENT or self._keys.header in request.headers):
            return "the request has no key"
        if isinstance(body, Recording) and not body.is_whole:
            return "its body cannot be sent again"
        if wait is None or (asked > MAX_RETRY_AFTER and self._tries.time_left == math.inf):
            return "the attempts or the time ran out"
        if not (is_outage and self._is_over_budget()):
            yield pause(wait)
        # Of many requests that failed together, the first to retry find out for the rest.
        return "the retry budget is spent" if is_outage and self._is_over_budget() else None

    def _is_over_budget(self) -> bool:
        # One that has paid goes on, or a blip would fail every request that was under way.
        return not self._charged and self._budget.is_spent(self._server)

    def _limit(self, timeout: float | None) -> float | None:
        left = max(self._tries.time_left, _MIN_TIMEOUT)
        return timeout if left == math.inf else left if timeout is None else min(timeout, left)


def _is_distrust(error: BaseException | None) -> bool:
    """A certificate that failed its check will fail it again."""
    for _ in range(10):
        if error is None or isinstance(error, ssl.SSLCertVerificationError):
            return error is not None
        error = error.__cause__ or error.__context__
    return False
