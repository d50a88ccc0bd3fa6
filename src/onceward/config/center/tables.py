"""The center's tables, as the code uses them. Times are the database's, in seconds since 1970."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Double, MetaData, String, Table

from onceward.storage.sql.columns import BLOB

_TABLES = MetaData()


def _table(name: str, key: dict[str, Any], **rest: Any) -> Table:
    key = {"config": String} | key
    columns = (
        Column(column, kind, primary_key=column in key, autoincrement=False)
        for column, kind in (key | rest).items()
    )
    return Table(name, _TABLES, *columns)


# Its row is what a config's writers queue for. Each write gives it a new, random stamp.
CONFIGS = _table(
    "onceward_configs",
    {},
    stamp=String,
    version=BigInteger,
    hash=String,
    stable_version=BigInteger,
    stable_hash=String,
    attempt=BigInteger,
    percent=Double,
    canaries=String,
)
VERSIONS = _table(
    "onceward_config_versions",
    {"version": BigInteger},
    hash=String,
    published_at=Double,
    files=BigInteger,
    size=BigInteger,
    author=String,
    message=String,
    copy_of=BigInteger,
    released=Boolean,
    rejected=Boolean,
)
BLOBS = _table("onceward_config_blobs", {"hash": String, "part": BigInteger}, data=BLOB)
NODES = _table(
    "onceward_config_nodes",
    {"node": String},
    ack_version=BigInteger,
    ack_hash=String,
    rejected=String,
    applying=String,
    reason=String,
    trouble=String,
    mode=String,
    online_until=Double,
    heard_at=Double,
)
EVENTS = _table("onceward_config_events", {"id": String}, happened_at=Double, event=String)
