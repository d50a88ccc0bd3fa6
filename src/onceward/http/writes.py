"""Telling from SQL statements whether a handler has written."""

import re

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
_SAVEPOINT = re.compile(r"\s*(?:(release|rollback\s+to)\s+)?savepoint\s+(\S+)", re.IGNORECASE)


def is_write(statement: str) -> bool:
    return bool(_WRITE.search(_COMMENTS_AND_STRINGS.sub(" ", statement)))


class WriteTracker:
    """Follows the statements of one transaction, and the savepoints that undo them."""

    __slots__ = ("_has_written", "_savepoints")

    def __init__(self) -> None:
        self._has_written = False
        self._savepoints: dict[str, bool] = {}  # whether there was a write before each open one

    @property
    def has_committed(self) -> bool:
        """Whether a write would be left if all open savepoints were rolled back."""
        return next(iter(self._savepoints.values()), self._has_written)

    def note(self, statement: str, rowcount: int) -> None:
        """Call this for each statement that has succeeded."""
        if match := _SAVEPOINT.match(statement):
            self._note_savepoint(match[1], match[2])
        elif not self._has_written and (rowcount or not _COUNTS_ITS_ROWS.match(statement)):
            self._has_written = bool(_MAY_WRITE.match(statement)) or is_write(statement)

    def _note_savepoint(self, ending: str | None, name: str) -> None:
        if not ending:
            self._savepoints[name] = self._has_written
            return
        # An ending also ends the savepoints inside it.
        while name in self._savepoints:
            _, had_written = self._savepoints.popitem()
            if ending.lower() != "release":
                self._has_written = had_written
