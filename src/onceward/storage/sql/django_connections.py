"""Watches Django's connections: their statements, their `atomic()` blocks, and how those end.

Every guard, lock and leased call asks this module whether a Django transaction is open, so it loads
no SQLAlchemy, and no Django unless the program has.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from onceward.errors import ConfigurationError
from onceward.runtime.flow import run
from onceward.storage.sql import internals
from onceward.storage.sql.hooks import TransactionHooks
from onceward.storage.sql.writes import Address

_HOOKS = "onceward_hooks"
_DRIVERS = {
    "sqlite3": "sqlite+pysqlite",
    "pysqlite3": "sqlite+pysqlite",
    "psycopg": "postgresql+psycopg",
    "psycopg2": "postgresql+psycopg2",
    "MySQLdb": "mysql+mysqldb",
    "pymysql": "mysql+pymysql",
}


class _ThisThread(threading.local):
    wrapping: tuple[Callable[..., Any], ...] = ()


_this_thread = _ThisThread()


def is_in_use() -> bool:
    """Whether Django has made a database connection in this process."""
    return "django.db.backends.base.base" in sys.modules and bool(
        sys.modules["django.conf"].settings.configured
    )


def of_this_thread() -> list[Any]:
    """Return this thread's Django connections."""
    in_use = is_in_use()
    return sys.modules["django.db"].connections.all(initialized_only=True) if in_use else []


def close_this_threads() -> None:
    """Close and forget its connections, since the thread is pooled and may serve other code."""
    for wrapper in of_this_thread():
        wrapper.close()
        del sys.modules["django.db"].connections[wrapper.alias]


def scheme_of(wrapper: Any) -> str:
    """Return SQLAlchemy's name for the connection's driver, or raise if we cannot use that."""
    driver = getattr(getattr(wrapper, "Database", None), "__name__", "").partition(".")[0]
    if driver not in _DRIVERS:
        raise ConfigurationError(
            f"onceward cannot use DATABASES[{wrapper.alias!r}], whose ENGINE is "
            f"{wrapper.settings_dict['ENGINE']}: it works on SQLite, on PostgreSQL, and on MySQL "
            "or MariaDB with mysqlclient or PyMySQL"
        )
    return _DRIVERS[driver]


def address_of(wrapper: Any) -> Address:
    given = wrapper.settings_dict
    return Address.of(wrapper.vendor, given["HOST"], given["PORT"], given["NAME"])


def transactions() -> list[Any]:
    """Return this thread's Django connections that are inside `atomic()`."""
    return [wrapper for wrapper in of_this_thread() if in_transaction(wrapper)]


def in_transaction(wrapper: Any) -> bool:
    """Whether the connection is inside `atomic()`. The blocks of a TestCase do not count."""
    if not wrapper.in_atomic_block:
        return False
    of_tests = sum(internals.atomic_blocks(wrapper))
    return not of_tests or any(internals.savepoint_ids(wrapper)[of_tests - 1 :])


def hooks_of(wrapper: Any, *, create: bool = True) -> Any:
    """Return the `TransactionHooks` of the connection's open transaction."""
    attributes = vars(wrapper)
    if create and not attributes.get(_HOOKS):
        if _HOOKS not in attributes:
            _observe(wrapper)
        attributes[_HOOKS] = TransactionHooks()
    return attributes.get(_HOOKS)


def hooks_of_transactions() -> list[TransactionHooks]:
    return [hooks_of(wrapper) for wrapper in transactions()]


def _observe(wrapper: Any) -> None:
    """Django tells of commits only, and too late to stop one, so wrap this connection's methods."""
    attributes = vars(wrapper)

    def around(method: Callable[..., Any]) -> None:
        usual = getattr(wrapper, method.__name__)

        @functools.wraps(usual)
        def observed(*args: Any) -> Any:
            hooks = attributes[_HOOKS]
            return method(usual, hooks, *args) if hooks else usual(*args)

        attributes[method.__name__] = observed

    def end(hooks: TransactionHooks, *, committed: bool) -> None:
        attributes[_HOOKS] = None
        run(hooks.end(committed=committed))

    @around
    def commit(usual: Callable[[], None], hooks: TransactionHooks) -> None:
        wrapper.validate_no_atomic_block()
        try:
            hooks.check()
        except Exception:
            wrapper.rollback()
            raise
        usual()  # if this fails, Django rolls back or closes
        end(hooks, committed=True)

    @around
    def rollback(usual: Callable[[], None], hooks: TransactionHooks) -> None:
        usual()
        end(hooks, committed=False)

    @around
    def close(usual: Callable[[], None], hooks: TransactionHooks) -> None:
        try:
            usual()
        finally:
            end(hooks, committed=False)

    @around
    def savepoint(usual: Callable[[], str], hooks: TransactionHooks) -> str:
        hooks.note_savepoint(name := usual())
        return name

    # In a TestCase, the outermost block of the code under test stands for the transaction.

    @around
    def savepoint_commit(usual: Callable[[str], None], hooks: TransactionHooks, name: str) -> None:
        if is_last := not in_transaction(wrapper):
            try:
                hooks.check()
            except Exception:
                wrapper.savepoint_rollback(name)
                raise
        usual(name)
        if is_last:
            end(hooks, committed=True)

    @around
    def savepoint_rollback(
        usual: Callable[[str], None], hooks: TransactionHooks, name: str
    ) -> None:
        usual(name)
        if in_transaction(wrapper):
            run(hooks.undo_to(name))
        else:
            end(hooks, committed=False)


def wrap_statements(around: Callable[..., Any]) -> None:
    """Add an execute wrapper to this thread's Django connections, and to all that open later."""
    if around not in _this_thread.wrapping and is_in_use():
        wrap = _wrapping_with(around)
        for wrapper in of_this_thread():
            wrap(wrapper)
        _this_thread.wrapping += (around,)


@functools.cache
def _wrapping_with(around: Callable[..., Any]) -> Callable[..., None]:
    from django.db.backends.signals import connection_created

    def wrap(connection: Any, **_: object) -> None:
        if around not in connection.execute_wrappers:
            connection.execute_wrappers.insert(0, around)  # Django pops from the end

    connection_created.connect(wrap)
    return wrap
