"""A config's status: the state of each node and of the canary, and the recent events."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from sqlalchemy import ColumnElement, Connection, exists, func, select, true

from onceward.config.answers import STATES, Canary, ConfigSummary, NodeStatus, Status
from onceward.config.center import rollouts
from onceward.config.center.rollouts import Rollout
from onceward.config.center.tables import CONFIGS, EVENTS, NODES, now, shown
from onceward.errors import NotFound, StoreUnavailable
from onceward.keys.identity import digest
from onceward.runtime.durations import iso
from onceward.versions import insert_once

logger = logging.getLogger("onceward")

_REPORTS = select(
    *NODES.c["node", "ack_version", "ack_hash", "rejected", "applying", "reason", "trouble"],
    *NODES.c["mode", "online_until", "heard_at"],
)
_COUNT = select(func.count())

_MAX_EVENTS = 50
_NEWEST_EVENT_FIRST = EVENTS.c.happened_at.desc()


def unknown(config: str) -> NotFound:
    return NotFound(f"there is no config named {config}")


def read(
    db: Connection, config: str, *, is_brief: bool = False, has_just_recovered: bool = False
) -> Status:
    """Return a config's status.

    A brief status counts the nodes that run the newest version without listing them, unless there
    is a canary.
    """
    rollout, at, ours = rollouts.read(db, config), now(db), NODES.c.config == config
    is_brief = is_brief and rollout.version > 0 and not rollout.is_canary
    is_left_out = _runs_smoothly(rollout.version, rollout.hash, at)
    rows = db.execute(_REPORTS.where(ours, ~is_left_out if is_brief else true())).all()
    # The count comes last, so a node that acknowledges in between is seen twice and not missed.
    unlisted = db.execute(_COUNT.where(ours, is_left_out)).scalar_one() if is_brief else 0
    if not rows and not rollout.version:
        raise unknown(config)
    nodes = [_node(rollout, at, row) for row in sorted(rows, key=itemgetter(0))]
    return Status(
        name=config,
        version=rollout.version,
        hash=rollout.hash,
        stable_version=rollout.stable_version,
        attempt=rollout.attempt,
        canary=_canary(rollout, nodes) if rollout.is_canary else None,
        counts=_counts(nodes, unlisted),
        # The time is 0 for a node that has disconnected, or that a center saw go silent.
        returning=sum(0 < row.online_until <= at for row in rows) if has_just_recovered else 0,
        nodes=nodes,
        events=_read_events(db, config),
    )


def online(db: Connection, config: str) -> list[str]:
    ours = select(NODES.c.node).where(NODES.c.config == config)
    return list(db.scalars(ours.where(NODES.c.online_until > now(db))))


def read_summaries(db: Connection) -> list[ConfigSummary]:
    """Return every config's summary. No config needs a statement of its own."""
    known, at = rollouts.read_each(db, db.scalars(select(CONFIGS.c.config)).all()), now(db)
    config = CONFIGS.c
    is_left_out = exists().where(
        config.config == NODES.c.config,
        config.version > 0,
        config.version == config.stable_version,
        _runs_smoothly(config.version, config.hash, at),
    )
    reports = defaultdict(list)
    for *row, name in db.execute(_REPORTS.add_columns(NODES.c.config).where(~is_left_out)):
        reports[name].append(row)
    counting = select(NODES.c.config, func.count()).where(is_left_out).group_by(NODES.c.config)
    unlisted = {row[0]: row[1] for row in db.execute(counting)}
    summaries = []
    for name in sorted({*known, *reports}):
        if isinstance(rollout := known.get(name, Rollout(name)), StoreUnavailable):
            raise rollout
        nodes = [_node(rollout, at, row) for row in sorted(reports[name], key=itemgetter(0))]
        canary = _canary(rollout, nodes) if rollout.is_canary else None
        counts = _counts(nodes, unlisted.get(name, 0))
        summaries.append(ConfigSummary(name, rollout.version, canary, counts))
    return summaries


def _runs_smoothly(version: object, hash_: object, at: float) -> ColumnElement[bool]:
    """Return the condition that a node is online, has this version, and has nothing to tell."""
    holds = (NODES.c.ack_version == version) & (NODES.c.ack_hash == hash_)
    return holds & (NODES.c.trouble == "") & (NODES.c.applying == "") & (NODES.c.online_until > at)


def _counts(nodes: Sequence[NodeStatus], unlisted: int) -> dict[str, int]:
    states = Counter(node.state for node in nodes) + Counter(applied=unlisted)
    return {state: states[state] for state in STATES}


def record_halt(db: Connection, status: Status) -> None:
    assert status.canary
    message = f"the canary of version {status.version} halted: {status.canary.reason}"
    fields: dict[str, Any] = {"version": status.version, "attempt": status.attempt}
    record_event(db, status.name, "halted", fields, message, **fields)


def has_unrecorded_halt(status: Status) -> bool:
    this = {"type": "halted", "version": status.version, "attempt": status.attempt}.items()
    is_halted = status.canary is not None and status.canary.state == "halted"
    return is_halted and not any(this <= event.items() for event in status.events)


def _node(rollout: Rollout, at: float, row: Sequence[Any]) -> NodeStatus:
    node, version, hash_, rejected, applying, reason, trouble, mode, online_until, heard_at = row
    due, is_online, last_word, why = rollout.due(node), online_until > at, "none", None
    if due.version and version == due.version and hash_ == due.hash:
        last_word = "applied"
    elif applying == due.id:
        last_word, why = "applying", None if is_online else "it went silent while applying"
    elif rejected == due.id:
        last_word, why = "rejected", shown(reason) or "no reason was given"
    trouble = trouble and shown(trouble)
    is_settled = last_word == "rejected" or (last_word == "applied" and not (trouble or applying))
    return NodeStatus(
        node=node,
        state="offline" if not is_online else last_word if is_settled else "pending",
        last_word=last_word,
        ack_version=version,
        due_version=due.version,
        canary=node in rollout.canaries,
        error=f"{why}; {trouble}" if why and trouble else why or trouble or None,
        mode=mode,
        seen_at=heard_at,
    )


def _canary(rollout: Rollout, nodes: list[NodeStatus]) -> Canary:
    ours, count = [node for node in nodes if node.canary], len(rollout.canaries)
    for state, names, what in (
        ("halted", [node.node for node in ours if node.last_word == "rejected"], "rejected it"),
        ("halted", [node.node for node in ours if node.state == "offline"], "went silent"),
        ("halted", sorted(rollout.canaries - {node.node for node in ours}), "left the status"),
        ("running", [node.node for node in ours if node.state == "pending"], "did not answer yet"),
    ):
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            return Canary(rollout.percent, count, state, f"{', '.join(names[:3])}{more} {what}")
    return Canary(rollout.percent, count, "passed", None)


def record_event(
    db: Connection, config: str, kind: str, once_for: object, message: str, **fields: Any
) -> None:
    """Record and log an event, once for each `once_for` however many replicas notice it."""
    at = now(db)
    event = json.dumps({"type": kind, "at": iso(at), **fields, "message": message})
    row = {"config": config, "id": digest(kind, once_for).hex(), "happened_at": at, "event": event}
    if not insert_once(db, EVENTS, row):
        return
    logger.log(logging.INFO if kind == "promoted" else logging.WARNING, "%s: %s", config, message)
    ours = EVENTS.c.config == config
    ids = db.scalars(select(EVENTS.c.id).where(ours).order_by(_NEWEST_EVENT_FIRST)).all()
    if old := ids[_MAX_EVENTS:]:
        db.execute(EVENTS.delete().where(ours, EVENTS.c.id.in_(old)))


def _read_events(db: Connection, config: str) -> list[dict[str, Any]]:
    listing = select(EVENTS.c.event).where(EVENTS.c.config == config).order_by(_NEWEST_EVENT_FIRST)
    return [json.loads(event) for event in db.scalars(listing)]
