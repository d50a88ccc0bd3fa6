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
from onceward.storage import engines
from onceward.versions import borrowed, rows, stamps
from onceward.versions.graphs import Graph, Moves
from onceward.versions.targets import Values, target_of

_MOST_TRIES = 3


class Machine:
    def __init__(
        self,
        column: Column[Any] | QueryableAttribute[Any],
        moves: Moves,
        *,
        start: object = None,
        version: str | None = None,
    ) -> None:
        """`moves` gives each state the states that may follow it.

        `start` names the states that rows are made in, where the moves do not show it.
        `version` is a column to add 1 to with each move: a class's `version_id_col`, if it has one.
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
        if version:
            stamps.check(target, version)
        self._version = version or target.counter
        if self._version and self._version not in self._part.columns:
            raise ConfigurationError(f"{self._name} and {self._version} must be in one table")
        self._statements = functools.lru_cache(maxsize=256)(self._build)

    def _advance(
        self, db: Session | Connection, where: Values, to: Any, values: Values | None
    ) -> bool:
        target, state, values = self._target, self._graph.stored(to), values or {}
        target.check_where(where)
        target.check(values)
        if state not in self._graph:
            raise IllegalTransition(f"{to!r} is not a state of {target.name}.{self._name}")
        if self._name in values:
            raise InvalidValue(f"values cannot set {self._name}, which the move sets")
        if not {*where, *values} <= self._part.columns.keys():
            raise InvalidValue(f"one UPDATE can use only the columns of {self._part.table.name}")
        written = {**values, self._name: state}
        stamp = stamps.next_in_sql(target, self._version) if self._version else {}
        connection, row = borrowed.connection_of(db, target), self._part.take(stamp | written)
        moving, judging, is_one_row = self._statements(tuple(where), state)
        if not is_one_row:  # before the write, which could not be taken back
            rows.one(connection, target, judging, where)
        for _ in range(_MOST_TRIES):
            if rows.write(connection, moving, rows.bound(where), row):
                borrowed.refresh(db, target, where, stamp | written)
                return True
            current, can_move, is_past = self._judge(connection, judging, where)
            if can_move:  # it has moved since our UPDATE, and is now locked
                continue
            if is_past:
                return False
            raise IllegalTransition(f"{target.name} cannot go from {current!r} to {_shown(to)!r}")
        raise VersionConflict(
            f"this transaction cannot move the row of {target.name}, which is newer than its "
            "snapshot, or kept by a trigger or a policy: try again in a new transaction"
        )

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
            translation = connection.get_execution_options().get("schema_translate_map")
            with (
                contextlib.suppress(exc.ProgrammingError),  # the table is not committed yet
                engines.spare_connection(connection.engine) as spare,
            ):
                spare.execution_options(schema_translate_map=translation)
                return rows.one(spare, self._target, peek, where)
            raise

    def _build(self, names: tuple[str, ...], state: Any) -> tuple[Update, Select[Any], bool]:
        target, column = self._target, self._column
        can_move, is_past = (
            column.in_([_constant(column, each) for each in states])
            for states in (self._graph.sources(state), self._graph.past(state))
        )
        matching = rows.matching(target, names, self._part)
        facts = type_coerce(column, NullType()), can_move.label("moves"), is_past.label("past")
        return (
            self._part.table.update().where(*matching, can_move),
            rows.selecting(target, names, *facts, locking=True),
            target.is_one_row(names),
        )


def _constant(column: Column[Any], state: Any) -> Any:
    """A list of plain values would be expanded anew for each execution."""
    return type_coerce(state, column.type)


def _shown(state: Any) -> Any:
    return getattr(state, "name", state)
