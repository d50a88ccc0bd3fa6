"""The contract between the key rules and a store."""

import functools
import math
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TypeVar

import msgspec

from onceward.keys import lifecycle
from onceward.keys.identity import Identity, abbreviated, readable
from onceward.keys.large_results import SharedResult, Transfers, shared_result
from onceward.keys.lifecycle import STARTING, UNSETTLED, Event, State
from onceward.runtime.flow import Flow
from onceward.storage.base import Store

T = TypeVar("T")

LEASE_LAPSED = "LeaseLapsed"
URGENCY = {State.RUNNING: 0, State.UNKNOWN: 1, State.LAPSED: 1, State.DONE: 2}
TOKEN_LENGTH = 24
"""The length of a new token. An atomic claim on PostgreSQL appends a digest of its schema."""
_NOT_THERE = (State.ABSENT, State.WITHDRAWN)


def new_token() -> str:
    return os.urandom(12).hex()


class Command(msgspec.Struct, gc=False):
    """An event for one key, with all that the record is to hold afterwards."""

    event: Event
    identity: Identity
    token: str
    keep: float = math.inf  # seconds, counted from the end of the lease
    lease: float = 0.0
    seen: str = ""
    error: str | None = None
    result: bytes = b""
    on_replay: Callable[[bytes], None] | None = None
    """A store that answers many claims at once may call this early with the result to replay.

    Decrypting a batch's results in a row is several times as fast as between other work, which
    pushes the cipher's code out of the processor's cache. It must not raise.
    """


class Record(msgspec.Struct, gc=False):
    """A key as its store has it. Times are seconds since the epoch, by the store's clock."""

    identity: Identity
    state: State
    token: str = ""
    started_at: float = 0.0
    updated_at: float = 0.0
    lease_until: float | None = None
    expires_at: float | None = None
    read_at: float = 0.0
    error: str | None = None
    result: bytes = b""
    large_result: SharedResult | None = None
    """Set if the store has left the result out. All readers of the record share this object."""

    @property
    def cause(self) -> str | None:
        """Why the outcome is unknown."""
        return LEASE_LAPSED if self.state is State.LAPSED else self.error

    @property
    def outcome(self) -> State:
        """The state as users know it: running, done or unknown."""
        return State.UNKNOWN if self.state in UNSETTLED else self.state

    @property
    def exists(self) -> bool:
        return self.state not in _NOT_THERE

    @property
    def rank(self) -> tuple[int, float]:
        """Sorts running keys first, oldest first, then unknown and done ones, newest first."""
        is_running = self.state is State.RUNNING
        return URGENCY[self.state], self.started_at if is_running else -self.updated_at

    def permits(self, command: Command) -> bool:
        return lifecycle.permits(
            command.event, self.state, holder=self.token, sender=command.token, seen=command.seen
        )

    def mark_large(self) -> None:
        self.large_result = shared_result((self.identity.id, self.token, self.updated_at))

    def fetch_result(
        self, transfers: Transfers, read: Callable[["Record"], Flow[bytes | None]]
    ) -> Flow[bool]:
        """Get the result if it was left out. Return False if the record has changed meanwhile."""
        if self.large_result:
            yield from transfers.fetch(self.large_result, functools.partial(read, self))
            if self.large_result.content is None:
                return False
            self.result = self.large_result.content
        return True


@dataclass(frozen=True)
class Search:
    """Which records an operator wants. Each store applies these filters on its own side."""

    name: str | None = None
    key: str | bytes | tuple[str | bytes, ...] | None = None
    """A tuple stands for any of several keys."""
    states: tuple[State, ...] = tuple(URGENCY)
    error: str | None = None
    """Text that the record's `cause` contains."""
    since: datetime | timedelta | None = None
    """The earliest time of a last change. A timedelta counts back from the store's clock."""
    limit: int | None = None

    @functools.cached_property
    def key_texts(self) -> frozenset[str]:
        """The texts that a record may have for this key, which is abbreviated beside a response."""
        if self.key is None:
            return frozenset()
        keys = self.key if isinstance(self.key, tuple) else (self.key,)
        raws = (k.encode("utf-8", "surrogatepass") if isinstance(k, str) else k for k in keys)
        return frozenset(text for raw in raws for text in (readable(raw), abbreviated(raw)))

    def matches(self, record: Record) -> bool:
        """Whether the record passes all filters but `since`."""
        return (
            record.state in self.states
            and self.name in (None, record.identity.name)
            and (self.key is None or record.identity.key in self.key_texts)
            and (not self.error or self.error in (record.cause or ""))
        )


class Records(ABC):
    """The keys in one store."""

    store: Store

    def __init__(self, store: Store) -> None:
        self.store = store
        self._downloads: dict[str | None, Transfers] = defaultdict(Transfers)  # by shard
        self._uploads: dict[str | None, Transfers] = defaultdict(Transfers)

    @abstractmethod
    def apply(self, command: Command) -> Flow[Record | None]:
        """Apply the command atomically, or else return the record that stands in its way.

        A done record that a claim repeats exactly may come without its token and times.
        A large result is fetched only for an event that starts an attempt.
        """

    @abstractmethod
    def apply_in_background(self, commands: Sequence[Command]) -> Flow[list[Record | None]]:
        """Apply each command, on a connection that no caller uses."""

    @abstractmethod
    def apply_blocking(
        self, command: Command, later: Callable[[Command], None]
    ) -> Flow[Record | None]:
        """Do as `apply` does, in a flow for `run` that waits for no event loop of the user's.

        So it can be run on such a loop, and on a user's async client. Where the store itself may
        be waiting for that loop, the command can go to `later` instead.
        """

    def after_sending(self, claim: Command, callback: Callable[[], None]) -> None:  # noqa: B027
        """If a claim is still being sent although its caller has left, call back when that ends."""

    def refuse_deadlock(self, who: str) -> None:  # noqa: B027
        """Raise if a write would wait for a lock that the running code holds."""

    def read(self, id_: bytes) -> Flow[Record | None]:
        """Return the record with its result, if it exists."""
        while (record := (yield from self._read_inline(id_))) and record.exists:
            if not record.large_result or (yield from self._fetch_result(record)):
                return record
        return None

    @abstractmethod
    def search(self, search: Search, found: Callable[[Record], None]) -> Flow[None]:
        """Report each match once, in any order, and with its notes in place of its result.

        Matches that do not rank among the first `limit` may be left out. If more than `limit`
        records have the search's key, any of them may.
        """

    def check(self) -> Flow[None]:
        """Raise now what the first claim would, for a store that is down or unfit."""
        yield from self.store.prepare()
        yield from self.read(bytes(16))

    def shard_of(self, id_: bytes) -> str | None:
        """Return the key's shard. Shards fail separately, and must not wait for each other."""
        return None

    @abstractmethod
    def _read_inline(self, id_: bytes) -> Flow[Record | None]:
        """Read the record, leaving out a large result."""

    @abstractmethod
    def _read_result(self, record: Record) -> Flow[bytes | None]:
        """Read the done record's result, unless the key has passed to another token."""

    def _fetch_result(self, record: Record) -> Flow[bool]:
        downloads = self._downloads[self.shard_of(record.identity.id)]
        return record.fetch_result(downloads, self._read_result)

    def _with_result(self, command: Command, refusal: Record) -> Flow[Record]:
        """Add a large result to the refusal, if the command's sender may replay it."""
        if command.event not in STARTING or (yield from self._fetch_result(refusal)):
            return refusal
        current = yield from self.read(command.identity.id)
        return current or Record(command.identity, State.ABSENT)

    def _upload(self, command: Command, transfer: Flow[T]) -> Flow[T]:
        return self._uploads[self.shard_of(command.identity.id)].run(transfer)
