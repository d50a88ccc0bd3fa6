"""The ways in which a store may forget a write, and which of them a caller accepts."""

import enum


class Risk(enum.Enum):
    EVICTION = enum.auto()  # it drops keys when its memory is full
    HIDDEN_POLICY = enum.auto()  # it does not say whether it does
    RESTART = enum.auto()  # it has neither an append-only file nor a replica
    UNCHECKED = enum.auto()  # it has not been asked yet, which no caller accepts


Risks = frozenset[Risk]

NONE: Risks = frozenset()
# Locks and ids accept these, since they stay correct if the store forgets everything at once.
FORGETTING = frozenset({Risk.HIDDEN_POLICY, Risk.RESTART})
_EVICTION = frozenset({Risk.EVICTION, Risk.HIDDEN_POLICY})
ANY = _EVICTION | FORGETTING


def accepted(*, allow_loss: bool, allow_eviction: bool = False) -> Risks:
    """Return the risks that a user's options accept."""
    if allow_loss:
        return ANY
    return _EVICTION if allow_eviction else NONE
