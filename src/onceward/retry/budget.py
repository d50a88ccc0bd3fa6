"""A limit on failed retries, so that an outage does not multiply a server's load."""

import math
import threading

from onceward.runtime.options import whole_number

DEFAULT_BUDGET = 30
_EARNED_BY_A_SUCCESS = 0.2
_MAX_SERVERS = 1000

_lock = threading.Lock()  # shared by all budgets, so that a client can be pickled


class Budget:
    """Counts only retries that fail, so any number of successful ones can run at once.

    Each server has its own count, so that one which is down costs the others no retries.
    """

    def __init__(self, size: int | None) -> None:
        self._size = math.inf if size is None else whole_number("budget", size, 1)
        self._spent: dict[str, float] = {}

    def is_spent(self, server: str) -> bool:
        return self._size - self._spent.get(server, 0) < 1

    def charge(self, server: str) -> float:
        """Count a failed retry, and return the amount that was charged."""
        with _lock:
            spent = self._spent.pop(server, 0)
            self._spent[server] = min(spent + 1, self._size)
            if len(self._spent) > _MAX_SERVERS:
                del self._spent[next(iter(self._spent))]
            return self._spent[server] - spent

    def reward(self, server: str, charged: float) -> None:
        """Refund what a successful request was `charged`, and a little more."""
        with _lock:
            spent = round(self._spent.pop(server, 0) - charged - _EARNED_BY_A_SUCCESS, 6)
            if spent > 0:
                self._spent[server] = spent
