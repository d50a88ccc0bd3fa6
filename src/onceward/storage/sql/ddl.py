"""What the migrations share. Released migrations depend on it, so its results must not change."""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects import mysql

MYSQLS = ("mysql", "mariadb")
INSTANT = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), *MYSQLS)
DIGEST = sa.LargeBinary().with_variant(mysql.BINARY(16), *MYSQLS)
BLOB = sa.LargeBinary().with_variant(mysql.LONGBLOB, *MYSQLS)
TEXT = sa.Text().with_variant(mysql.LONGTEXT, *MYSQLS)
SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")
NAME, TOKEN = sa.String(255), sa.String(32)

_STORAGE = {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}
_SHORT_LOCK_WAITS = {"postgresql": "SET LOCAL lock_timeout = '1s'", "sqlite": None}


def needed(name: str, kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)


class Changes:
    """Changes to one schema, each of which is safe to make again."""

    def __init__(self, op: Operations, schema: str | None) -> None:
        self._op, self._schema, self.db = op, schema, op.get_bind()

    def create_table(self, table: str, *columns: sa.Column[Any]) -> None:
        options = {f"{db}_{name}": value for db in MYSQLS for name, value in _STORAGE.items()}
        self._op.create_table(table, *columns, schema=self._schema, if_not_exists=True, **options)

    def create_index(self, table: str, suffix: str, *columns: str) -> None:
        name, present = f"{table}_{suffix}", sa.inspect(self.db).get_indexes(table, self._schema)
        if all(index["name"] != name for index in present):
            self._op.create_index(name, table, columns, schema=self._schema)

    def add_columns(self, table: str, kind: Any, *names: str) -> None:
        """Add nullable columns, which takes no time on a table of any size."""
        # An ALTER that waits for its lock keeps running consumers waiting behind it.
        if setting := _SHORT_LOCK_WAITS.get(self.db.dialect.name, "SET lock_wait_timeout = 1"):
            self.db.exec_driver_sql(setting)
        present = {each["name"] for each in sa.inspect(self.db).get_columns(table, self._schema)}
        for name in names:
            if name not in present:
                self._op.add_column(table, sa.Column(name, kind), schema=self._schema)
