"""Retries with backoff, and a key that stays the same across them."""

from onceward.retry.calls import current_key
from onceward.retry.decorator import retrying

__all__ = ["current_key", "retrying"]
