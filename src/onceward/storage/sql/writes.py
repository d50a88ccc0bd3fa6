"""Telling from SQL statements whether they write, and which database they go to."""

import os
import re
from contextvars import ContextVar
from typing import NamedTuple, Protocol

_COMMENTS_AND_STRINGS = re.compile(r"--[^\n]*|/\*.*?\*/|'[^']*'", re.DOTALL)
_WRITE = re.compile(
    r"(?:^|;)[\s(]*(?:insert|update|delete|merge|replace|call|do|truncate|create|alter|drop)\b"
    r"|^\s*with\b.*[()]\s*(?:insert\s+into|update|delete\s+from|merge\s+into)\s",
    re.IGNORECASE | re.DOTALL,
)
# Besides, these may write: above all a SELECT that is nothing but a call of a user's function.
_MAY_WRITE = re.compile(
    r"\s*(?:(?:copy|load|notify|execute|refresh)\b|select\s+(?:\*\s+from\s+)?"
    r"(?!(?:count|sum|min|max|avg|exists|coalesce|cast|distinct|now|lower|upper|version"
    r"|set_config|current_\w+|pg_\w*advisory\w+)\b)[\w.\"`]+\s*\()",
    re.IGNORECASE,
)
# For other statements, some drivers count no rows although some were written.
_COUNTS_ITS_ROWS = re.compile(r"\s*(?:update|delete)\b(?!.*(?:\breturning\b|;))", re.I | re.DOTALL)
SAVEPOINT = re.compile(r"\s*(?:(release|rollback)\s+(?:to\s+)?)?savepoint\s+(\S+)", re.IGNORECASE)
_DEFAULT_PORTS = {"postgresql": 5432, "mysql": 3306}

# The attribute of a SQLAlchemy Connection that holds its `WriteTracker`, if it has one.
TRACKER = "onceward_writes"


class Address(NamedTuple):
    """A database. Two ways to spell the same one give equal addresses."""

    family: str
    host: str
    port: int | None
    name: str

    @classmethod
    def of(cls, family: str, host: str | None, port: int | str | None, name: object) -> "Address":
        if family == "sqlite":
            return cls(family, "", None, os.path.realpath(str(name)))
        is_local = not host or host in ("127.0.0.1", "::1") or host.startswith("/")
        number = int(port) if port else _DEFAULT_PORTS.get(family)
        return cls(family, "localhost" if is_local else str(host).lower(), number, str(name))


class Writer(Protocol):
    """A guarded transaction."""

    address: Address
    is_open: bool


writers: ContextVar[tuple[Writer, ...]] = ContextVar("onceward_guards", default=())
"""Those that the running code is inside, from the outermost on."""


def holds_sqlite_write_lock(file: str) -> bool:
    return any(each.is_open and each.address.name == file for each in writers.get())


def is_write(statement: str) -> bool:
    return bool(_WRITE.search(_COMMENTS_AND_STRINGS.sub(" ", statement)))


def may_write(statement: str) -> bool:
    return bool(_MAY_WRITE.match(statement)) or is_write(statement)


class WriteTracker:
    """Follows the statements of one transaction, and the savepoints that undo them."""

    __slots__ = ("_savepoints", "has_written", "may_have_written")

    def __init__(self) -> None:
        self.has_written = self.may_have_written = False
        self._savepoints: dict[str, tuple[bool, bool]] = {}  # those two flags at each

    def note(self, statement: str, rowcount: int = -1) -> None:
        """Call this for each statement that has succeeded."""
        if match := SAVEPOINT.match(statement):
            ending, name = match.groups()
            if not ending:
                self._savepoints[name] = self.has_written, self.may_have_written
            elif ending.lower() == "rollback" and name in self._savepoints:
                self.has_written, self.may_have_written = self._savepoints[name]
        elif not self.has_written and (rowcount or not _COUNTS_ITS_ROWS.match(statement)):
            self.has_written = is_write(statement)
            self.may_have_written |= self.has_written or bool(_MAY_WRITE.match(statement))
