"""Which key a request gets, and whether it is sent again: the same for every client library."""

import contextlib
import math
import ssl
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Unpack
from urllib.parse import urlsplit

from onceward.errors import ConfigurationError, InvalidKey
from onceward.flow import Flow, Step, pause
from onceward.http import content
from onceward.http.client import replies
from onceward.http.client.bodies import Recording
from onceward.http.rules import KEY_HEADER, KEYED_METHODS, LONGEST_KEY, tokens
from onceward.http.spool import Spool
from onceward.keys.identity import digest, key_bytes
from onceward.retry.budget import USUAL_SIZE, Budget
from onceward.retry.calls import current_run
from onceward.retry.schedule import RetryOptions, Schedule, Tries

# Without a deadline, a server that asks for more gets its answer passed to the caller.
LONGEST_RETRY_AFTER = 60.0

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})
_SHORTEST_TIMEOUT = 0.001
_PATHS_OF_KEYS = "onceward_keys"


class ClientOptions(RetryOptions, total=False):
    new_key: Callable[[], object]
    """Makes a request's key: a random UUID."""
    budget: int | None
    """How many retries may fail before this client stops retrying: 30. None for no limit."""
    methods: Iterable[str]
    """The methods that get a key: POST and PATCH."""
    header: str
    """Where the key goes: Idempotency-Key."""


def key_of(outcome: Any, header: str = KEY_HEADER) -> str | None:
    """The key that was sent for a response, or for an exception of httpx or requests."""
    with contextlib.suppress(AttributeError, KeyError, RuntimeError):  # it has no request
        return str(outcome.request.headers[header])
    return None


class Wire(ABC):
    """One request, as its client library sends it."""

    request: Any
    body: bytes | Recording
    errors: tuple[type[Exception], ...]  # those of the network
    mark: dict[str, Any]  # for our notes, which the request of a redirect inherits

    @abstractmethod
    def send(self, limit: Callable[[float | None], float | None]) -> Step:
        """Make one attempt, with each time-out passed through `limit`. Gives the response."""

    @abstractmethod
    def peek(self, response: Any) -> Flow[bytes]:
        """Read the body, and leave it readable."""

    @abstractmethod
    def close(self, response: Any) -> Step: ...


class Retrier:
    """What the requests of one client share."""

    def __init__(
        self,
        *,
        new_key: Callable[[], object] = uuid.uuid4,
        budget: int | None = USUAL_SIZE,
        methods: Iterable[str] = KEYED_METHODS,
        header: str = KEY_HEADER,
        **options: Unpack[RetryOptions],
    ) -> None:
        if not callable(new_key):
            raise ConfigurationError("new_key must be a function that returns a key")
        self.schedule = Schedule(**options)
        self.budget = Budget(budget)
        (self.header,) = tokens("header", [header])
        self._methods = frozenset(method.upper() for method in tokens("methods", methods))
        self._new_key = new_key

    def give_key(self, wire: Wire) -> Flow[None]:
        request = wire.request
        if request.method not in self._methods:
            return
        url = urlsplit(str(request.url))
        path, given = url.path.rstrip("/"), request.headers.get(self.header)
        paths = wire.mark.get(_PATHS_OF_KEYS, {})
        if given is not None:
            if paths.get(given, path) == path:
                return
            # A server that has redirected our key to another path counts that key as used.
            key = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{given} {path}"))
        elif run := current_run():
            content_type = str(request.headers.get("content-type", "")).encode()
            body = content.of_body(content_type, (yield from _spooled(wire.body)))
            key = run.operation((request.method, path), digest(url.netloc, url.query, body)).key
        else:
            key = _sendable(self._new_key())
        request.headers[self.header] = key
        wire.mark[_PATHS_OF_KEYS] = paths | {key: path}


class Delivery:
    """The attempts of one request."""

    def __init__(self, retrier: Retrier, wire: Wire) -> None:
        self._retrier = retrier
        self._budget = retrier.budget
        self._wire = wire
        self._tries = Tries(retrier.schedule)
        self._charged = 0.0
        self._is_refused = False  # by the latest response, for now

    def begin(self) -> Flow[Any]:
        """The response to pass on. Its body may be unread: report on it to `read` or `cut`."""
        yield from self._retrier.give_key(self._wire)
        return (yield from self._attempts())

    def cut(self, error: Exception) -> Flow[Any]:
        """Another response, in place of one whose body failed with `error`."""
        if not (yield from self._pause_after(error)):
            raise error
        return (yield from self._attempts())

    def read(self, response: Any) -> None:
        """The caller has this response."""
        if response.status_code < 500 and not self._is_refused:
            self._budget.reward(self._charged)

    def _attempts(self) -> Flow[Any]:
        wire = self._wire
        while True:
            response = None
            try:
                response = yield wire.send(self._limit)
                status, headers, body = response.status_code, response.headers, b""
                if replies.is_worth_reading(status, headers):
                    body = yield from wire.peek(response)
                self._is_refused = replies.asks_for_retry(status, body)
                if self._is_refused and (yield from self._pause(replies.retry_after(headers))):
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
        if (yield from self._pause(0.0)):
            return True
        header = self._retrier.header
        if key := self._wire.request.headers.get(header):
            error.add_note(
                f"onceward: gave up after {self._tries.failures} attempts. The request may have "
                f"taken effect, so send it again only with the same {header}, {key!r}."
            )
        return False

    def _pause(self, asked: float) -> Flow[bool]:
        """Count a failure, wait, and tell whether to try again."""
        if self._tries.failures:
            self._charged += self._budget.charge()
        wait = self._tries.next_pause(asked)
        too_long = asked > LONGEST_RETRY_AFTER and self._tries.time_left == math.inf
        if wait is None or too_long or self._budget.is_spent or not self._is_repeatable():
            return False
        yield pause(wait)
        # Of many requests that failed together, the first to retry find out for the rest.
        return not self._budget.is_spent

    def _is_repeatable(self) -> bool:
        request, body = self._wire.request, self._wire.body
        is_safe = request.method in _IDEMPOTENT or self._retrier.header in request.headers
        return is_safe and (not isinstance(body, Recording) or body.is_whole)

    def _limit(self, timeout: float | None) -> float | None:
        left = max(self._tries.time_left, _SHORTEST_TIMEOUT)
        return timeout if left == math.inf else left if timeout is None else min(timeout, left)


def _spooled(body: bytes | Recording) -> Flow[Spool]:
    if isinstance(body, Recording):
        return (yield from body.read_ahead())
    return Spool(body)


def _sendable(made: object) -> str:
    key = key_bytes(made, "what new_key returned").decode("latin-1")
    if not (key.isascii() and key.isprintable() and len(key) <= LONGEST_KEY):
        raise InvalidKey(f"new_key must return up to {LONGEST_KEY} printable ASCII characters")
    return key


def _is_distrust(error: BaseException | None) -> bool:
    """A certificate that failed its check will fail it again."""
    for _ in range(10):
        if error is None or isinstance(error, ssl.SSLCertVerificationError):
            return error is not None
        error = error.__cause__ or error.__context__
    return False
