"""Which nodes really run a config."""

from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, func, select, true

from onceward.config.answers import STATES, Canary, Node, Status, Summary
from onceward.config.center import events, rollouts
from onceward.config.center.database import now
from onceward.config.center.rollouts import Rollout
from onceward.config.center.tables import CONFIGS, NODES
from onceward.errors import NotFound

_REPORTS = select(
    *NODES.c["node", "ack_version", "ack_hash", "rejected", "applying", "reason", "trouble"],
    *NODES.c["mode", "online_until", "heard_at"],
)
_COUNT = select(func.count())


def unknown(config: str) -> NotFound:
    return NotFound(f"there is no config named {config}")


def read(
    db: Connection, config: str, *, is_brief: bool = False, is_newly_back: bool = False
) -> Status:
    """A brief one only counts the nodes that have applied the newest version, outside a canary."""
    rollout, at, ours = rollouts.read(db, config), now(db), NODES.c.config == config
    is_brief = is_brief and rollout.version > 0 and not rollout.is_canary
    holds = (NODES.c.ack_version == rollout.version) & (NODES.c.ack_hash == rollout.hash)
    is_left_out = (
        holds & (NODES.c.trouble == "") & (NODES.c.applying == "") & (NODES.c.online_until > at)
    )
    rows = db.execute(_REPORTS.where(ours, ~is_left_out if is_brief else true())).all()
    # Counted last: a node that acknowledges in between is then seen twice, and not missed.
    unlisted = db.execute(_COUNT.where(ours, is_left_out)).scalar_one() if is_brief else 0
    if not rows and not rollout.version:
        raise unknown(config)
    nodes = [_node(rollout, at, row) for row in sorted(rows, key=itemgetter(0))]
    states = Counter(node.state for node in nodes) + Counter(applied=unlisted)
    return Status(
        name=config,
        version=rollout.version,
        hash=rollout.hash,
        stable_version=rollout.stable_version,
        attempt=rollout.attempt,
        canary=_canary(rollout, nodes) if rollout.is_canary else None,
        counts={state: states[state] for state in STATES},
        # A node that has hung up, or that a center saw fall silent, has the time 0.
        returning=sum(0 < row.online_until <= at for row in rows) if is_newly_back else 0,
        nodes=nodes,
        events=events.read(db, config),
    )


def online(db: Connection, config: str) -> list[str]:
    ours = select(NODES.c.node).where(NODES.c.config == config)
    return list(db.scalars(ours.where(NODES.c.online_until > now(db))))


def of_all(db: Connection) -> list[Summary]:
    names = db.scalars(select(CONFIGS.c.config).union(select(NODES.c.config))).all()
    statuses = (read(db, name, is_brief=True) for name in sorted(names))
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


def _node(rollout: Rollout, at: float, row: Sequence[Any]) -> Node:
    node, version, hash_, rejected, applying, reason, trouble, mode, online_until, heard_at = row
    due, is_online, word, why = rollout.due(node), online_until > at, "none", None
    if due.version and version == due.version and hash_ == due.hash:
        word = "applied"
    elif applying == due.id:
        word, why = "applying", None if is_online else "it went silent while applying"
    elif rejected == due.id:
        word, why = "rejected", reason or "no reason was given"
    is_settled = word == "rejected" or (word == "applied" and not (trouble or applying))
    return Node(
        node=node,
        state="offline" if not is_online else word if is_settled else "pending",
        last_word=word,
        ack_version=version,
        due_version=due.version,
        canary=node in rollout.canaries,
        error=f"{why}; {trouble}" if why and trouble else why or trouble or None,
        mode=mode,
        seen_at=heard_at,
    )


def _canary(rollout: Rollout, nodes: list[Node]) -> Canary:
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
