"""Filling a store with done keys quickly, as a busy service leaves them."""

import hashlib
import time

import sqlalchemy as sa

import onceward
from onceward.storage.registry import open_store
from onceward.storage.sql import search_indexes

_COLUMNS = "id, name, {key}, state, token, fingerprint, credentials, started_at, updated_at"
# For each database: the numbers, and from a number `n` an id, a key and a time.
_SQL = {
    "postgresql": (
        "generate_series(1, {count}) AS n",
        "decode(md5(CAST(n AS text)), 'hex')",
        "'k' || n",
        "now() - (60 + n / 100.0) * interval '1 s'",
    ),
    "mysql": (
        "({by_digits}) AS numbers",
        "UNHEX(LEFT(SHA2(n, 256), 32))",
        "CONCAT('k', n)",
        "UTC_TIMESTAMP(6) - INTERVAL (6000 + n) * 10000 MICROSECOND",
    ),
    "sqlite": (
        "(WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s LIMIT {count}) "
        "SELECT n FROM s)",
        "randomblob(16)",
        "'k' || n",
        "strftime('%Y-%m-%d %H:%M:%f', 'now', (-60 - n / 100.0) || ' seconds')",
    ),
}


def fill(url, count):
    """Add the keys k1, k2 and so on of `bulk`. k1 is a minute old, and each next is 10 ms older."""
    store = open_store(url)
    if store.kind == "redis":
        return _fill_redis(store.client, count)
    numbers, id_, key, moment = _SQL[store.family]
    numbers = numbers.format(count=count, by_digits=_numbers_by_digits(count))
    columns = _COLUMNS.format(key=store.engine.dialect.identifier_preparer.quote("key"))
    values = f"{id_}, 'bulk', {key}, 'done', 'aa', '', '', {moment}, {moment}"
    onceward.idempotent(url, key="n", name="first", ttl=0.001)(lambda n: n)(0)  # makes the table
    with store.engine.begin() as db:
        rows = f"SELECT {values} FROM {numbers} ORDER BY 1"
        db.execute(sa.text(f"INSERT INTO onceward_keys ({columns}) {rows}"))
    # What these servers would soon do by themselves.
    if analyze := {"postgresql": "ANALYZE", "mysql": "ANALYZE TABLE"}.get(store.family):
        with store.engine.begin() as db:
            db.execute(sa.text(f"{analyze} onceward_keys"))
    return None


def _numbers_by_digits(count):
    """MySQL has no series, and limits recursion."""
    digits = " UNION ALL ".join(f"SELECT {digit} AS digit" for digit in range(10))
    places = range(len(str(count - 1)))
    n = " + ".join(["1", *(f"{10**place} * d{place}.digit" for place in places)])
    tables = ", ".join(f"({digits}) AS d{place}" for place in places)
    return f"SELECT {n} AS n FROM {tables} WHERE {n} <= {count}"


def drop_indexes(engine):
    """Leave the table as 0.5.0 made it."""
    with engine.begin() as db:
        for name in search_indexes._NAMES:
            where = " ON onceward_keys" if engine.name == "mysql" else ""
            db.exec_driver_sql(f"DROP INDEX {name}{where}")


def _fill_redis(client, count):
    newest = int(time.time() * 1000) - 60_000
    for first in range(1, count + 1, 10_000):
        with client.pipeline(transaction=False) as pipeline:
            for n in range(first, min(first + 10_000, count + 1)):
                id_, moment = hashlib.md5(b"%d" % n).hexdigest(), newest - 10 * n
                line = f'[1,"done","aa",{moment},{moment},0,0,["bulk","k{n}","","",null]]\n'
                pipeline.set(f"onceward:key:{id_}", line)
            pipeline.execute()
