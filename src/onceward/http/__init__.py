"""Idempotency keys for HTTP servers."""

from onceward.http.responses import Response

__all__ = ["Response"]
