"""The contract between coordination and a store. Each operation is safe to send twice."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from onceward.keys.identity import digest, key_bytes, readable
from onceward.runtime.flow import Flow
from onceward.storage.base import Store

if TYPE_CHECKING:
    from onceward.coordination.entries import Entry, StockCommand

# A free lock is remembered this long, so its tokens rise even if the store's clock is set back.
LOCK_KEPT = 3600.0
# The answer to a release whose hold the store has not forgotten, but which has ended: by an
# earlier copy of that release, or by its lease.
OVER = -1


class Name(NamedTuple):
    """Stores go by `id` alone, so no collation can confuse two names."""

    id: bytes
    text: str

    @classmethod
    def of(cls, kind: str, given: object) -> "Name":
        raw = key_bytes(given, f"the {kind}'s name")
        return cls(digest(kind, raw), readable(raw))


class Action(enum.StrEnum):
    ACQUIRE = "acquire"
    RENEW = "renew"
    RELEASE = "release"


class LockCommand(msgspec.Struct):
    action: Action
    name: Name
    owner: str
    lease: float = 0.0
    token: int = 0
    note: Any = None  # the sender's own


class Window(NamedTuple):
    """Milliseconds, by the store's clock. From `start` to `end`, a worker id is ours alone."""

    now: int
    start: int
    end: int


class Backend(ABC):
    store: Store

    @abstractmethod
    def lock(self, command: LockCommand) -> Flow[int]:
        """0 if refused. An acquisition gives the fencing token."""

    @abstractmethod
    def lock_in_background(self, commands: Sequence[LockCommand]) -> Flow[list[int]]:
        """On a connection that no caller uses."""

    @abstractmethod
    def next_number(self, name: Name) -> Flow[int]: ...

    @abstractmethod
    def lease_worker(self, worker: int, not_before: int, span: int) -> Flow[Window | None]:
        """None if its latest window ends after both now and `not_before`."""

    @abstractmethod
    def stock(self, name: Name, command: "StockCommand") -> Flow["Entry"]:
        """Apply the command if `entries.MOVES` has it, and return the entry as it then is."""

    @abstractmethod
    def available(self, name: Name) -> Flow[int]: ...

    @abstractmethod
    def reservations(self, name: Name) -> Flow[dict[bytes, "Entry"]]: ...

    @abstractmethod
    def delete_stock(self, name: Name) -> Flow[None]: ...

    def shard_of_lock(self, name: Name) -> str | None:
        return None
