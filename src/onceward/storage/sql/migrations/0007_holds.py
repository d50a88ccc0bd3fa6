"""Failures that wait in the store, and the keys that they hold."""

import logging

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects import mysql

from onceward.storage.sql.ddl import BLOB, DIGEST, INSTANT, MYSQLS, TEXT, TOKEN, Changes, needed

revision = "0007"
down_revision = "0006"

# A later worker's token begins with a letter that is no hexadecimal digit.
_IS_OLD_MARK = "substr(NEW.token, 1, 1) <> 'w' AND NEW.state IN ('batched', 'alone')"
_REFUSAL = "onceward: this group has held messages, which version 0.5 would overtake: upgrade it"
_FUNCTION = f"""RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE has_holds boolean;
BEGIN
    EXECUTE 'SELECT EXISTS (SELECT 1 FROM ' || quote_ident(TG_TABLE_SCHEMA)
        || '.onceward_holds WHERE group_id = $1)' INTO has_holds USING NEW.group_id;
    IF has_holds THEN RAISE EXCEPTION '{_REFUSAL}'; END IF;
    RETURN NEW;
END $$"""
_NOT_PERMITTED, _TRIGGER_EXISTS = (1142, 1227, 1235, 1419), 1359  # MySQL's
_UNGUARDED = (
    "This database user may not create triggers, so nothing keeps a consumer of version 0.5 from "
    "overtaking held messages: stop all of those before a newer one starts"
)


def upgrade(op: Operations, schema: str | None) -> None:
    changes = Changes(op, schema)
    changes.add_columns("onceward_inbox", sa.Integer, "deaths", "suspicions")
    changes.add_columns("onceward_inbox", INSTANT, "due_at")
    changes.add_columns("onceward_dead_letters", DIGEST, "hold_id")
    changes.add_columns("onceward_dead_letters", sa.Boolean, "is_handled")
    changes.create_index("onceward_dead_letters", "hold_id", "hold_id")
    changes.create_table(
        "onceward_holds",
        needed("id", DIGEST, primary_key=True),
        needed("group_id", DIGEST),
        sa.Column("partition_key", BLOB),
        needed("head", sa.BigInteger),
        needed("tail", sa.BigInteger),
        needed("held_at", INSTANT),
        sa.Column("due_at", INSTANT),
        sa.Column("owner", TOKEN),
        sa.Column("dead_letter_id", DIGEST),
    )
    changes.create_index("onceward_holds", "due_at", "group_id", "due_at")
    changes.create_table(
        "onceward_parked",
        needed("place", sa.LargeBinary().with_variant(mysql.BINARY(24), *MYSQLS), primary_key=True),
        needed("inbox_id", DIGEST),
        needed("wire_id", BLOB),
        sa.Column("partition_key", BLOB),
        sa.Column("headers", TEXT),
        needed("body", BLOB),
        needed("size", sa.Integer, server_default="0"),
        sa.Column("fault", BLOB),
    )
    _keep_out_released_consumers(changes.db, schema)


def _keep_out_released_consumers(db: sa.Connection, schema: str | None) -> None:
    """Refuse version 0.5's marks while their group has a hold, since it would run past that.

    The inbox is the one thing that such a consumer must pass on every broker.
    """
    quote = db.dialect.identifier_preparer.quote_identifier
    prefix = f"{quote(schema)}." if schema else ""
    has_holds = f"EXISTS (SELECT 1 FROM {prefix}onceward_holds WHERE group_id = NEW.group_id)"

    def run(sql: str) -> None:
        db.exec_driver_sql(sql, execution_options={"no_parameters": True})

    if db.dialect.name == "postgresql":
        run(f"CREATE OR REPLACE FUNCTION {prefix}onceward_refuse_old_mark() {_FUNCTION}")
        run(f"DROP TRIGGER IF EXISTS onceward_old_mark ON {prefix}onceward_inbox")
        run(
            f"CREATE TRIGGER onceward_old_mark BEFORE INSERT OR UPDATE ON {prefix}onceward_inbox "
            f"FOR EACH ROW WHEN ({_IS_OLD_MARK}) "
            f"EXECUTE FUNCTION {prefix}onceward_refuse_old_mark()"
        )
        return
    for event in ("INSERT", "UPDATE"):
        name = f"{prefix}onceward_old_mark_{event.lower()}"
        if db.dialect.name == "sqlite":
            run(
                f"CREATE TRIGGER IF NOT EXISTS {name} BEFORE {event} ON onceward_inbox WHEN "
                f"{_IS_OLD_MARK} AND {has_holds} BEGIN SELECT RAISE(ABORT, '{_REFUSAL}'); END"
            )
        # On MySQL a trigger takes a privilege, and ties a dump to its user. So it is made only
        # where a released consumer has run, and where this user may.
        elif db.exec_driver_sql(f"SELECT 1 FROM {prefix}onceward_groups LIMIT 1").first():
            try:
                run(
                    f"CREATE TRIGGER {name} BEFORE {event} ON {prefix}onceward_inbox FOR EACH ROW "
                    f"IF {_IS_OLD_MARK} THEN IF {has_holds} THEN "
                    f"SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = '{_REFUSAL}'; END IF; END IF"
                )
            except sa.exc.DBAPIError as error:
                code = error.orig and error.orig.args[0]
                if code in _NOT_PERMITTED:
                    logging.getLogger("onceward").warning(_UNGUARDED)
                    return
                if code != _TRIGGER_EXISTS:
                    raise
