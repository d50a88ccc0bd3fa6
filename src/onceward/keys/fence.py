"""Keeping a handler from ending its caller's transaction, or overlapping with another."""

import contextvars
import functools
from typing import Any, NoReturn

from sqlalchemy import Connection

from onceward.errors import TransactionMisuse
from onceward.runtime.flow import restore

_ENDINGS = ("commit", "rollback", "close", "reset")
_FENCES = "onceward_fences"

_around: contextvars.ContextVar[tuple["CommitGuard", ...]]
_around = contextvars.ContextVar("onceward_fences", default=())


class CommitGuard:
    """Made before the savepoint and removed after it; it stands while the handler runs."""

    def __init__(self, name: str, db: object, connection: Connection) -> None:
        self._name = name
        self._holders = {db, connection}
        self._connection = connection
        self._shadowed: list[tuple[dict[str, Any], str]] = []
        self._reset: contextvars.Token[tuple[CommitGuard, ...]] | None = None
        self.breach: TransactionMisuse | None = None
        self._open: list[CommitGuard] = vars(connection).setdefault(_FENCES, [])
        # Savepoints nest, so the rollback of one call would undo the writes of another.
        if self._open and self._open[-1] not in _around.get():
            raise TransactionMisuse(
                f"{name} was called while {self._open[-1]._name} is running on the same db: "
                "await them one after another, or give each task a session of its own"
            )
        self._open.append(self)

    def put_up(self) -> None:
        self._reset = _around.set((*_around.get(), self))
        for holder in self._holders:
            for ending in _ENDINGS:
                self._shadow(vars(holder), ending, functools.partial(self._refuse, ending))
        # Where every way to commit ends, such as a transaction object's.
        self._shadow(vars(self._connection), "_commit_impl", self._refuse_for_good)

    def take_down(self) -> None:
        """Call this in the context that put it up."""
        while self._shadowed:
            attributes, name = self._shadowed.pop()
            del attributes[name]
        if self._reset:
            restore(self._reset)
            self._reset = None

    def check(self) -> None:
        if self.breach:  # even if the handler caught it
            raise self.breach
        if self._open[-1] is not self:
            raise TransactionMisuse(
                f"{self._name} returned before {self._open[-1]._name}: await it"
            )

    def remove(self) -> None:
        if self in self._open:
            self._open.remove(self)

    def _shadow(self, attributes: dict[str, Any], name: str, refusal: object) -> None:
        if name not in attributes:  # else an outer call's is there, and serves as well
            attributes[name] = refusal
            self._shadowed.append((attributes, name))

    def _refuse(self, ending: str) -> NoReturn:
        innermost = self._open[-1]
        innermost.breach = TransactionMisuse(
            f"{ending}() inside {innermost._name} would part its writes from its key: "
            "leave that to the caller, and raise an exception to undo the writes"
        )
        raise innermost.breach

    def _refuse_for_good(self) -> NoReturn:
        # By now SQLAlchemy counts the transaction as over, and would not roll it back.
        self._connection.invalidate()
        self._refuse("commit")
