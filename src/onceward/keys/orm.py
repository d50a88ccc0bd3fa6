"""Results that are SQLAlchemy's rows or mapped objects. Import this only once one turns up."""

import functools
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapper, Session, make_transient_to_detached
from sqlalchemy.orm.attributes import set_committed_value
from sqlalchemy.orm.collections import collection_adapter

from onceward.storage.sql import internals

DatabaseError = sa.exc.DBAPIError
_row_maker = functools.lru_cache(maxsize=256)(internals.row_maker)


def columns_of(value: Any) -> tuple[str, list[str], list[Any]] | None:
    """Return a row's tag, its columns' names and its values, or None for anything else."""
    if isinstance(value, sa.RowMapping):
        return "RowMapping", list(map(str, value.keys())), list(value.values())
    if isinstance(value, sa.Row):
        return "Row", list(map(str, value._fields)), list(value)
    return None


def rebuild_row(tag: str, names: list[str], values: list[Any]) -> Any:
    row = _row_maker(tuple(names))(values)
    return row if tag == "Row" else row._mapping


def is_mapped(kind: type) -> bool:
    return isinstance(sa.inspect(kind, raiseerr=False), Mapper)


def identity_of(value: Any, session: Session | None) -> tuple[Any, bool]:
    """Return its primary key if it has a row, and whether that row is in this session."""
    state = sa.inspect(value)
    return state.identity, state.persistent and state.session is session


def attributes_of(value: Any, session: Session | None) -> dict[str, Any]:
    """Return the columns and the relationships that are loaded."""
    state = sa.inspect(value)
    mapper = state.mapper
    if state.persistent and state.session is not session and not state.async_session:
        # Its commit expired these, and a replay will have no session to load them with.
        with state.session.no_autoflush:
            for name in state.expired_attributes.intersection(mapper.column_attrs.keys()):
                getattr(value, name)
    keys = (mapper.get_property_by_column(column).key for column in mapper.primary_key)
    attributes = dict(zip(keys, state.identity or (), strict=False))
    for name, part in state.dict.items():
        if name in mapper.column_attrs:
            attributes[name] = part
        elif name in mapper.relationships:
            is_many = mapper.relationships[name].uselist
            attributes[name] = list(collection_adapter(part)) if is_many else part
    return attributes


def blank(kind: type) -> Any:
    """Make an object as the ORM does for a row, without its constructor."""
    mapper: Any = sa.inspect(kind)
    mapper.registry.configure()
    return mapper.class_manager.new_instance()


def fill(value: Any, attributes: dict[str, Any], *, has_row: bool) -> None:
    """Give a blank object its attributes, without validators or events."""
    mapper = sa.inspect(value).mapper
    for name, part in attributes.items():
        if name in mapper.column_attrs or name in mapper.relationships:
            set_committed_value(value, name, part)
    if has_row:
        make_transient_to_detached(value)


def load_attributes(value: Any, names: list[str], session: Session) -> None:
    """Load what the first caller found loaded, as an async caller cannot load it lazily."""
    if unloaded := sa.inspect(value).unloaded.intersection(names):
        session.refresh(value, unloaded)
