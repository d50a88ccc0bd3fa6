"""The states of a staged rollout, and every move between them. Nothing here does I/O.

A stage gives the version to a share of the nodes. Once they have all applied it, the stage bakes:
they must stay online and healthy for a while. Then the next stage begins, or after the last one the
version is released to every node. A failure in any stage takes the version back from all of them.
"""

import enum

import msgspec

from onceward.errors import IllegalTransition


class State(enum.StrEnum):
    APPLYING = "applying"
    BAKING = "baking"
    DONE = "done"
    ROLLED_BACK = "rolled back"


class Event(enum.Enum):
    APPLIED = enum.auto()
    """Every node of the stage runs the version, and has passed its first health check."""
    WIDENED = enum.auto()
    """The stage has baked, and the next one adds nodes."""
    RELEASED = enum.auto()
    """The last stage has baked, or an operator has promoted the version."""
    WITHDRAWN = enum.auto()
    """A node has failed, or an operator has rolled the version back."""


TRANSITIONS = {
    (State.APPLYING, Event.APPLIED): State.BAKING,
    (State.APPLYING, Event.RELEASED): State.DONE,
    (State.APPLYING, Event.WITHDRAWN): State.ROLLED_BACK,
    (State.BAKING, Event.WIDENED): State.APPLYING,
    (State.BAKING, Event.RELEASED): State.DONE,
    (State.BAKING, Event.WITHDRAWN): State.ROLLED_BACK,
}


class Stages(msgspec.Struct, frozen=True):
    """How far a version's staged rollout has come. Times are by the database's clock."""

    version: int
    where: str
    shares: tuple[float, ...]
    bake: float
    since: float
    """When it entered its state."""
    index: int = 0
    state: State = State.APPLYING
    reason: str | None = None
    """Why it was rolled back."""

    @property
    def is_running(self) -> bool:
        return self.state in (State.APPLYING, State.BAKING)

    @property
    def due_at(self) -> float:
        """The earliest time at which it can leave its state, unless it fails."""
        return self.since + (self.bake if self.state is State.BAKING else 0)

    def after(self, event: Event, at: float, **changes: object) -> "Stages":
        if not (state := TRANSITIONS.get((self.state, event))):
            raise IllegalTransition(f"the rollout of version {self.version} is {self.state}")
        return msgspec.structs.replace(self, state=state, since=at, **changes)
