"""The life of a message's row in a group's inbox, in one table.

Before a handler runs, its row is marked in a commit of its own. The handler's transaction then
claims the row, which locks it, and finishes it. So a worker that finds another's old mark on an
unlocked row knows that a process died there. Many messages are marked together, so a death only
makes each of them a suspect. A suspect is marked again just before it runs, by itself, and the
deaths count as attempts of the one that then kills again.

On PostgreSQL a handler cannot commit by force, so a claim stores FINISH's state at once, which
saves a second write. A row counts as claimed there until its transaction ends.

A message with no row counts as open. The sweep deletes a row in any state once it has expired.
"""

from enum import Enum, StrEnum, auto
from typing import NamedTuple

from sqlalchemy import ColumnElement, and_

from onceward.messaging.tables import INBOX


class State(StrEnum):
    OPEN = "open"  # the message may run
    BATCHED = "batched"  # marked: a worker is running it, or is about to
    ALONE = "alone"  # marked: a worker is running it by itself
    CLAIMED = "claimed"  # in the handler's transaction; others see this only after a forced commit
    DONE = "done"  # its effect has committed, and duplicates are ignored
    DEAD = "dead"  # it is or was a dead letter, and duplicates are ignored


class Event(Enum):
    MARK_BATCH = auto()  # a worker is about to run it with others
    MARK_ALONE = auto()  # a worker is about to run it by itself
    PARK = auto()  # it is copied to the store, to wait there
    CLAIM = auto()  # the handler's transaction begins
    UNCLAIM = auto()  # the handler raised, and its writes are undone
    FINISH = auto()  # the handler returned, and its writes commit with this
    REOPEN = auto()  # it failed with attempts left, or did not run, or ran with no transaction
    GIVE_UP = auto()  # it becomes a dead letter
    RETRY = auto()  # an operator gives its dead letter new attempts
    DROP = auto()  # an operator deletes its dead letter, which also calls off a retry


class Transition(NamedTuple):
    sources: tuple[State, ...]
    target: State


MARKED = (State.BATCHED, State.ALONE)
_UNSETTLED = (State.OPEN, *MARKED, State.CLAIMED)

TRANSITIONS = {
    Event.MARK_BATCH: Transition(_UNSETTLED, State.BATCHED),
    Event.MARK_ALONE: Transition(MARKED, State.ALONE),
    Event.PARK: Transition((State.OPEN, *MARKED), State.OPEN),
    Event.CLAIM: Transition(MARKED, State.CLAIMED),
    Event.UNCLAIM: Transition((State.CLAIMED,), State.BATCHED),
    Event.FINISH: Transition((State.CLAIMED,), State.DONE),
    Event.REOPEN: Transition(_UNSETTLED, State.OPEN),
    Event.GIVE_UP: Transition(_UNSETTLED, State.DEAD),
    Event.RETRY: Transition((State.DEAD,), State.OPEN),
    Event.DROP: Transition((*_UNSETTLED, State.DEAD), State.DEAD),
}


def permits(event: Event, state: str) -> bool:
    return state in TRANSITIONS[event].sources


def rows_permitting(event: Event) -> ColumnElement[bool]:
    """Return `permits` as a SQL condition."""
    return and_(*(INBOX.c.state != state.value for state in State if not permits(event, state)))


def state_after(event: Event) -> str:
    """Return the state to store, as a plain string, which every driver can send."""
    return TRANSITIONS[event].target.value
