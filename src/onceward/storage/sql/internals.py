"""Every private name of another library that the SQL code relies on.

Each is read through `private`, so a rename raises an error that names the library. pyproject.toml
caps the versions of those that we install.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from onceward.errors import ConfigurationError


def private(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        where = getattr(owner, "__name__", None) or type(owner).__module__
        raise ConfigurationError(
            f"onceward does not work with this version of {where.partition('.')[0]}, which has no "
            f"{name}: upgrade onceward, or go back to an earlier version of that library"
        ) from None


# SQLAlchemy


def max_overflow(pool: object) -> int:
    return int(private(pool, "_max_overflow"))


def settings_of_pool(pool: object) -> dict[str, Any]:
    """Return the arguments for a pool that connects as this one does, with its event hooks."""
    names = {"creator": "_creator", "dialect": "_dialect", "_dispatch": "dispatch"}
    return {argument: private(pool, name) for argument, name in names.items()}


def register_altered(session: object, state: object) -> None:
    """Have the session expire this object if its savepoint is rolled back."""
    private(session, "_register_altered")([state])


def listeners_of(target: object, event: str) -> Any:
    """Return the collection of an event's listeners. Calling it fires the event."""
    return private(private(target, "dispatch"), event)


@functools.lru_cache(maxsize=256)
def package_of_listener(listener: Callable[..., Any]) -> str:
    """Return the package that an event's listener is from. SQLAlchemy wraps some listeners."""
    if inspect.isfunction(listener):
        listener = inspect.getclosurevars(listener).nonlocals.get("orig_fn", listener)
    return (getattr(listener, "__module__", None) or "").partition(".")[0]


class _Intercepted:
    """Stands for an event's listeners. Those that are added later still go to the original."""

    def __init__(self, listeners: Any, fire: Callable[..., None]) -> None:
        self._listeners, self._fire = listeners, fire

    def __call__(self, *args: Any) -> None:
        self._fire(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._listeners, name)


def intercept(session: Any, event: str, fire: Callable[..., None]) -> Any:
    """Have the session call `fire` in place of the event's listeners, and return those."""
    listeners = listeners_of(session, event)
    if not isinstance(listeners, _Intercepted):
        listeners = private(listeners, "for_modify")(session.dispatch)
    set_listeners(session, event, _Intercepted(listeners, fire))
    return listeners


def set_listeners(session: Any, event: str, listeners: Any) -> None:
    setattr(session.dispatch, event, listeners)


def row_maker(names: tuple[str, ...]) -> Any:
    """Return a function that makes a `Row` with these column names from a list of values."""
    from sqlalchemy import engine

    return private(engine, "result_tuple")(names)


# psycopg 3


def psycopg_io() -> tuple[Any, Any, Any]:
    """Return the generators that send to libpq and read results, and what makes an error of one."""
    from psycopg import errors, generators

    send, fetch = private(generators, "send"), private(generators, "fetch_many")
    return send, fetch, private(errors, "error_from_result")


def on_psycopg_deallocating(driver: Any, forget: Callable[[], None]) -> bool:
    """Call `forget` when psycopg drops all prepared statements. Return False if we cannot."""
    manager = getattr(driver, "_prepared", None)
    if not (usual := getattr(manager, "clear", None)):
        return False

    def clear() -> Any:
        if sends_deallocate := usual():
            forget()
        return sends_deallocate

    vars(manager)["clear"] = clear
    return True


# PyMySQL. Without these two, a hung server only keeps one of our threads for longer.


def socket_of(driver_connection: object) -> Any:
    return getattr(driver_connection, "_sock", driver_connection)


def clear_read_timeout(driver_connection: Any) -> None:
    private(driver_connection, "_read_timeout")
    driver_connection._read_timeout = None


# asyncpg


def asyncpg_connection(given: object) -> Any:
    """Return the connection behind a pool's proxy, or None if it has been released."""
    return private(given, "_con") if type(given).__name__ == "PoolConnectionProxy" else given


def asyncpg_settings(connection: object) -> dict[str, Any]:
    """Return the arguments with which `asyncpg.connect` makes a connection like this one."""
    address, given = private(connection, "_addr"), private(connection, "_params")
    if isinstance(address, str):  # the path of a Unix socket
        address = address.rpartition("/.s.PGSQL.")[::2]
    names = ("user", "password", "database", "server_settings")
    settings = {name: private(given, name) for name in names}
    mode = private(given, "sslmode").name
    # A context would make TLS required.
    ssl = mode if mode in ("disable", "allow", "prefer") else private(given, "ssl")
    return settings | {"host": address[0], "port": int(address[1]), "ssl": ssl}


# Django


def atomic_blocks(wrapper: Any) -> list[bool]:
    """Return whether a TestCase opened it, for each open `atomic()` block."""
    return [private(block, "_from_testcase") for block in private(wrapper, "atomic_blocks")]


def test_case_block(wrapper: Any) -> object:
    """Return the innermost of the open blocks that a TestCase opened, or None."""
    blocks = zip(private(wrapper, "atomic_blocks"), atomic_blocks(wrapper), strict=True)
    return next((block for block, is_of_test in reversed([*blocks]) if is_of_test), None)


def executor_of_async_to_sync() -> Any:
    """Return what runs work in the thread whose `async_to_sync` awaits this code, or None."""
    from asgiref.sync import AsyncToSync

    return getattr(private(AsyncToSync, "executors"), "current", None)


def savepoint_ids(wrapper: Any) -> list[str | None]:
    """Return the savepoint of each open `atomic()` block but the outermost."""
    ids: list[str | None] = private(wrapper, "savepoint_ids")
    return ids


def has_test_environment(test_utils: Any) -> bool:
    return hasattr(private(test_utils, "_TestState"), "saved_data")


def count_commit_hooks(wrapper: Any) -> int:
    return len(private(wrapper, "run_on_commit"))


def wrap_commit_hooks(wrapper: Any, wrap: Callable[[Any], Any]) -> None:
    entries = private(wrapper, "run_on_commit")
    entries[:] = [(savepoints, wrap(hook), robust) for savepoints, hook, robust in entries]


def has_commit_hooks(wrapper: Any) -> bool:
    return bool(private(wrapper, "run_on_commit"))


def drop_commit_hooks(wrapper: Any, keep: int) -> None:
    del private(wrapper, "run_on_commit")[keep:]


def django_compiler(model: type, wrapper: Any) -> Any:
    """Return what resolves and compiles the expressions in a write to this model's table."""
    from django.db.models import sql

    return private(private(sql, "Query")(model), "get_compiler")(connection=wrapper)


def is_db_default(value: object) -> bool:
    """Whether this is what an unsaved instance holds for a field's `db_default`."""
    return type(value).__name__ == "DatabaseDefault"


def cached_relative(instance: object, relation: object) -> Any:
    """Return the instance that a foreign key or one-to-one has loaded, or None."""
    return private(relation, "get_cached_value")(instance, None)


def cache_relative(instance: object, relation: object, relative: object) -> None:
    private(relation, "set_cached_value")(instance, relative)


# Flask and Flask-SQLAlchemy


def engines_by_app(db: object) -> Any:
    """Return each application's engines, by bind key."""
    return private(db, "_app_engines")


def scope_function(registry: object) -> Any:
    """Return what gives the key under which a `scoped_session` keeps the current session."""
    return private(registry, "scopefunc")


def proxied(proxy: object) -> Any:
    return private(proxy, "_get_current_object")()
