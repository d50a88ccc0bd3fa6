"""Keeps our tables and connections out of the way of Django's test runner and pytest-django.

Django has no signal for a flush that every test sends, nor one before it drops a database. So this
wraps the methods that do those, and only in a process that runs tests.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from onceward.runtime import background
from onceward.runtime.scoped import PerProcess
from onceward.storage.sql import django_connections, internals

if TYPE_CHECKING:
    from sqlalchemy import Engine

# Each engine for one of Django's aliases, with the pools' entries for its connections.
_engines: PerProcess[dict["Engine", weakref.WeakSet[Any]]] = PerProcess(dict)
# The connections on which a TestCase may run. Django shows each only to its own thread.
_seen: weakref.WeakSet[Any] = weakref.WeakSet()


def is_testing() -> bool:
    """Whether this is between Django's `setup_test_environment` and its teardown."""
    utils = sys.modules.get("django.test.utils")
    return utils is not None and internals.has_test_environment(utils)


def test_case_block() -> object:
    """Return the innermost `atomic()` block that a running TestCase will roll back, if any."""
    if block := _block_of([*_seen]):
        return block
    # An async test has its event loop in another thread than its connections.
    if background.is_on_a_loop() and (executor := internals.executor_of_async_to_sync()):
        with contextlib.suppress(RuntimeError, TimeoutError):  # it has ended, or is busy
            return executor.submit(_block_in_this_thread).result(background.TIMEOUT)
    return _block_in_this_thread()


def _block_in_this_thread() -> object:
    _seen.update(wrappers := django_connections.of_this_thread())
    return _block_of(wrappers)


def _block_of(wrappers: list[Any]) -> object:
    # With several databases, each thread must pick the same one.
    ordered = sorted(wrappers, key=lambda wrapper: wrapper.alias)
    return next(filter(None, map(internals.test_case_block, ordered)), None)


def empty_tables_at_flush(connection: Any, **_: object) -> None:
    """Have a test's flush empty our tables too. It is a receiver of `connection_created`."""
    if is_testing():
        _seen.add(connection)
        _wrap_flush()


@functools.cache
def _wrap_flush() -> None:
    from django.db.backends.base.operations import BaseDatabaseOperations

    usual = BaseDatabaseOperations.execute_sql_flush

    @functools.wraps(usual)
    def flush(operations: Any, sql_list: list[str]) -> None:
        usual(operations, [*sql_list, *(_emptying(operations) if is_testing() else ())])

    BaseDatabaseOperations.execute_sql_flush = flush  # type: ignore[assignment]


def _emptying(operations: Any) -> list[str]:
    from onceward.storage.sql import schema

    found = schema.DATA_TABLES.intersection(operations.connection.introspection.table_names())
    # On tables this small, TRUNCATE is slower, and it would wait for every reader.
    return [f"DELETE FROM {operations.quote_name(table)}" for table in sorted(found)]


def close_before_drop(engine: "Engine") -> None:
    """Close this engine's connections before the runner drops or clones a test database.

    PostgreSQL refuses both while one is open. This needs no installed app.
    """
    from sqlalchemy import event

    @event.listens_for(engine, "connect")
    def note(_: object, entry: Any) -> None:
        if "django.test.utils" in sys.modules:
            _wrap_creation()
            _engines.get().setdefault(engine, weakref.WeakSet()).add(entry)


@functools.cache
def _wrap_creation() -> None:
    from django.db.backends.base.creation import BaseDatabaseCreation

    for name in ("destroy_test_db", "clone_test_db"):
        setattr(BaseDatabaseCreation, name, _closing_first(getattr(BaseDatabaseCreation, name)))


def _closing_first(usual: Callable[..., Any]) -> Callable[..., Any]:
    from onceward.storage.sql import dialects

    @functools.wraps(usual)
    def method(*args: Any, **kwargs: Any) -> Any:
        for engine, entries in list(_engines.get().items()):
            engine.dispose()
            for entry in list(entries):  # one that a thread of ours has yet to return
                dialects.shutdown_socket(entry.dbapi_connection)
        return usual(*args, **kwargs)

    return method
