"""One keyed request, from its claim to its outcome, under any kind of server."""

import logging
import sys
from typing import Any

from onceward.errors import (
    InProgress,
    KeyReused,
    OtherCredentials,
    OutcomeUnknown,
    StoreUnavailable,
)
from onceward.flow import Flow
from onceward.http import responses
from onceward.http.responses import Headers, Response, problem
from onceward.http.rules import Outcome, Rules
from onceward.keys import stored
from onceward.keys.attempt import Attempt
from onceward.keys.claim import Claim
from onceward.keys.leased import LeasedClaim
from onceward.keys.policy import RETRY

logger = logging.getLogger("onceward")

IN_DOUBT = "The request took effect once or not at all."


class Exchange:
    """Call `admit`; without an answer, run the handler inside `with`, then `settle` or `raised`.

    A flow that returns a response gives the answer to send in place of the handler's.
    """

    __slots__ = ("_attempt", "_outer_error", "_path", "_request", "claim", "error", "rules")

    holds_whole_response = False

    def __init__(self, rules: Rules, claim: Claim, request: Any, path: str) -> None:
        self.rules = rules
        self.claim = claim
        self._request = request
        self._path = path
        self.error: BaseException | None = None  # one that a framework has made a response of

    def admit(self) -> Flow[Response | None]:
        try:
            record = yield from self.claim.acquire()
        except OtherCredentials:
            return problem(
                "other-credentials",
                "This key was first used with other credentials. Its request is not run again, "
                "and its response is replayed only to the credentials that made it.",
            )
        except KeyReused:
            return problem(
                "key-reused",
                "This key was first used with another method, path, query or body. "
                "Use a new key for a new request.",
            )
        except InProgress:
            return problem("in-progress", "The first request with this key is still running.")
        except OutcomeUnknown as error:
            logger.warning("%s", error)
            return problem(
                "outcome-unknown",
                "The first request with this key was cut short, and may or may not have taken "
                "effect. It will not run again until the service's operator has settled it.",
            )
        except StoreUnavailable as error:
            return unavailable(error, "The request was not run.")
        if record:
            return responses.replay(record.result)
        identity, unknown = self.claim.identity, self.claim.predecessor
        self._attempt = Attempt(identity.name, identity, request=self._request, unknown=unknown)
        return (yield from self._recover()) if unknown else None

    def _recover(self) -> Flow[Response | None]:
        try:
            with self._attempt:
                result = yield from self.claim.look_up(self._attempt)
            if result is RETRY:
                return None
            found = responses.as_response(result)
            saved = responses.dump(found.status, found.headers, found.body)
        except BaseException as error:
            yield from self.claim.raised(error)
            raise
        try:
            yield from self.claim.done(saved)
        except StoreUnavailable as error:
            return unavailable(error, "The request was not run.")
        return responses.replay(saved)

    def __enter__(self) -> None:
        self._attempt.__enter__()
        self._outer_error = sys.exception()

    def __exit__(self, *_: object) -> None:
        self._attempt.__exit__()

    def settle(self, status: int, headers: Headers, body: bytes | None) -> Flow[Response | None]:
        """`body` is None if it was too large to keep."""
        outcome = self.rules.outcome(status, headers, self._path)
        if outcome is Outcome.DONE:
            return self.claim.done(self._result(status, headers, body))
        if outcome is Outcome.NOT_DONE:
            return self.claim.not_done()
        assert isinstance(self.claim, LeasedClaim)  # an atomic one is rolled back instead
        # A framework sends the 500 for an exception while it is handling that exception.
        error = self.error or sys.exception()
        if error is not self._outer_error and isinstance(error, self.rules.policy.retry_errors):
            return self.claim.not_done()
        return self.claim.unknown(type(self.error).__qualname__ if self.error else f"HTTP {status}")

    def raised(self, error: BaseException) -> Flow[Response | None]:
        return self.claim.raised(error)

    def close(self) -> Flow[None]:
        """Clean up after the handler and its background tasks."""
        yield from ()

    def _result(self, status: int, headers: Headers, body: bytes | None) -> bytes:
        limit = self.rules.max_response
        if body is None or len(body) > limit:
            return stored.not_stored(f"its status was {status} and it was over {limit} bytes")
        return responses.dump(status, headers, body)


def unavailable(error: StoreUnavailable, consequence: str) -> Response:
    logger.warning("Answering 503: %s", error)
    return problem(
        "store-unavailable",
        f"The store of idempotency keys is unavailable. {consequence} Send it again with this key.",
    )
