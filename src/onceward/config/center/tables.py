"""The center's tables, and how work is run on them.

Times are seconds since 1970, by the database's clock.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    MetaData,
    String,
    Table,
    func,
    select,
)

from onceward.config.bundle import MAX_NAME_LENGTH
from onceward.errors import ConfigurationError, InvalidConfig
from onceward.keys.identity import readable
from onceward.runtime.flow import arun
from onceward.storage.registry import open_store
from onceward.storage.sql import columns, engines, executor, schema, texts
from onceward.storage.sql.columns import BLOB
from onceward.storage.sql.store import PoolKind, SqlStore

T = TypeVar("T")

# This is for work that reads or writes a config's files, or makes the tables.
SLOW_TIMEOUT = 60.0
_TIMEOUT = 10.0
_MAX_CHECKED_NAMES = 100_000
_NOW = select(columns.clock())

_TABLES = MetaData()


def _table(name: str, key: dict[str, Any], /, **rest: Any) -> Table:
    fields = (
        Column(column, kind, primary_key=column in key, autoincrement=False)
        for column, kind in (key | rest).items()
    )
    return Table(name, _TABLES, *fields)


# A config's writers lock its row here. Each write gives the row a new random stamp.
CONFIGS = _table(
    "onceward_configs",
    {"config": String},
    stamp=String,
    version=BigInteger,
    hash=String,
    stable_version=BigInteger,
    stable_hash=String,
    attempt=BigInteger,
    percent=Double,
    canaries=String,
    plan=String,
)
VERSIONS = _table(
    "onceward_config_versions",
    {"config": String, "version": BigInteger},
    hash=String,
    published_at=Double,
    files=BigInteger,
    size=BigInteger,
    author=String,
    message=String,
    copy_of=BigInteger,
    released=Boolean,
    rejected=Boolean,
    selector=String,
    layout=String,
    layout_id=String,
    purged=Boolean,
)
BLOBS = _table(
    "onceward_config_blobs", {"config": String, "hash": String, "part": BigInteger}, data=BLOB
)
NODES = _table(
    "onceward_config_nodes",
    {"config": String, "node": String},
    ack_version=BigInteger,
    ack_hash=String,
    rejected=String,
    applying=String,
    reason=String,
    trouble=String,
    mode=String,
    labels=String,
    health=String,
    left_at=Double,
    online_until=Double,
    heard_at=Double,
)
EVENTS = _table(
    "onceward_config_events", {"config": String, "id": String}, happened_at=Double, event=String
)
TOKENS = _table(
    "onceward_config_tokens",
    {"name": String},
    digest=String,
    nonce=BigInteger,
    scope=String,
    created_at=Double,
)
SESSIONS = _table(
    "onceward_config_sessions", {"id": String}, proof=String, name=String, expires_at=Double
)


def shown(stored: str) -> str:
    """Return a stored remark, such as a node's error, in a form that is safe to print."""
    return readable(texts.restored(stored).encode(errors="backslashreplace"))


def now(connection: Connection) -> float:
    """Return the database's time."""
    return connection.execute(_NOW).scalar_one()


class ConfigTables:
    """Runs the center's queries and transactions on its SQL store, for the event loop."""

    def __init__(self, url: str) -> None:
        store = open_store(url)
        if not isinstance(store, SqlStore) or store.in_memory:
            raise ConfigurationError(
                f"the center keeps its configs in tables, and {store.label} cannot keep any: "
                "give --store as a SQLite file, PostgreSQL or MySQL"
            )
        # An engine of Django's has options that its URL lacks.
        blocking = store.with_driver(is_async=False)
        self.store = blocking if blocking.is_users_engine else blocking.with_unicode()
        # On SQLite, reads queue with our writes. Its busy handler would make them wait longer.
        reading = PoolKind.TRANSACTIONS if store.family == "sqlite" else PoolKind.COMMANDS
        self.executor = executor.SqlExecutor(self.store, schema.ROLLOUTS, reading)
        self._holds_unicode = False
        self._checked_names: set[str] = set()

    async def open(self) -> None:
        """Make the tables if they are missing, and learn what text they can hold."""
        self._holds_unicode = await self.read(texts.holds_unicode, timeout=SLOW_TIMEOUT)

    async def check_name(self, what: str, name: str) -> str:
        """Refuse a name that the database cannot hold, which would fail every batch that has it."""
        if self._holds_unicode or name.isascii() or name in self._checked_names:
            return name
        try:
            # SQL_ASCII counts each byte as a character.
            fits = (
                await self.read(lambda db: db.scalar(select(func.length(name)))) <= MAX_NAME_LENGTH
            )
        except ConfigurationError:
            fits = False
        if not fits:
            raise InvalidConfig(f"the encoding of the center's database cannot hold {what}")
        if len(self._checked_names) < _MAX_CHECKED_NAMES:
            self._checked_names.add(name)
        return name

    async def read(self, work: Callable[..., T], *args: Any, timeout: float = _TIMEOUT) -> T:
        return await arun(self.executor.call(work, *args, timeout=timeout))

    async def write(self, work: Callable[..., T], *args: Any, timeout: float = _TIMEOUT) -> T:
        """Run `work` in one transaction that `@atomic` can join.

        The isolation level is READ COMMITTED, so what `work` reads after taking a lock is current.
        """

        def in_transaction(db: Connection) -> T:
            if self.store.family == "sqlite":  # a purged file must not stay in its free pages
                db.exec_driver_sql("PRAGMA secure_delete = ON")
            else:
                engines.set_isolation_level(db, "READ COMMITTED")
            if self.store.family == "postgresql":  # a replica that vanishes must not keep a lock
                db.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '30s'")
            return work(db, *args)

        return await arun(
            self.executor.write(in_transaction, kind=PoolKind.TRANSACTIONS, timeout=timeout)
        )
