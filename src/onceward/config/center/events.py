"""A config's recent events, such as a halted canary or a rollback."""

import json
import logging
from typing import Any

from sqlalchemy import Connection, bindparam, select

from onceward.config.center.tables import EVENTS, now
from onceward.keys.identity import digest
from onceward.runtime.durations import iso
from onceward.versions import insert_once

logger = logging.getLogger("onceward")

_MAX_EVENTS = 50
_NEWEST_FIRST = EVENTS.c.happened_at.desc()
_READ = select(EVENTS.c.event).where(EVENTS.c.config == bindparam("name")).order_by(_NEWEST_FIRST)
_GOOD_NEWS = ("promoted", "widened", "purged")


def record(
    db: Connection, config: str, kind: str, once_for: object, message: str, **fields: Any
) -> None:
    """Record and log an event, once for each `once_for` however many replicas notice it."""
    at = now(db)
    event = json.dumps({"type": kind, "at": iso(at), **fields, "message": message})
    row = {"config": config, "id": _id(kind, once_for), "happened_at": at, "event": event}
    if not insert_once(db, EVENTS, row):
        return
    logger.log(logging.INFO if kind in _GOOD_NEWS else logging.WARNING, "%s: %s", config, message)
    ours = EVENTS.c.config == config
    ids = db.scalars(select(EVENTS.c.id).where(ours).order_by(_NEWEST_FIRST)).all()
    if old := ids[_MAX_EVENTS:]:
        db.execute(EVENTS.delete().where(ours, EVENTS.c.id.in_(old)))


def is_recorded(db: Connection, config: str, kind: str, once_for: object) -> bool:
    this = EVENTS.c.config == config, EVENTS.c.id == _id(kind, once_for)
    return db.scalar(select(EVENTS.c.id).where(*this)) is not None


def read(db: Connection, config: str) -> list[dict[str, Any]]:
    return [json.loads(event) for event in db.scalars(_READ, {"name": config})]


def _id(kind: str, once_for: object) -> str:
    return digest(kind, once_for).hex()
