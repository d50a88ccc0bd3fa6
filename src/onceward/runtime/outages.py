"""Waiting out a failure that passes, without flooding the log."""

import logging
import math
import time

from onceward.errors import ConfigurationError, SchemaMissing, TransactionMisuse
from onceward.runtime.backoff import Schedule

logger = logging.getLogger("onceward")

# Waiting does not cure these.
FATAL = (ConfigurationError, SchemaMissing, TransactionMisuse)

_PAUSES = Schedule(attempts=None, delay=0.1, max_delay=2)
_REMINDER = 60.0


class Outage:
    def __init__(self, who: str) -> None:
        self._who = who
        self._failures = 0
        self._logged_at = -math.inf

    def note(self, cause: object) -> float:
        """Return the pause before the next try."""
        self._failures += 1
        if (now := time.monotonic()) >= self._logged_at + _REMINDER:
            self._logged_at = now
            logger.warning("%s is waiting: %s", self._who, cause)
        return _PAUSES.pause_after(self._failures)

    def end(self) -> None:
        if self._failures:
            self._failures, self._logged_at = 0, -math.inf
            logger.info("%s goes on", self._who)
