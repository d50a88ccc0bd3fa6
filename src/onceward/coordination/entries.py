"""The life of a key in a stock, in one table that every store applies."""

import enum
from typing import NamedTuple

import msgspec

from onceward.errors import IllegalTransition, KeyReused, NotFound, ReservationLapsed
from onceward.keys.identity import readable


class State(enum.StrEnum):
    ABSENT = "absent"
    ADDED = "added"
    RESERVED = "reserved"
    CONFIRMED = "confirmed"
    CANCELLED = "cancelled"
    LAPSED = "lapsed"


class Event(enum.StrEnum):
    ADD = "add"
    RESERVE = "reserve"
    CONFIRM = "confirm"
    CANCEL = "cancel"
    LAPSE = "lapse"


# The new state, and what each unit does to the stock. A move that would take it below zero is not
# made. Anything that is not here changes nothing, which makes each event safe to repeat.
MOVES = {
    (State.ABSENT, Event.ADD): (State.ADDED, +1),
    (State.ABSENT, Event.RESERVE): (State.RESERVED, -1),
    (State.ABSENT, Event.CANCEL): (State.CANCELLED, 0),  # it has overtaken its reserve
    (State.RESERVED, Event.CONFIRM): (State.CONFIRMED, 0),
    (State.RESERVED, Event.CANCEL): (State.CANCELLED, +1),
    (State.RESERVED, Event.LAPSE): (State.LAPSED, +1),
}


class StockCommand(msgspec.Struct, gc=False):
    event: Event
    key: bytes  # one letter first, which keeps deliveries apart from reservations
    quantity: int = 0
    lapse: float = 0.0  # 0 is never


class Entry(NamedTuple):
    state: State
    quantity: int  # 0 if no reserve has come


class Reservation(NamedTuple):
    key: str | bytes
    """Bytes only if it is not text."""
    quantity: int
    state: str
    """One of reserved, confirmed, cancelled and lapsed."""


def judge(command: StockCommand, entry: Entry, stock: str) -> bool:
    """Whether the entry holds stock. Raises if the command could not have its way."""
    event, (state, quantity) = command.event, entry

    def what() -> str:
        return f"the key {readable(command.key[1:])!r} of the stock {stock!r}"

    if command.quantity and quantity and command.quantity != quantity:
        raise KeyReused(f"{what()} was first used for {quantity}, not {command.quantity}")
    if event is Event.CONFIRM and state is State.ABSENT:
        raise NotFound(f"{what()} has reserved nothing")
    if event is Event.CONFIRM and state is State.LAPSED:
        raise ReservationLapsed(f"{what()} has lapsed, and its stock was put back on sale")
    if (event, state) in ((Event.CONFIRM, State.CANCELLED), (Event.CANCEL, State.CONFIRMED)):
        raise IllegalTransition(f"{what()} is {state} already")
    return state in (State.RESERVED, State.CONFIRMED)
