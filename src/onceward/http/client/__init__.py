"""HTTP clients that retry, and send one Idempotency-Key on every attempt of a request."""

from typing import TYPE_CHECKING

from onceward.http.client.keys import key_of
from onceward.http.client.transports import AsyncRetryTransport, RetryTransport

if TYPE_CHECKING:
    from onceward.http.client.adapter import RetryAdapter as RetryAdapter

__all__ = ["AsyncRetryTransport", "RetryTransport", "key_of"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "RetryAdapter":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from onceward.http.client.adapter import RetryAdapter  # requests is optional

        return RetryAdapter
