"""A limit on the retries that fail, so that an outage does not multiply the load."""

import threading

from onceward.errors import ConfigurationError

USUAL_SIZE = 30
_EARNED_BY_A_SUCCESS = 0.2

_lock = threading.Lock()  # one for all, so that a client can be pickled


class Budget:
    """A retry is charged when it fails, so any number that succeed can be under way at once."""

    def __init__(self, size: int | None) -> None:
        if size is not None and (type(size) is not int or size < 1):
            raise ConfigurationError(
                f"budget must be a whole number of retries from 1, or None, not {size!r}"
            )
        self._size = self._left = float(size or "inf")

    @property
    def is_spent(self) -> bool:
        return self._left < 1

    def charge(self) -> float:
        """Return what was taken, for `reward`."""
        with _lock:
            taken = min(self._left, 1)
            self._left -= taken
        return taken

    def reward(self, charged: float) -> None:
        """A request has succeeded, after retries that took `charged`."""
        with _lock:
            self._left = min(self._size, round(self._left + charged + _EARNED_BY_A_SUCCESS, 6))
