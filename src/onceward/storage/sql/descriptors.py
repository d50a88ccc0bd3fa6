"""Spare file descriptors, for SQLite's journal when the process can open no more files."""

import contextlib
import os
import threading
from collections.abc import Iterator

from onceward.runtime.scoped import PerProcess

# A database, its journal and their folder.
_NEEDED = 3
# Another thread may take those that are freed, so there are enough for several tries.
_KEPT = 4 * _NEEDED

_spares: PerProcess[tuple[threading.Lock, list[int]]] = PerProcess(lambda: (threading.Lock(), []))


@contextlib.contextmanager
def spares_freed() -> Iterator[None]:
    """Close a few spare descriptors for the block to use, and open the spares again after it."""
    lock, spares = _spares.get()
    with lock:
        for _ in range(min(_NEEDED, len(spares))):
            os.close(spares.pop())
    try:
        yield
    finally:
        with lock, contextlib.suppress(OSError):
            while len(spares) < _KEPT:
                spares.append(os.open(os.devnull, os.O_RDONLY))
