"""A limit on the retries that fail, so that an outage does not multiply the load."""

import math
import threading

from onceward.runtime.options import whole

DEFAULT_SIZE = 30
_EARNED_BY_A_SUCCESS = 0.2
_MAX_SERVERS = 1000

_lock = threading.Lock()  # one for all, so that a client can be pickled


class Budget:
    """A retry is charged when it fails, so any number that succeed can be under way at once.

    Each server has an account, so that one which is down costs the others no retries.
    """

    def __init__(self, size: int | None) -> None:
        self._size = math.inf if size is None else whole("budget", size, 1)
        self._spent: dict[str, float] = {}

    def is_spent(self, server: str) -> bool:
        return self._size - self._spent.get(server, 0) < 1

    def charge(self, server: str) -> float:
        """Return what was taken, for `reward`."""
        with _lock:
            spent = self._spent.pop(server, 0)
            self._spent[server] = min(spent + 1, self._size)
            if len(self._spent) > _MAX_SERVERS:
                del self._spent[next(iter(self._spent))]
            return self._spent[server] - spent

    def reward(self, server: str, charged: float) -> None:
        """A request has succeeded, after retries that took `charged`."""
        with _lock:
            spent = round(self._spent.pop(server, 0) - charged - _EARNED_BY_A_SUCCESS, 6)
            if spent > 0:
                self._spent[server] = spent
