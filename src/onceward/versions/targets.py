"""A user's Table or mapped class, behind one face."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from sqlalchemy import (
    Column,
    ColumnElement,
    Date,
    DateTime,
    Enum,
    Integer,
    Numeric,
    String,
    Table,
    Time,
    TypeDecorator,
    UniqueConstraint,
    inspect,
)
from sqlalchemy.orm import Mapper
from sqlalchemy.types import NullType, TypeEngine

from onceward.errors import ConfigurationError, InvalidValue

Values = Mapping[str, Any]


class Part:
    """One table of a target. `columns` are by the names that the user writes."""

    def __init__(self, table: Table, columns: dict[str, Column[Any]]) -> None:
        self.table = table
        self.columns = columns

    def take(self, values: Values) -> dict[str, Any]:
        """Those that belong here, by the keys of the table's columns."""
        columns = self.columns
        return {columns[name].key: value for name, value in values.items() if name in columns}


class Target:
    """It has several parts only for a class with joined-table inheritance, the base first."""

    def __init__(self, given: object) -> None:
        found: Any = inspect(given, raiseerr=False) if isinstance(given, type) else given
        self.mapper: Mapper[Any] | None = found if isinstance(found, Mapper) else None
        tables = _tables_of(self.mapper) if self.mapper else [found]
        if not all(isinstance(table, Table) for table in tables):
            what = given.__name__ if isinstance(given, type) else type(given).__name__
            raise ConfigurationError(
                f"give a SQLAlchemy Table or a class mapped to one, not {what}"
            )
        self.name: str = self.mapper.class_.__name__ if self.mapper else found.name
        self.source = self.mapper.persist_selectable if self.mapper else found
        self.key_columns: list[Any] = list(
            self.mapper.primary_key if self.mapper else found.primary_key
        )
        self.parts = [Part(table, self._columns_in(table)) for table in tables]
        self.columns = {n: c for part in reversed(self.parts) for n, c in part.columns.items()}
        self._names: dict[Any, str] = {
            column: name for part in self.parts for name, column in part.columns.items()
        }
        self.key = [self._names[column] for column in self.key_columns]
        self._unique = [frozenset(self.key)] * bool(self.key) + [
            frozenset(self._names.get(column, "") for column in columns)
            for table in tables
            for columns in _unique_keys(table)
        ]
        self.fixed = {*self.key, *(n for n, c in self.columns.items() if c.computed or c.identity)}
        self._texts = {
            name
            for name, column in self.columns.items()
            if isinstance(column.type, String) and not isinstance(column.type, Enum)
        }
        counter = self.mapper.version_id_col if self.mapper else None
        self.counter = None if counter is None else self._names.get(counter)
        # The default version. A `version` that is text or part of the key means something else.
        named = None if "version" in self.fixed else self.columns.get("version")
        self.version = self.counter or (
            "version" if named is not None and holds_numbers(named) else None
        )

    def name_of(self, column: Column[Any]) -> str:
        return self._names[column]

    def check(self, values: Values, what: str = "values") -> None:
        if type(values) is not dict and not isinstance(values, Mapping):  # the first is faster
            raise InvalidValue(f"{what} must be a dict by column, not {type(values).__name__}")
        if not values.keys() <= self.columns.keys():
            stranger = next(name for name in values if name not in self.columns)
            raise InvalidValue(
                f"{self.name} has no column {stranger!r}: it has {', '.join(self.columns)}"
            )

    def check_where(self, where: Values) -> None:
        self.check(where, "the row's key")
        if not where:
            raise InvalidValue(f"say which row of {self.name} is meant, as in {{'id': 1}}")
        for name, value in where.items():
            # MySQL would compare the column as a number, and take '07' for 7.
            if value is None or (name in self._texts and not isinstance(value, str)):
                raise InvalidValue(f"{type(value).__name__} is no key for {self.name}.{name}")

    def key_in(self, part: Part) -> list[str]:
        """The names of that table's primary key."""
        return (
            self.key if part is self.parts[0] else list(map(self.name_of, part.table.primary_key))
        )

    def is_one_row(self, names: Iterable[str]) -> bool:
        return any(key.issubset(names) for key in self._unique)

    def for_new_row(self, values: Values) -> Values:
        """With what the ORM would add: the class's discriminator, and its first version."""
        mapper, added = self.mapper, {}
        if not mapper:
            return values
        if mapper.polymorphic_identity is not None and mapper.polymorphic_on in self._names:
            added[self._names[mapper.polymorphic_on]] = mapper.polymorphic_identity
        if self.counter and callable(mapper.version_id_generator):
            added[self.counter] = mapper.version_id_generator(None)
        return added | dict(values)

    def of_this_class(self) -> list[ColumnElement[bool]]:
        """Where a table holds several classes, the condition for this one's rows."""
        mapper = self.mapper
        if not (mapper and mapper.inherits and mapper.polymorphic_on is not None):
            return []
        kinds = [each.polymorphic_identity for each in mapper.self_and_descendants]
        return [mapper.polymorphic_on.in_(kinds)]

    def version_column(self, name: str) -> Column[Any]:
        if name not in self.columns:
            raise ConfigurationError(
                f"{self.name} has no column {name!r}: add an integer one, or name it in version="
            )
        kind = plain_type(self.columns[name])
        if isinstance(kind, DateTime | Date | Time):
            raise ConfigurationError(
                f"{self.name}.{name} is a timestamp, which cannot be a version: two writes can "
                "fall in one tick, and clocks go back, so an update would be lost. Use an integer"
            )
        return self.columns[name]

    def counting_column(self, name: str) -> Column[Any]:
        column = self.version_column(name)
        if not holds_numbers(column):
            raise ConfigurationError(f"{self.name}.{name} must be an integer to be a version")
        return column

    def _columns_in(self, table: Table) -> dict[str, Column[Any]]:
        if not self.mapper:
            return {column.key: column for column in table.columns}
        return {
            attribute.key: column
            for attribute in self.mapper.column_attrs
            for column in attribute.columns
            if isinstance(column, Column) and column.table is table
        }


@functools.lru_cache(maxsize=1024)
def _cached(given: Any, columns: int) -> Target:
    return Target(given)


def target_of(given: object) -> Target:
    if isinstance(given, Table):
        return _cached(given, len(given.c))
    return _cached(given, 0) if isinstance(given, type) else Target(given)


def plain_type(column: Column[Any]) -> TypeEngine[Any]:
    kind = column.type
    while isinstance(kind, TypeDecorator):
        kind = kind.impl_instance
    return kind


def holds_numbers(column: Column[Any]) -> bool:
    return isinstance(plain_type(column), Integer | Numeric | NullType)


def is_expression(value: object) -> bool:
    return hasattr(value, "__clause_element__") or hasattr(value, "_generate_cache_key")


def _tables_of(mapper: Mapper[Any]) -> list[Any]:
    if mapper.concrete:
        return [mapper.local_table]
    return list(dict.fromkeys(each.local_table for each in reversed([*mapper.iterate_to_root()])))


def _unique_keys(table: Table) -> list[list[Column[Any]]]:
    constraints = [each for each in table.constraints if isinstance(each, UniqueConstraint)]
    # A partial index has a `where` among its options, and is unique for only some rows.
    indexes = [each for each in table.indexes if each.unique and not each.dialect_kwargs]
    indexes = [each for each in indexes if all(isinstance(x, Column) for x in each.expressions)]
    keys: list[Any] = [*constraints, *indexes]
    return [list(each.columns) for each in keys if len(each.columns)]
