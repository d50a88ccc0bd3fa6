"""Noticing code that would wait for the SQLite write lock which its own caller holds."""

import contextlib
import contextvars
from collections.abc import Iterator

from onceward.runtime.flow import restore

# Lists, emptied when the lock goes: tasks that a handler started keep a copy of its context.
_locks_held: contextvars.ContextVar[tuple[list[str | None], ...]]
_locks_held = contextvars.ContextVar("onceward_sqlite_locks", default=())


@contextlib.contextmanager
def holding_write_lock(file: str | None) -> Iterator[list[str | None]]:
    """Mark the code inside as running under an atomic call's lock on that SQLite file."""
    held = [file]
    token = _locks_held.set((*_locks_held.get(), held))
    try:
        yield held
    finally:
        held.clear()
        restore(token)


def is_held(file: str) -> bool:
    return [file] in _locks_held.get()
