"""Idempotency keys."""

from onceward.keys.attempt import Attempt, current
from onceward.keys.decorators import atomic, idempotent
from onceward.keys.policy import RETRY

__all__ = ["RETRY", "Attempt", "atomic", "current", "idempotent"]
