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
    from onceward.coordination.entries import StockCommand, StockEntry

# A free lock is remembered this long, so its tokens rise even if the store's clock is set back.
LOCK_KEPT = 3600.0
# A release returns this if the store remembers the hold but it has already ended, either by an
# earlier copy of that release or because its lease ran out.
OVER = -1


class Name(NamedTuple):
    """The name of a lock, sequence or stock. Stores use only `id`, so collations do not matter."""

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
    note: Any = None  # for the sender's use; it is not sent


class Window(NamedTuple):
    """A span in which a Snowflake worker id is ours alone, in milliseconds of the store's clock."""

    now: int
    start: int
    end: int


class Backend(ABC):
    store: Store

    @abstractmethod
    def lock(self, command: LockCommand) -> Flow[int]:
        """Apply the command. Return 0 if it is refused, or an acquisition's fencing token."""

    @abstractmethod
    def lock_in_background(self, commands: Sequence[LockCommand]) -> Flow[list[int]]:
        """Apply the commands on the connection for renewals, which no caller uses."""

    @abstractmethod
    def next_number(self, name: Name) -> Flow[int]: ...

    @abstractmethod
    def lease_worker(self, worker: int, not_before: int, span: int) -> Flow[Window | None]:
        """Lease a window, or return None if the worker is leased beyond now and `not_before`."""

    @abstractmethod
    def stock(self, name: Name, command: "StockCommand") -> Flow["StockEntry"]:
        """Apply the command if `entries.MOVES` has it, and return the entry as it then is."""

    @abstractmethod
    def available(self, name: Name) -> Flow[int]: ...

    @abstractmethod
    def reservations(self, name: Name) -> Flow[dict[bytes, "StockEntry"]]: ...

    @abstractmethod
    def delete_stock(self, name: Name) -> Flow[None]: ...

    def shard_of_lock(self, name: Name) -> str | None:
        return None
