"""Makes our SQLAlchemy engines from URLs, and pools that connect as a user's engine does."""

import contextlib
import inspect
import os
import ssl
import weakref
from collections.abc import Iterator
from typing import Any

from sqlalchemy import URL, Connection, Dialect, Engine, create_engine, event, exc, make_url
from sqlalchemy.pool import AsyncAdaptedQueuePool, NullPool, Pool, QueuePool, StaticPool
from sqlalchemy.util import asbool

from onceward.errors import ConfigurationError
from onceward.storage.base import MALFORMED, missing_driver
from onceward.storage.sql import internals
from onceward.storage.sql.batches import sqlalchemys_errors
from onceward.storage.sql.writes import Address

# The execution option that exempts a connection from the guard against outside writes.
OUTSIDE = "onceward_outside"


_DEFAULT_DRIVERS = {
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
    "mysql": "mysql+pymysql",
    "mariadb": "mysql+pymysql",
    "sqlite": "sqlite+pysqlite",
}
_ASYNC_DRIVERS = {
    "postgresql": "postgresql+psycopg_async",
    "mysql": "mysql+asyncmy",
    "mariadb": "mysql+asyncmy",
    "sqlite": "sqlite+aiosqlite",
}
# Without TLS, a first login to Oracle's MySQL encrypts the password with a key that the server
# sends. PyMySQL always asks for that key, and asyncmy from 0.3 only with this option.
_KEY_RETRIEVAL = "allow_public_key_retrieval"
_CONNECT_TIMEOUT = 3
_CAPACITY_IF_UNLIMITED = 15

_ours: weakref.WeakSet[Dialect] = weakref.WeakSet()
_EVENTS_BEFORE_A_STATEMENT = ("engine_connect", "begin", "before_execute", "before_cursor_execute")
_EVENTS_AFTER_A_STATEMENT = ("after_cursor_execute", "after_execute", "commit")
# The listeners of these packages only watch.
_OBSERVERS = frozenset({"onceward", "opentelemetry", "sentry_sdk", "ddtrace", "flask_sqlalchemy"})


def parse(text: str) -> URL:
    try:
        url = make_url(text)
    except (exc.ArgumentError, ValueError):
        raise ConfigurationError(MALFORMED) from None
    url = url.set(drivername=_DEFAULT_DRIVERS.get(url.drivername, url.drivername))
    if url.get_backend_name() != "sqlite":
        # An unescaped @ leaves part of the password in what errors quote as the host.
        if "@" in f"{url.host}{url.database}{''.join(url.query)}":
            raise ConfigurationError(MALFORMED)
    elif url.host or url.username:
        raise ConfigurationError(
            "a SQLite URL has no host: write sqlite:///relative.db or sqlite:////absolute.db"
        )
    elif "uri" not in url.query and (path := sqlite_file(url)):
        url = url.set(database=path)
    return url


def with_usual_driver(url: URL, *, is_async: bool) -> URL:
    """Return a URL that logs in as this one does, through our usual async or blocking driver."""
    drivers = _ASYNC_DRIVERS if is_async else _DEFAULT_DRIVERS
    url = url.set(drivername=drivers[url.get_backend_name()])
    if url.get_driver_name() == "asyncmy":
        return url.set(query={_KEY_RETRIEVAL: "true", **url.query})
    return url.difference_update_query([_KEY_RETRIEVAL])


def label(url: URL) -> str:
    return url.set(query={}).render_as_string(hide_password=True)


def is_in_memory(url: URL) -> bool:
    return url.get_backend_name() == "sqlite" and (
        (url.database or "").removeprefix("file:") in ("", ":memory:")
        or url.query.get("mode") == "memory"
    )


def sqlite_file(url: URL) -> str | None:
    if url.get_backend_name() != "sqlite" or is_in_memory(url):
        return None
    path = url.database or ""
    return os.path.realpath(path.removeprefix("file:") if "uri" in url.query else path)


def database_of(url: URL) -> Address:
    """Return what is equal for two URLs of one database, whatever their drivers and logins."""
    family = url.get_backend_name().replace("mariadb", "mysql")
    if is_in_memory(url):
        return Address(family, "memory", None, "")
    return Address.of(family, url.host, url.port, sqlite_file(url) or url.database)


def address_of(engine: Engine) -> Address:
    """Return `database_of` for an engine. In memory, each pool is a database of its own."""
    known: dict[str, Address] = vars(engine)
    if not (address := known.get("_onceward_address")):
        address = known["_onceward_address"] = database_of(engine.url)
    return address._replace(port=id(engine.pool)) if address.host == "memory" else address


def build(url: URL, *, pooled: bool = True) -> Engine:
    """Make an engine. With an async driver it is the `sync_engine`, for use in a greenlet."""
    options: dict[str, Any] = {"pool_size": 10, "max_overflow": 5, "pool_recycle": 1800}
    if is_in_memory(url):
        options = {"poolclass": StaticPool, "connect_args": {"check_same_thread": False}}
    elif not pooled:
        options = {"poolclass": NullPool}
    try:
        if url.get_dialect().is_async:
            from sqlalchemy.ext.asyncio import create_async_engine

            engine = create_async_engine(url, hide_parameters=True, **options).sync_engine
        else:
            engine = create_engine(url, hide_parameters=True, **options)
    except ImportError:
        raise missing_driver(url.get_driver_name()) from None
    except (exc.ArgumentError, ValueError):
        raise ConfigurationError(
            f"the store URL {label(url)} names a driver or an option that SQLAlchemy does not know"
        ) from None
    _ours.add(engine.dialect)
    event.listen(engine, "do_connect", _convert_url_options)
    event.listen(engine, "do_connect", _connect_with_timeout)
    if engine.dialect.driver == "psycopg":
        event.listen(engine, "connect", _stop_preparing_behind_a_pooler)
        event.listen(engine, "connect", _read_text_as_utf8, insert=True)
    return engine


def is_ours(engine: Engine) -> bool:
    """Whether `build` made this engine, or the one of which it is a copy."""
    return engine.dialect in _ours


def _read_text_as_utf8(connection: Any, record: Any) -> None:
    """Under SQL_ASCII, psycopg gives all text as bytes, and SQLAlchemy cannot even connect."""
    if record.driver_connection.info.parameter_status("client_encoding") == "SQL_ASCII":
        with contextlib.closing(connection.cursor()) as cursor:
            cursor.execute("SET client_encoding = 'UTF8'")
        connection.commit()


def is_behind_a_pooler(connection: Any, driver: Any) -> bool:
    """Whether a pooler such as PgBouncer is in between, which reports a made-up process id."""
    with contextlib.closing(connection.cursor()) as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        (real,) = cursor.fetchone()
    connection.rollback()
    return bool(real != driver.info.backend_pid)


def _stop_preparing_behind_a_pooler(connection: Any, record: Any) -> None:
    """Turn off psycopg's prepared statements, whose numbered names would clash between clients."""
    if is_behind_a_pooler(connection, record.driver_connection):
        record.driver_connection.prepare_threshold = None


def _convert_url_options(dialect: Any, _: object, __: object, options: dict[str, Any]) -> None:
    """Convert the options that SQLAlchemy passes on in a form that the driver does not take."""
    if dialect.driver == "asyncmy" and _KEY_RETRIEVAL in options:
        import asyncmy

        is_allowed = asbool(options.pop(_KEY_RETRIEVAL))
        if _KEY_RETRIEVAL in inspect.signature(asyncmy.connect).parameters:
            options[_KEY_RETRIEVAL] = is_allowed
    elif dialect.driver == "aiomysql" and isinstance(given := options.get("ssl"), dict):
        context = ssl.create_default_context(cafile=given.get("ca"), capath=given.get("capath"))
        context.check_hostname = given.get("check_hostname", True)
        if "cert" in given:
            context.load_cert_chain(given["cert"], given.get("key"))
        if "cipher" in given:
            context.set_ciphers(given["cipher"])
        options["ssl"] = context


def _connect_with_timeout(dialect: Any, _: object, args: Any, options: dict[str, Any]) -> Any:
    """Set a time-out, so that a hung server does not keep the connecting thread for ever."""
    if dialect.driver in ("psycopg", "psycopg2", "pymysql", "mysqldb"):
        options.setdefault("connect_timeout", _CONNECT_TIMEOUT)
    if dialect.driver != "pymysql" or "read_timeout" in options:
        return None
    # PyMySQL's connect_timeout leaves out the handshake, and its read_timeout would go on
    # to cut a handler's long queries short.
    connection = dialect.connect(*args, **options, read_timeout=_CONNECT_TIMEOUT)
    internals.clear_read_timeout(connection)
    return connection


def capacity(pool: Pool, *, overflow: bool) -> int:
    """Return how many connections `pool` gives at once without waiting."""
    if isinstance(pool, QueuePool) and pool.size():
        most = internals.max_overflow(pool)
        extra = most if most >= 0 else _CAPACITY_IF_UNLIMITED
        return pool.size() + (extra if overflow else 0)
    return _CAPACITY_IF_UNLIMITED if isinstance(pool, QueuePool | NullPool) else 1


def kept_connections(engine: Engine, size: int) -> Pool:
    """Return a pool that connects as the engine's does, and keeps its connections open.

    They are kept under NullPool and pool_recycle too, since the server may refuse a new one.
    """
    kind = AsyncAdaptedQueuePool if engine.dialect.is_async else QueuePool
    return kind(pool_size=size, max_overflow=0, **internals.settings_of_pool(engine.pool))


def may_depend_on_caller(engine: Engine) -> bool:
    """Whether a hook could need each caller's context, as to choose its tenant's schema."""
    events = _EVENTS_BEFORE_A_STATEMENT + _EVENTS_AFTER_A_STATEMENT
    hooks = [internals.listeners_of(engine, name) for name in events]
    hooks.append(internals.listeners_of(engine.dialect, "do_execute"))
    hooks.append(internals.listeners_of(engine.pool, "checkout"))
    packages = (internals.package_of_listener(listener) for each in hooks for listener in each)
    # Without a pool, each call connects anew, and the hooks for that run for each caller too.
    return not (isinstance(engine.pool, QueuePool) and _OBSERVERS.issuperset(packages))


def joins_transaction(bind: Engine | Connection, pool: Pool) -> bool:
    """Whether a session's work on this bind belongs in a transaction that we hold on `pool`."""
    return bind.engine.pool is pool and not bind.get_execution_options().get(OUTSIDE)


def connect(engine: Engine, pool: Pool) -> Connection:
    """Return a connection from `pool` that has the options and event hooks of `engine`."""
    connection = Connection(engine, pool.connect()).execution_options(**{OUTSIDE: True})
    # SQLAlchemy learns of a server on its first connection, and only that one's pool waits for it.
    if getattr(engine.dialect, "default_isolation_level", None) is None:
        try:
            engine.dialect.initialize(connection)
            connection.rollback()
        except BaseException:
            connection.close()
            raise
    return connection


def set_isolation_level(connection: Connection, level: str) -> None:
    """Set the level, and fail as a statement would. SQLAlchemy lets the driver's own error out."""
    with sqlalchemys_errors(connection):
        connection.execution_options(isolation_level=level)


@contextlib.contextmanager
def unpooled_connection(engine: Engine, schema: str | None = None) -> Iterator[Connection]:
    """Open a connection outside the engine's pool, and close it after the block."""
    pool = engine.pool.recreate()
    try:
        with connect(engine, pool) as connection:
            if schema:
                connection.execution_options(schema_translate_map={None: schema})
            yield connection
    finally:
        pool.dispose()
