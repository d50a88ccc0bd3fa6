"""Reading a log whose server does not know which consumers are alive: Redis Streams and SQL.

An entry is pending from when any consumer of the group reads it until it is acknowledged. In an
unordered group, each consumer leases the entries that it takes.

In an ordered group, each entry belongs to a slot, and each slot is leased to one member. A member
goes through the pending entries once, in the log's order, and takes those of its own slots. At
their end, it makes the log's next entries pending, for all members. It starts over when it gains a
slot, so it meets what the slot's last owner left before anything newer.

The server computes an entry's slot, so that a member is not sent the others' bodies. It is the sum
of the key's last byte and a hash of the rest, modulo `SLOTS`. Keys that count up thus get
neighbouring slots, which go to different members. An entry with no key goes by its position.
"""

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from onceward.keys.records import new_token
from onceward.messaging.brokers.base import Delivery, Ownership, Source, Subscription
from onceward.messaging.message import Message

# Stored entries carry their slots, so this cannot change. A prime spreads positions of any stride.
SLOTS = 251

# An entry's position in the log, its slot, and its message with why that is unreadable, if it is.
Entry = tuple[Any, int, tuple[Message, str | None]]

# A holder of the group's lease whose token lacks this is a consumer of version 0.5, which reads
# all slots. It takes ours for one of its own kind, and waits.
_GENERATION_PREFIX = "slots-"
_POLL_SECONDS, _HANDOVER_POLL_SECONDS = 0.25, 0.05
# By this time, live members have handed over the slots that are not in use.
_HANDOVER_SECONDS = 1.5
_MAX_REPLACEMENT_TRIES = 8
_MIN_SHARED_SPAN, _MAX_SPAN = 250, 4000
_MAX_FETCH_SECONDS = 0.05
_RECHECK_SECONDS = 30.0


class GroupLease(NamedTuple):
    """An ordered group's lease, which its members hold together."""

    holder: str | None
    """The members' generation: a token that changes whenever they or their slots do."""
    members: str
    """JSON: each `_Member` by its token, in the order in which they joined."""
    now: float
    """The server's time at which this was read."""


class Request(NamedTuple):
    """What a consumer wants to take. For an unordered group, only `limit` counts."""

    limit: int
    span: int
    """How many entries of any slot to look at."""
    after: Any
    """The position up to which this consumer has seen the pending entries, or None."""
    slots: Collection[int]
    generation: str | None

    def byte_for_each_slot(self) -> bytes:
        """Return 1 for each slot that is wanted, and 0 for each other."""
        return bytes(map(self.slots.__contains__, range(SLOTS)))


class Taken(NamedTuple):
    entries: Sequence[Entry]
    through: Any
    """The `after` of the next request."""
    is_last: bool
    """Whether the log had nothing more."""


class LeasedSource(Source):
    def __init__(self, subscription: Subscription) -> None:
        self.subscription = subscription
        self._leases = _SlotLeases(self) if subscription.ordered else _EntryLeases(self)
        self.held: dict[Any, Ownership] = {}
        """The positions that are delivered and not yet acknowledged."""
        self._after: Any = None
        self._is_at_end = False
        self._recheck_at = time.monotonic() + _RECHECK_SECONDS

    def fetch(self, room: int, wait: float) -> list[Delivery]:
        if not (room and self._leases.ownerships):
            self._leases.poll()
        self._update_leases()
        self._do_upkeep()
        if not (room and self._leases.ownerships):
            self._wait(wait)
            return []
        if self.subscription.ordered and time.monotonic() >= self._recheck_at:
            self._recheck_oldest()
        if self._is_at_end and not self._wait_for_entries(self._request(room), wait):
            return []
        deadline, breadth = time.monotonic() + _MAX_FETCH_SECONDS, 1
        while True:
            deliveries = self._deliver(self._take(self._request(room, breadth)))
            is_over = self._is_at_end or not self._leases.ownerships
            if deliveries or is_over or time.monotonic() >= deadline:
                return deliveries
            breadth *= 4  # those entries were all others', or are held already

    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool) -> bool:
        positions = [delivery.receipt for delivery in deliveries]
        for position in positions:
            self.held.pop(position, None)
        if self._acknowledge(positions, confirm=confirm) == len(positions):
            return True
        if confirm:  # another consumer has been here, and may have the rest too
            for delivery in deliveries:
                delivery.ownership.end()
            self._leases.hasten()
        return False

    def is_drained(self) -> bool:
        if not self._has_entries(None):
            return True
        is_idle = self._is_at_end and self._after is not None and not self._has_entries(self._after)
        return is_idle and self._leases.are_others_alive()

    def is_caught_up(self) -> bool:
        # What is left then is leased to other consumers.
        has_looked = self._is_at_end or not self._leases.ownerships
        return has_looked and not self._leases.expects_handover

    def close(self) -> None:
        with contextlib.suppress(Exception):  # then the leases run out
            self._leases.release()

    def _update_leases(self) -> None:
        if self._leases.update():
            self.held = {at: each for at, each in self.held.items() if not each.is_over}
            self._after, self._is_at_end = None, False

    def _request(self, limit: int, breadth: int = 1) -> Request:
        leases, span = self._leases, limit
        if len(slots := leases.ownerships.keys()) < SLOTS:
            span = max(limit * SLOTS // len(slots), _MIN_SHARED_SPAN)
        return Request(limit, min(span * breadth, _MAX_SPAN), self._after, slots, leases.generation)

    def _deliver(self, taken: Taken | None) -> list[Delivery]:
        if taken is None:
            self._is_at_end = False
            self._leases.hasten()
            self._update_leases()
            return []
        self._after, self._is_at_end = taken.through, taken.is_last
        held, ownerships = self.held, self._leases.ownerships
        deliveries = [
            Delivery(*content, ownerships[slot], position, str(position))
            for position, slot, content in taken.entries
            if position not in held
        ]
        held.update({delivery.receipt: delivery.ownership for delivery in deliveries})
        self._leases.note_take(has_delivered=bool(deliveries))
        return deliveries

    def _recheck_oldest(self) -> None:
        """Start over if a failover has brought back a pending entry that we have passed."""
        self._recheck_at = time.monotonic() + _RECHECK_SECONDS
        oldest = self._take(self._request(1)._replace(span=1, after=None))
        self._is_at_end = False
        if oldest and any(position not in self.held for position, *_ in oldest.entries):
            self._after = None

    def _wait(self, seconds: float) -> None:
        time.sleep(seconds)

    @abstractmethod
    def read_group_lease(self) -> GroupLease:
        """Return the group's lease. One that has run out has no holder."""

    @abstractmethod
    def replace_group_lease(self, old: GroupLease, new: GroupLease, seconds: float) -> bool:
        """Write the lease if it is still `old`, and return whether it was."""

    @abstractmethod
    def renew_entries(self, positions: Sequence[Any]) -> bool:
        """Renew these entries' leases, and return whether all are still ours."""

    @abstractmethod
    def release_entries(self) -> None:
        """End the leases of this consumer's entries."""

    @abstractmethod
    def _wait_for_entries(self, request: Request, seconds: float) -> bool:
        """Wait at the log's end, and return whether a take may now give something, or None."""

    @abstractmethod
    def _take(self, request: Request) -> Taken | None:
        """Take the next entries, or return None if the group's generation is not the request's.

        The request must lose no entry if it is sent twice.
        """

    @abstractmethod
    def _has_entries(self, after: Any) -> bool:
        """Return whether an entry is unread, or pending: past `after`, unless that is None."""

    @abstractmethod
    def _acknowledge(self, positions: Sequence[Any], *, confirm: bool) -> int:
        """Acknowledge these entries, and return how many of them were still pending."""

    @abstractmethod
    def _do_upkeep(self) -> None:
        """Do what is due beside reading, such as deleting old entries. It raises no outage."""


class _Leases(ABC):
    """What one consumer has leased."""

    generation: str | None = None

    def __init__(self, source: LeasedSource) -> None:
        self._source, self._subscription = source, source.subscription
        self.ownerships: dict[int, Ownership] = {}
        """The slots to take entries of."""
        self._update_at = 0.0

    @property
    def expects_handover(self) -> bool:
        """Whether this consumer is new, and is about to get slots."""
        return False

    def hasten(self) -> None:
        self._update_at = 0.0

    def poll(self) -> None:  # noqa: B027
        """Look for new members now and then, since no take will tell of them."""

    def note_take(self, *, has_delivered: bool) -> None:  # noqa: B027
        pass

    def are_others_alive(self) -> bool:
        """Return whether each entry that this consumer may not take has a live consumer."""
        return False

    @abstractmethod
    def update(self) -> bool:
        """Do what is due, and return whether a new ownership has begun."""

    @abstractmethod
    def release(self) -> None: ...


class _EntryLeases(_Leases):
    """A consumer of an unordered group. It takes entries of every slot, under one ownership."""

    def update(self) -> bool:
        source, lease, now = self._source, self._subscription.lease, time.monotonic()
        if now < self._update_at:
            return False
        ownership = self.ownerships.get(0)
        if ownership and not ownership.is_over and source.renew_entries([*source.held]):
            ownership.extend(now + lease)
        elif ownership:
            ownership.end()
        if is_new := not ownership or ownership.is_over:
            self.release()
            self.ownerships = dict.fromkeys(range(SLOTS), Ownership(source, now + lease))
        self._update_at = now + lease / 3
        return is_new

    def release(self) -> None:
        self._source.release_entries()


class _Member(msgspec.Struct, array_like=True):
    until: float
    """The server's time at which its lease ends."""
    mask: str
    """A bit for each slot that it has, in hex."""

    @classmethod
    def having(cls, slots: Collection[int], until: float) -> "_Member":
        return cls(until, f"{sum(1 << slot for slot in slots):x}")


class _SlotLeases(_Leases):
    """A member of an ordered group.

    Each member changes only its own slots, and removes the members whose leases have ended. It
    takes free slots up to its share. It gives one up in two steps: it ends the slot's ownership,
    and keeps the slot until no handler or ACK of that ownership is left.
    """

    def __init__(self, source: LeasedSource) -> None:
        super().__init__(source)
        self._leaving: dict[int, Ownership] = {}
        self._others: dict[str, _Member] = {}
        self._others_when_idle: Mapping[str, _Member] | None = None
        self._lacks_slots = self._is_all_leased = False
        self._joined_at = time.monotonic()
        self._renew_at = self._poll_at = 0.0

    @property
    def expects_handover(self) -> bool:
        return self._lacks_slots and time.monotonic() < self._joined_at + _HANDOVER_SECONDS

    def note_take(self, *, has_delivered: bool) -> None:
        self._poll_at = time.monotonic() + _POLL_SECONDS
        if has_delivered:
            self._others_when_idle = None

    def poll(self) -> None:
        if time.monotonic() >= self._poll_at:
            self.hasten()

    def are_others_alive(self) -> bool:
        # A lease does not show that its holder is alive, but its renewal does.
        self.hasten()
        if self._others_when_idle is None:
            self._others_when_idle = self._members_in(self._source.read_group_lease())
            return False
        before, others = self._others_when_idle, self._others
        have_renewed = all(t not in before or others[t].until > before[t].until for t in others)
        return bool(others) and have_renewed and self._is_all_leased and not self._leaving

    def update(self) -> bool:
        if time.monotonic() >= self._update_at:
            for _ in range(_MAX_REPLACEMENT_TRIES):
                if (has_gained := self._try_to_update()) is not None:
                    return has_gained
        return False

    def release(self) -> None:
        me, is_in_use = self._subscription.owner, self._subscription.is_in_use
        # After a broker's error, handlers may still be running. Our next source takes those slots.
        kept = {slot for slot, each in (self.ownerships | self._leaving).items() if is_in_use(each)}
        for _ in range(_MAX_REPLACEMENT_TRIES):
            members = self._members_in(lease := self._source.read_group_lease())
            if not (member := members.get(me)):
                break
            members[me] = _Member.having(still := kept & _slots_of([member]), member.until)
            if not still:
                del members[me]
            if self._replace(lease, members):
                break
        self._source.release_entries()

    def _try_to_update(self) -> bool | None:
        """Return whether we have gained a slot, or None if another member has written meanwhile."""
        me, seconds, began = self._subscription.owner, self._subscription.lease, time.monotonic()
        lease = self._source.read_group_lease()
        stored = self._members_in(lease)
        members = {t: each for t, each in stored.items() if each.until > lease.now or t == me}
        recorded = _slots_of([members.setdefault(me, _Member.having((), 0))])
        owned = self.ownerships
        self._give_up([slot for slot in owned if owned[slot].is_over or slot not in recorded])
        if lease.holder and not lease.holder.startswith(_GENERATION_PREFIX):
            self._others, self._lacks_slots = {}, False
            self._update_at = self._poll_at = began + min(_POLL_SECONDS, seconds / 3)
            return False

        share = SLOTS // len(members) + ([*members].index(me) < SLOTS % len(members))
        # Busy slots go too, or a new member would get none of the work.
        self._give_up(_spread(owned, len(owned) - share))
        is_in_use = self._subscription.is_in_use
        self._leaving = {slot: each for slot, each in self._leaving.items() if is_in_use(each)}
        others = {token: each for token, each in members.items() if token != me}
        theirs = _slots_of(others.values())
        free = {*range(SLOTS)} - theirs - owned.keys() - self._leaving.keys()
        gained = _spread(free, share - len(owned))
        ours = {*owned, *self._leaving, *gained} - theirs

        is_changed = ours != recorded or members.keys() != stored.keys()
        generation = lease.holder
        if is_changed or gained or began >= self._renew_at:
            members[me] = _Member.having(ours, lease.now + seconds)
            if not (written := self._replace(lease, members, None if is_changed else generation)):
                return None
            for ownership in owned.values():
                ownership.extend(began + seconds)
            owned |= {slot: Ownership(self._source, began + seconds) for slot in gained}
            generation, self._renew_at = written.holder, began + seconds / 3

        self.generation, self._others = generation, others
        self._lacks_slots, self._is_all_leased = len(owned) < share, len(free) == len(gained)
        first_end = min((each.until for each in others.values()), default=math.inf)
        self._update_at = min(self._renew_at, began + first_end - lease.now)
        self._poll_at = began + _POLL_SECONDS
        if self._leaving or self._lacks_slots:
            self._update_at = min(self._update_at, time.monotonic() + _HANDOVER_POLL_SECONDS)
        return bool(gained)

    def _give_up(self, slots: Collection[int]) -> None:
        for slot in slots:
            self._leaving[slot] = self.ownerships.pop(slot)
            self._leaving[slot].end()

    def _replace(
        self, old: GroupLease, members: Mapping[str, _Member], generation: str | None = None
    ) -> GroupLease | None:
        """Write the members, under a new generation if none is given. Return what was written."""
        end = max((each.until for each in members.values()), default=old.now)
        new = GroupLease(None, "", old.now)
        if end > old.now:
            holder = generation or _GENERATION_PREFIX + new_token()
            new = GroupLease(holder, msgspec.json.encode(members).decode(), old.now)
        return new if self._source.replace_group_lease(old, new, end - old.now) else None

    @staticmethod
    def _members_in(lease: GroupLease) -> dict[str, _Member]:
        if not (lease.holder and lease.holder.startswith(_GENERATION_PREFIX)):
            return {}
        return msgspec.json.decode(lease.members, type=dict[str, _Member])


def _slots_of(members: Collection[_Member]) -> set[int]:
    mask = sum(int(member.mask, 16) for member in members)
    return {slot for slot in range(SLOTS) if mask >> slot & 1}


def _spread(slots: Collection[int], count: int) -> list[int]:
    """Return up to `count` of the slots, as far apart as can be."""
    ordered, count = sorted(slots), min(count, len(slots))
    return [ordered[(2 * at + 1) * len(ordered) // (2 * count)] for at in range(count)]
