"""What an operator should know of a config, besides its versions."""

import json
import logging
from typing import Any

from sqlalchemy import Connection, select

from onceward.config.center.database import now
from onceward.config.center.tables import EVENTS
from onceward.keys.identity import digest
from onceward.runtime.durations import iso
from onceward.versions import insert_once

logger = logging.getLogger("onceward")

_KEPT = 50
_NEWEST_FIRST = EVENTS.c.happened_at.desc()


def note(
    db: Connection, config: str, kind: str, once_for: object, message: str, **fields: Any
) -> None:
    """However many nodes and replicas notice one thing, it makes one event."""
    at = now(db)
    event = json.dumps({"type": kind, "at": iso(at), **fields, "message": message})
    row = {"config": config, "id": digest(kind, once_for).hex(), "happened_at": at, "event": event}
    if not insert_once(db, EVENTS, row):
        return
    logger.log(logging.INFO if kind == "promoted" else logging.WARNING, "%s: %s", config, message)
    ours = EVENTS.c.config == config
    if old := db.scalars(select(EVENTS.c.id).where(ours).order_by(_NEWEST_FIRST)).all()[_KEPT:]:
        db.execute(EVENTS.delete().where(ours, EVENTS.c.id.in_(old)))


def read(db: Connection, config: str) -> list[dict[str, Any]]:
    listing = select(EVENTS.c.event).where(EVENTS.c.config == config).order_by(_NEWEST_FIRST)
    return [json.loads(event) for event in db.scalars(listing)]
