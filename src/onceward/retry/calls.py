"""The key of a retried call, and keys for the operations inside it."""

import contextlib
import contextvars
import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from onceward.errors import OutsideAttempt

_current: contextvars.ContextVar["Run"] = contextvars.ContextVar("onceward_retry")


class Call:
    """What stays across the attempts of one call."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.series: defaultdict[Hashable, _Series] = defaultdict(_Series)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        token = _current.set(Run(self))
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # an abandoned coroutine is closed from elsewhere
                _current.reset(token)


class _Series:
    """A call's operations of one kind, in the order that they were first made."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.places: dict[Hashable, int] = {}


class Run:
    """One attempt of a call."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self._made: Counter[Hashable] = Counter()
        self._next: Counter[Hashable] = Counter()

    def operation(self, kind: Hashable, content: Hashable) -> Call:
        """The same call as an earlier attempt got for this operation, or else a new one.

        Content decides first, since attempts may skip or reorder their operations. New content
        in the place of an earlier operation may be that operation with another timestamp. It
        gets the same key: a server can refuse that, but could not notice a new one.
        """
        with _lock:
            series = self.call.series[kind]
            self._made[kind, content] += 1
            nth_alike = content, self._made[kind, content]
            place = series.places.setdefault(nth_alike, self._next[kind])
            self._next[kind] = max(self._next[kind], place + 1)
            if place == len(series.calls):
                name = f"{self.call.key} {kind!r} {place}"
                series.calls.append(Call(str(uuid.uuid5(uuid.NAMESPACE_OID, name))))
            return series.calls[place]


_lock = threading.Lock()


def current_run() -> Run | None:
    return _current.get(None)


def current_key() -> str:
    """A UUID that is new for each call of a `@retrying` function, and the same on each attempt."""
    if run := current_run():
        return run.call.key
    raise OutsideAttempt("current_key() works only inside a function that has @retrying")
