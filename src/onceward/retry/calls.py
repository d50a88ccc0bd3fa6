"""The key of a retried call, and keys for the operations inside it.

An operation is a request of our HTTP clients, or a nested `@retrying` call. It must get the same
key on each attempt of the call around it, and never the key of other work that has succeeded.
"""

import contextlib
import contextvars
import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from onceward.errors import KeyReused, OutsideAttempt
from onceward.retry.arguments import Descriptions
from onceward.runtime.flow import restore

_current: contextvars.ContextVar["Run"] = contextvars.ContextVar("onceward_retry")
_lock = threading.Lock()


class KeyNeeded(KeyReused):
    """No derived key is safe for this operation. Another attempt would not change that."""


class Work(NamedTuple):
    """What an operation asks for, and who asks: the names and digests of a request's headers."""

    content: Hashable = None
    sender: frozenset[tuple[str, bytes]] = frozenset()


class Call:
    """What stays across the attempts of one call."""

    def __init__(self, key: str | None, refusal: str = "") -> None:
        self._key, self._refusal = key, refusal
        self.series: defaultdict[Hashable, _Series] = defaultdict(_Series)
        self.holders: set[Operation] = set()  # those that are running or have succeeded
        self.descriptions = Descriptions()
        self.body_size = 0

    @property
    def key(self) -> str:
        """A call that got no key fails only here, since many retried functions never use one."""
        if self._key is None:
            raise KeyNeeded(self._refusal)
        return self._key

    def child(self, name: str) -> "Call":
        """A call whose key is derived from this one's."""
        key = self._key and str(uuid.uuid5(uuid.NAMESPACE_OID, f"{self._key} {name}"))
        return Call(key, self._refusal)


class Operation:
    """One use of a call's key, which it keeps from different work unless it fails."""

    def __init__(self, call: Call, work: Work) -> None:
        self.call, self.work = call, work
        self.is_running = True
        self.may_change: set[str] = set()  # parts of the sender, such as cookies that it was given
        call.holders.add(self)

    def end(self, *, has_succeeded: bool) -> None:
        self.is_running = False
        with _lock:
            (self.call.holders.add if has_succeeded else self.call.holders.discard)(self)

    def is_repeated_by(self, work: Work) -> bool:
        changed = {name for name, _ in work.sender ^ self.work.sender}
        return work.content == self.work.content and changed <= self.may_change


class _Series:
    """A call's operations of one kind, in the order that they were first made."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.exact: dict[Hashable, int] = {}
        self.by_content: defaultdict[Hashable, list[int]] = defaultdict(list)


class Run:
    """One attempt of a call."""

    def __init__(self, operation: Operation) -> None:
        self.of, self.call = operation, operation.call
        self._made: Counter[Hashable] = Counter()
        self._passed: Counter[Hashable] = Counter()
        self._next: Counter[Hashable] = Counter()
        self._taken: set[Hashable] = set()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            restore(token)

    def operation(self, kind: Hashable, work: Work, refusal: str) -> Operation:
        """Start an operation, with the key that an earlier attempt had for it, or else a new one.

        Content decides first, since attempts may skip or reorder their operations. Different work
        in the place of an earlier operation may be a repeat with a new timestamp, or the next item
        of a loop. If the earlier one failed it gets that key, which a server can refuse. If not,
        a new key could double the effect and the old one lose it, so it gets none: see `Call.key`.
        """
        with _lock:
            series = self.call.series[kind]
            self._made[kind, work] += 1
            nth_alike = work, self._made[kind, work]
            is_new = nth_alike not in series.exact
            place = self._likeliest(kind, work.content) if is_new else series.exact[nth_alike]
            if place == len(series.calls):
                series.calls.append(self.call.child(f"{kind!r} {place}"))
            call = series.calls[place]
            is_repeat = all(holder.is_repeated_by(work) for holder in call.holders)
            if not is_repeat or (kind, place) in self._taken:
                keyless = Call(None, refusal)
                keyless.body_size = min(call.body_size, 1)  # an empty body is still a spent one
                return Operation(keyless, work)
            self._taken.add((kind, place))
            self._next[kind] = max(self._next[kind], place + 1)
            if is_new:
                series.exact[nth_alike] = place
                series.by_content[work.content].append(place)
            return Operation(call, work)

    def _likeliest(self, kind: Hashable, content: Hashable) -> int:
        places = self.call.series[kind].by_content[content]
        while (passed := self._passed[kind, content]) < len(places):
            if (kind, places[passed]) not in self._taken:
                return places[passed]
            self._passed[kind, content] += 1
        return self._next[kind]


def current_run() -> Run | None:
    """None too in a task that has outlived the call which started it."""
    run = _current.get(None)
    return run if run and run.of.is_running else None


def current_key() -> str:
    """A UUID that is new for each call of a `@retrying` function, and the same on each attempt.

    Raises `KeyReused` in a nested call that differs from one which has succeeded in its place.
    """
    if run := _current.get(None):
        return run.call.key
    raise OutsideAttempt("current_key() works only inside a function that has @retrying")
