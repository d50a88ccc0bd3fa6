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
from onceward.retry.arguments import ValueMemo
from onceward.runtime.flow import restore

_current: contextvars.ContextVar["CallAttempt"] = contextvars.ContextVar("onceward_retry")
_lock = threading.Lock()


class KeyNeeded(KeyReused):
    """No derived key is safe for this operation, so it is not retried."""


class Work(NamedTuple):
    """What an operation does, and digests of the headers that identify a request's sender."""

    content: Hashable = None
    sender: frozenset[tuple[str, bytes]] = frozenset()


class Call:
    """The state that all the attempts of one call share."""

    def __init__(self, key: str | None, refusal: str = "") -> None:
        self._key, self._refusal = key, refusal
        self.series: defaultdict[Hashable, _Series] = defaultdict(_Series)
        self.holders: set[Operation] = set()  # the operations that are running or have succeeded
        self.memo = ValueMemo()
        self.body_size = 0

    @property
    def key(self) -> str:
        """The call's key. A missing one raises only here, since many functions never use it."""
        if self._key is None:
            raise KeyNeeded(self._refusal)
        return self._key

    def child(self, name: str) -> "Call":
        """Return a nested call, whose key is derived from this call's."""
        key = self._key and str(uuid.uuid5(uuid.NAMESPACE_OID, f"{self._key} {name}"))
        return Call(key, self._refusal)


class Operation:
    """One use of a call's key. Unless it fails, different work cannot get that key."""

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


class CallAttempt:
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
        """Start an operation, with the key that it had in an earlier attempt, or else a new one.

        Operations are matched by content first, since attempts may skip or reorder them. Different
        work at an earlier operation's position may be a repeat with a new timestamp, or the next
        item of a loop. If the earlier operation failed, the work gets its key, which a server can
        refuse. Otherwise a new key could double the effect and the old key could lose it, so the
        work gets no key: see `Call.key`.
        """
        with _lock:
            series = self.call.series[kind]
            self._made[kind, work] += 1
            nth_alike = work, self._made[kind, work]
            is_new = nth_alike not in series.exact
            position = (
                self._best_position(kind, work.content) if is_new else series.exact[nth_alike]
            )
            if position == len(series.calls):
                series.calls.append(self.call.child(f"{kind!r} {position}"))
            call = series.calls[position]
            is_repeat = all(holder.is_repeated_by(work) for holder in call.holders)
            if not is_repeat or (kind, position) in self._taken:
                keyless = Call(None, refusal)
                # So that a used-up body is still noticed.
                keyless.body_size = min(call.body_size, 1)
                return Operation(keyless, work)
            self._taken.add((kind, position))
            self._next[kind] = max(self._next[kind], position + 1)
            if is_new:
                series.exact[nth_alike] = position
                series.by_content[work.content].append(position)
            return Operation(call, work)

    def _best_position(self, kind: Hashable, content: Hashable) -> int:
        positions = self.call.series[kind].by_content[content]
        while (passed := self._passed[kind, content]) < len(positions):
            if (kind, positions[passed]) not in self._taken:
                return positions[passed]
            self._passed[kind, content] += 1
        return self._next[kind]


def current_attempt() -> CallAttempt | None:
    """Return the running attempt, or None outside one or in a task that has outlived its call."""
    attempt = _current.get(None)
    return attempt if attempt and attempt.of.is_running else None


def current_key() -> str:
    """Return a UUID that is new for each call of a `@retrying` function, but not for each attempt.

    It raises `KeyReused` in a nested call that differs from one that succeeded at its position.
    """
    if attempt := _current.get(None):
        return attempt.call.key
    raise OutsideAttempt("current_key() works only inside a function that has @retrying")
