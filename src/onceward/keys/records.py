"""The contract between the key rules and a store."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from onceward.flow import Flow
from onceward.keys import lifecycle
from onceward.keys.identity import Identity
from onceward.keys.lifecycle import UNSETTLED, Event, State
from onceward.storage.base import Store

LEASE_LAPSED = "LeaseLapsed"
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

    def permits(self, command: Command) -> bool:
        return lifecycle.permits(
            command.event, self.state, holder=self.token, sender=command.token, seen=command.seen
        )


@dataclass(frozen=True)
class Search:
    name: str | None = None
    key: str | None = None
    states: tuple[State, ...] = (State.RUNNING, State.DONE, *UNSETTLED)

    def matches(self, record: Record) -> bool:
        return (
            record.state in self.states
            and self.name in (None, record.identity.name)
            and self.key in (None, record.identity.key)
        )


class Records(ABC):
    """The keys in one store."""

    store: Store

    @abstractmethod
    def apply(self, command: Command) -> Flow[Record | None]:
        """Apply the command atomically, or else return the record that stands in its way.

        A done record that a claim repeats exactly may come without its token and times.
        """

    @abstractmethod
    def apply_aside(self, commands: Sequence[Command]) -> Flow[list[Record | None]]:
        """Apply each command, on a connection that no caller uses."""

    @abstractmethod
    def read(self, id_: bytes) -> Flow[Record | None]: ...

    @abstractmethod
    def search(self, search: Search, found: Callable[[Record], None]) -> Flow[None]:
        """Report each match once, without its result."""

    def check(self) -> Flow[None]:
        """Raise now what the first claim would, for a store that is down or unfit."""
        yield from self.store.prepare()
        yield from self.read(bytes(16))

    def shard_of(self, id_: bytes) -> str | None:
        """Keys of different shards can fail apart, and must not wait for each other."""
        return None


def records_of(store: Store) -> Records:
    # Imported late: each kind of store brings its own libraries.
    if store.kind == "redis":
        from onceward.keys.redis import RedisRecords

        return store.part(RedisRecords)  # type: ignore[arg-type]
    from onceward.keys.sql import SqlRecords

    return store.part(SqlRecords)  # type: ignore[arg-type]
