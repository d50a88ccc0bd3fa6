"""Moving a row from state to state with one conditional UPDATE."""

import contextlib
import functools
from typing import Any

from sqlalchemy import Column, Connection, Select, Table, Update, exc, type_coerce
from sqlalchemy.orm import QueryableAttribute, Session
from sqlalchemy.types import NullType

from onceward.errors import (
    ConfigurationError,
    IllegalTransition,
    InvalidValue,
    NotFound,
    VersionConflict,
)
from onceward.versions import borrowed, catalog, rows, stamps
from onceward.versions.graphs import Graph, Moves
from onceward.versions.mirrors import Mirror
from onceward.versions.stamps import VersionOption
from onceward.versions.targets import Values, target_of

_MAX_TRIES = 3


class Machine:
    def __init__(
        self,
        column: Column[Any] | QueryableAttribute[Any],
        moves: Moves,
        *,
        start: object = None,
        version: VersionOption = None,
    ) -> None:
        """`moves` gives each state the states that may follow it.

        `start` names the states that rows are made in, where the moves do not show it.
        `version` is the column that each move raises: by default the one that `update_versioned`
        reads, if the table has it. False raises none.
        """
        if isinstance(column, QueryableAttribute):
            self._target = target = target_of(column.class_)
        elif isinstance(column, Column) and isinstance(column.table, Table):
            self._target = target = target_of(column.table)
        else:
            raise ConfigurationError("give the state's column, as orders.c.status or Order.status")
        self._name = column.key
        if self._name not in target.columns:
            raise ConfigurationError(f"{target.name}.{self._name} is not a column")
        self._column = target.columns[self._name]
        self._part = next(part for part in target.parts if self._name in part.columns)
        self._graph = Graph(self._column, moves, start)
        self._version, self._counted = version, self._counted_with(version)
        self._statements = functools.lru_cache(maxsize=256)(self._build)

    def _counted_with(self, version: VersionOption) -> tuple[str, ...]:
        stamps.check_option(version)
        if version is False:
            return ()
        if version:
            stamps.check(self._target, version)
        target = self._target
        names = stamps.counted(target, version or target.version, target.counter)
        return tuple(name for name in names if name != self._name)

    def _advance(
        self,
        db: Session | Connection,
        where: Values,
        to: Any,
        values: Values | None,
        version: VersionOption,
    ) -> bool:
        target, state, values = self._target, self._graph.stored(to), values or {}
        target.check_where(where)
        target.check(values)
        if state not in self._graph:
            raise IllegalTransition(f"{to!r} is not a state of {target.name}.{self._name}")
        if self._name in values:
            raise InvalidValue(f"values cannot set {self._name}, which the move sets")
        if not values.keys() <= self._part.columns.keys():
            raise InvalidValue(f"one UPDATE can set only the columns of {self._part.table.name}")
        counted = self._counted if version is None else self._counted_with(version)
        connection = borrowed.connection_of(db, target)
        moving, judging, is_exact = self._statements(tuple(where), state, counted)
        if not is_exact:  # before the write, which could not be taken back
            found = self._judge(connection, judging, where)[3:]
            where = dict(zip(target.key_in(self._part), found, strict=True)) or where
            moving, judging, _ = self._statements(tuple(where), state, counted)
        mirror = Mirror(db, connection, target, where)
        written = {**values, self._name: state}
        if (self._version if version is None else version) is not False:
            written |= stamps.generated(connection, target, where, written)
        for name in values.keys() & counted:
            written[name] = stamps.one_more(target.columns[name], values[name])
        for _ in range(_MAX_TRIES):
            if self._move(connection, moving, where, written, counted):
                mirror.refresh([*written, *counted])
                return True
            current, can_move, is_past, *_ = self._judge(connection, judging, where)
            if can_move:  # it has moved since our UPDATE, and is now locked
                continue
            if is_past:
                return False
            raise IllegalTransition(f"{target.name} cannot go from {current!r} to {_shown(to)!r}")
        raise VersionConflict(
            f"this transaction cannot move the row of {target.name}, which is newer than its "
            "snapshot, or kept by a trigger or a policy: try again in a new transaction"
        )

    def _move(
        self,
        connection: Connection,
        moving: Update,
        where: Values,
        written: Values,
        counted: tuple[str, ...],
    ) -> bool:
        target, part = self._target, self._part
        if part.columns.keys() >= {*written, *counted}:
            return (
                rows.execute(connection, moving, part.take(written), rows.bound(where)).rowcount > 0
            )
        # With joined-table inheritance, the version is in another table. The row is locked by now.
        with borrowed.savepoint(connection, target):
            if not rows.execute(connection, moving, part.take(written), rows.bound(where)).rowcount:
                return False
            versions = {name: stamps.one_more(target.columns[name]) for name in counted} | {
                name: value for name, value in written.items() if name not in part.columns
            }
            for other in target.parts:
                if other is not part and (row := other.take(versions)):
                    names = tuple(target.key_in(other))
                    found = rows.first(connection, target, where, names, locking=True)
                    update = other.table.update().where(*rows.matching(target, names, other))
                    rows.execute(
                        connection, update, row, rows.bound(dict(zip(names, found, strict=True)))
                    )
        return True

    def _judge(self, connection: Connection, judging: Select[Any], where: Values) -> Any:
        """A locking read sees the current row, or else makes the database abort."""
        try:
            return rows.one(connection, self._target, judging, where)
        except NotFound:
            if not borrowed.has_snapshot(connection):
                raise
            # Except on PostgreSQL, for a row that was inserted after the snapshot. One that this
            # transaction has deleted is locked, and so skipped.
            peek = judging.with_for_update(read=True, key_share=True, skip_locked=True)
            with (
                contextlib.suppress(exc.DBAPIError),  # this transaction has made or locked it
                catalog.past_the_snapshot(connection, self._part.table) as spare,
            ):
                if spare:
                    return rows.one(spare, self._target, peek, where)
            raise

    def _build(
        self, names: tuple[str, ...], state: Any, counted: tuple[str, ...]
    ) -> tuple[Update, Select[Any], bool]:
        target, column = self._target, self._column
        can_move, is_past = (
            column.in_([_constant(column, each) for each in states])
            for states in (self._graph.sources(state), self._graph.past(state))
        )
        facts = type_coerce(column, NullType()), can_move.label("moves"), is_past.label("past")
        key = [self._part.columns[name].label(None) for name in target.key_in(self._part)]
        is_exact = target.is_one_row(names) and len(target.parts) == 1
        raised = self._part.take({name: stamps.one_more(target.columns[name]) for name in counted})
        moving = self._part.table.update().where(can_move).values(raised)
        if self._part.columns.keys() >= set(names):
            moving = moving.where(*rows.matching(target, names, self._part))
        return moving, rows.selecting(target, names, *facts, *key, locking=True), is_exact


def _constant(column: Column[Any], state: Any) -> Any:
    """A list of plain values would be expanded anew for each execution."""
    return type_coerce(state, column.type)


def _shown(state: Any) -> Any:
    return getattr(state, "name", state)
