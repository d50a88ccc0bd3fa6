"""Stores and finds any text exactly, whatever the connection's charset or the database's encoding.

Text travels as UTF-8 bytes, so the connection's charset never applies. What a database may be
unable to hold is stored in ASCII escapes, behind a control character that no other text starts
with. That is text with a control character or a lone surrogate, and any but ASCII in a PostgreSQL
database whose encoding is not UTF8.
"""

import functools
import hashlib
import re
from collections.abc import Iterable
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Dialect,
    LargeBinary,
    Text,
    TypeDecorator,
    cast,
    false,
    func,
    literal,
    literal_column,
    or_,
    select,
    type_coerce,
)

from onceward.storage.sql.columns import BLOB, blob_in
from onceward.storage.sql.dialects import family

_MARKER = "\x1f"
_NEVER_PLAIN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# A topic's column holds this many characters, which its escapes may exceed.
_MAX_NAME_CHARS = 255
# SQL_ASCII holds any bytes, and converting them would fail on those that are not UTF-8.
_READ_ENCODING: ColumnElement[str] = literal_column(
    "CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END"
)


class TextWriter:
    """Prepares text for one connection. It asks for the database's encoding at most once."""

    def __init__(self, db: Connection) -> None:
        self._db = db

    def stored(self, text: str) -> str:
        """Return what the column will hold. Only a Unicode connection can send this as it is."""
        is_plain = not _NEVER_PLAIN.search(text) and (text.isascii() or self._holds_unicode)
        return text if is_plain else _MARKER + _escaped(text)

    def value(self, text: str) -> object:
        """Return the text as a value for an INSERT or an UPDATE."""
        return self.unescaped(self.stored(text))

    def unescaped(self, text: str) -> object:
        """Return a value that is the text itself, and that a database may refuse."""
        name = family(self._db.dialect)
        if text.isascii() or name == "sqlite" or not self._holds_unicode:
            return text
        sent = literal(text.encode(), BLOB)
        # Our MySQL columns are utf8mb4, and take bytes as that.
        return func.convert_from(sent, literal_column("'UTF8'")) if name == "postgresql" else sent

    def fitted(self, name: str) -> str:
        """Return a topic's name, or its abbreviation if the name's escapes are too long."""
        return name if len(self.stored(name)) <= _MAX_NAME_CHARS else abbreviation(name)

    @functools.cached_property
    def _holds_unicode(self) -> bool:
        return holds_unicode(self._db)


def holds_unicode(db: Connection) -> bool:
    return db.dialect.name != "postgresql" or (
        db.scalar(select(func.getdatabaseencoding())) == "UTF8"
    )


def abbreviation(name: str) -> str:
    return f"{name[:20]}...{hashlib.sha256(_escaped(name).encode()).hexdigest()[:32]}"


def restored(stored: str) -> str:
    """Return the text that `TextWriter.stored` was given."""
    if not stored.startswith(_MARKER):
        return stored
    return stored[1:].encode().decode("unicode_escape", "backslashreplace")


def read(db: Connection, column: ColumnElement[Any]) -> ColumnElement[str]:
    """Return the expression that selects a column's text, under the column's name."""
    return type_coerce(as_utf8(family(db.dialect), column), _Restored()).label(column.key)


def is_one_of(db: Connection, column: ColumnElement[Any], texts: Iterable[str]) -> Any:
    """Return the condition that a column holds one of these texts, in whichever form."""
    wanted = {*texts}
    wanted |= {abbreviation(text) for text in wanted if len(_escaped(text)) >= _MAX_NAME_CHARS}
    forms = [_MARKER + _escaped(text) for text in wanted]
    forms += (text for text in wanted if not _NEVER_PLAIN.search(text))
    if db.dialect.name == "sqlite":
        return column.in_(forms)
    return blob_in(
        type_coerce(as_utf8(family(db.dialect), column), BLOB), [form.encode() for form in forms]
    )


def may_contain(db: Connection, column: ColumnElement[Any], parts: Iterable[str]) -> Any:
    """Return a condition for a column that has one of these. It also matches inside an escape."""
    forms = {form for part in parts for form in (part, _escaped(part))}
    name, whole = family(db.dialect), as_utf8(family(db.dialect), column)
    position = func.pg_catalog.position if name == "postgresql" else func.instr
    found = (
        column.contains(form, autoescape=True)
        if name == "sqlite"
        else position(whole, literal(form.encode(), BLOB)) > 0
        for form in forms
        if not _NEVER_PLAIN.search(form)
    )
    return or_(false(), *found)


def as_utf8(name: str, column: ColumnElement[Any]) -> ColumnElement[Any]:
    """Return a column as UTF-8 bytes on this family of database, or as text on SQLite."""
    if name == "sqlite":  # whose connections have no charset
        return column
    if name == "mysql":
        return cast(column, LargeBinary)
    return func.convert_to(column, _READ_ENCODING, type_=LargeBinary)


def _escaped(text: str) -> str:
    return text.encode("unicode_escape").decode()


class _Restored(TypeDecorator[str]):
    impl = Text
    cache_ok = True

    def result_processor(self, dialect: Dialect, coltype: Any) -> Any:
        def restore(value: str | bytes | memoryview | None) -> str | None:
            if value is None or isinstance(value, str):
                return value and restored(value)
            return restored(bytes(value).decode(errors="backslashreplace"))

        return restore
