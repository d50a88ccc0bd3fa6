"""Which nodes really run a config."""

from collections import Counter
from typing import Any

from sqlalchemy import Connection, select

from onceward.config.answers import STATES, Canary, Node, Status, Summary
from onceward.config.center import events, rollouts
from onceward.config.center.database import now
from onceward.config.center.rollouts import Rollout
from onceward.config.center.tables import CONFIGS, NODES
from onceward.errors import NotFound


def unknown(config: str) -> NotFound:
    return NotFound(f"there is no config named {config}")


def read(db: Connection, config: str) -> Status:
    # The nodes first: against an older rollout, a node would be current that is not.
    rows = db.execute(select(NODES).where(NODES.c.config == config)).all()
    rollout, at = rollouts.read(db, config), now(db)
    if not rows and not rollout.version:
        raise unknown(config)
    nodes = [_node(rollout, at, *row[1:]) for row in sorted(rows, key=lambda row: row[1])]
    states = Counter(node.state for node in nodes)
    return Status(
        name=config,
        version=rollout.version,
        hash=rollout.hash,
        stable_version=rollout.stable_version,
        attempt=rollout.attempt,
        canary=_canary(rollout, nodes) if rollout.is_canary else None,
        counts={state: states[state] for state in STATES},
        nodes=nodes,
        events=events.read(db, config),
    )


def online(db: Connection, config: str) -> list[str]:
    ours = select(NODES.c.node).where(NODES.c.config == config)
    return list(db.scalars(ours.where(NODES.c.online_until > now(db))))


def of_all(db: Connection) -> list[Summary]:
    names = db.scalars(select(CONFIGS.c.config).union(select(NODES.c.config))).all()
    statuses = (read(db, name) for name in sorted(names))
    return [Summary(its.name, its.version, its.canary, its.counts) for its in statuses]


def note_halt(db: Connection, status: Status) -> None:
    assert status.canary
    message = f"the canary of version {status.version} halted: {status.canary.reason}"
    fields: dict[str, Any] = {"version": status.version, "attempt": status.attempt}
    events.note(db, status.name, "halted", fields, message, **fields)


def has_unnoted_halt(status: Status) -> bool:
    this = {"type": "halted", "version": status.version, "attempt": status.attempt}.items()
    is_halted = status.canary is not None and status.canary.state == "halted"
    return is_halted and not any(this <= event.items() for event in status.events)


def _node(
    rollout: Rollout,
    at: float,
    node: str,
    version: int,
    hash_: str,
    rejected: str,
    reason: str,
    trouble: str,
    mode: str,
    online_until: float,
    heard_at: float,
) -> Node:
    due = rollout.due(node)
    is_current = due.version > 0 and (version, hash_) == (due.version, due.hash)
    has_rejected = rejected == due.id and not is_current
    why = (reason or "no reason was given") if has_rejected else None
    if online_until <= at:
        state = "offline"
    elif has_rejected:
        state = "rejected"
    else:
        state = "applied" if is_current and not trouble else "pending"
    return Node(
        node=node,
        state=state,
        ack_version=version,
        due_version=due.version,
        canary=node in rollout.canaries,
        error="; ".join(filter(None, (why, trouble))) or None,
        mode=mode,
        seen_at=heard_at,
    )


def _canary(rollout: Rollout, nodes: list[Node]) -> Canary:
    canaries = [node for node in nodes if node.canary]
    for state, node_state, verb in (
        ("halted", "rejected", "rejected it"),
        ("halted", "offline", "went silent"),
        ("running", "pending", "did not answer yet"),
    ):
        if names := [node.node for node in canaries if node.state == node_state]:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            reason = f"{', '.join(names[:3])}{more} {verb}"
            return Canary(rollout.percent, len(canaries), state, reason)
    if not canaries:
        return Canary(rollout.percent, 0, "halted", "its nodes were forgotten")
    return Canary(rollout.percent, len(canaries), "passed", None)
