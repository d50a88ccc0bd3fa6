"""A state machine's graph: which moves are legal, and which are sure repeats. No I/O."""

import enum
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from sqlalchemy import Column, Enum, Integer, String, TypeDecorator

from onceward.errors import ConfigurationError

Moves = Mapping[Any, Iterable[Any]]


class Graph:
    def __init__(self, column: Column[Any], moves: Moves, start: object) -> None:
        self._column = column
        if not isinstance(moves, Mapping):
            raise ConfigurationError("the moves must be a dict from each state to a list of states")
        self._next: dict[Any, list[Any]] = {}
        for source, targets in moves.items():
            if isinstance(targets, str | bytes | enum.Enum) or not isinstance(targets, Iterable):
                raise ConfigurationError(f"the moves from {source!r} must be a list of states")
            self._next.setdefault(self._checked(source), []).extend(map(self._checked, targets))
        for target in [target for targets in self._next.values() for target in targets]:
            self._next.setdefault(target, [])
        if not any(self._next.values()):
            raise ConfigurationError("a state machine needs at least one move")
        self._starts = self._natural_starts() if start is None else self._given_starts(start)

    def __contains__(self, state: object) -> bool:
        return isinstance(state, Hashable) and state in self._next

    def sources(self, target: Any) -> list[Any]:
        return [state for state, targets in self._next.items() if target in targets]

    def past(self, target: Any) -> list[Any]:
        """The target, and the states that a row can have reached only through it."""
        around = self._reach(self._starts, avoiding=target)
        return [state for state in self._next if state not in around]

    def stored(self, state: Any) -> Any:
        """The form that the column takes, whether a state is given as a member or as text."""
        kind = self._column.type
        if isinstance(kind, Enum) and kind.enum_class:
            has_aliases = len(kind.enums) > len(kind.enum_class)
            values = kind.enum_class.__members__.values() if has_aliases else kind.enum_class
            members = dict(zip(kind.enums, values, strict=False))
            return members.get(state, state) if type(state) is str else state
        if not isinstance(state, enum.Enum) or isinstance(kind, TypeDecorator):
            return state
        return state.name if isinstance(kind, Enum) and state.name in kind.enums else state.value

    def _checked(self, given: Any) -> Any:
        state, kind = self.stored(given), self._column.type
        if isinstance(kind, Enum):
            fits = state in list(kind.enum_class or kind.enums)
        elif isinstance(kind, String):
            fits = isinstance(state, str) and 0 < len(state) <= (kind.length or len(state))
        elif isinstance(kind, Integer):
            fits = isinstance(state, int)
        else:
            fits = state is not None and isinstance(state, Hashable)
        if not fits:
            raise ConfigurationError(f"the column {self._column} cannot hold the state {given!r}")
        return state

    def _natural_starts(self) -> list[Any]:
        """Those that nothing leads to. Of a cycle that nothing leads into, any may be the first."""
        reach = {state: self._reach([state]) for state in self._next}
        return [
            state
            for state in self._next
            if all(other in reach[state] for other in self._next if state in reach[other])
        ]

    def _given_starts(self, start: object) -> list[Any]:
        given = start if isinstance(start, list | tuple | set | frozenset) else [start]
        starts = list(map(self._checked, given))
        if strangers := [state for state in starts if state not in self._next]:
            raise ConfigurationError(f"the start state {strangers[0]!r} is not among the moves")
        reached = self._reach(starts)
        if islands := [state for state in self._next if state not in reached]:
            raise ConfigurationError(f"no move leads from the start to {islands[0]!r}")
        return starts

    def _reach(self, starts: Iterable[Any], avoiding: object = None) -> set[Any]:
        reached, waiting = set(), list(starts)
        while waiting:
            if (state := waiting.pop()) not in reached and state != avoiding:
                reached.add(state)
                waiting += self._next[state]
        return reached
