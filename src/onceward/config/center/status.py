"""A config's status: the state of each node, of the canary and of the staged rollout."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, exists, func, select

from onceward.config import labels
from onceward.config.answers import (
    STATES,
    Canary,
    ConfigSummary,
    DueVersion,
    NodeStatus,
    StagedRollout,
    Status,
)
from onceward.config.center import events, rollouts
from onceward.config.center.rollouts import Rollout
from onceward.config.center.tables import CONFIGS, NODES, now, shown
from onceward.config.labels import Labels
from onceward.errors import NotFound, StoreUnavailable

# Returns for how many seconds this replica has run, and reached its store, without a break.
Uptime = Callable[[], float]

# An agent that has lost its connection, or is restarted, is back within this time.
_TIME_TO_RECONNECT = 10.0
# A node that no center saw leave may be on a replica that has lost its store. That one takes up to
# this long to notice, and to send its nodes away.
_TIME_TO_BE_SENT_AWAY = 25.0
# After a long outage, an agent's connect time-out and its pause add up to less than this.
_TIME_TO_FIND_CENTER = 40.0
# Both times grow by this for each node, since a whole fleet may be queuing for its handshakes.
_TIME_PER_NODE = 0.002
# Agents' pauses are shorter than this, so most are back by then. `--wait` waits no longer.
_TIME_TO_RETURN = 12.0


def _runs_smoothly(version: object, hash_: object, at: object) -> ColumnElement[bool]:
    """Return the condition that a node is online, has this version, and has nothing to tell."""
    holds = (NODES.c.ack_version == version) & (NODES.c.ack_hash == hash_)
    health = func.coalesce(NODES.c.health, "")
    is_well = (NODES.c.trouble == "") & (health != "waiting") & (health != "failing")
    return holds & is_well & (NODES.c.applying == "") & (NODES.c.online_until > at)


_REPORTS = select(
    *NODES.c["node", "ack_version", "ack_hash", "rejected", "applying", "reason", "trouble"],
    *NODES.c["mode", "online_until", "heard_at", "labels", "health", "left_at"],
)
_IS_OURS = NODES.c.config == bindparam("config")
_HAS_APPLIED = _runs_smoothly(bindparam("version"), bindparam("hash"), bindparam("at"))
_OUR_REPORTS = _REPORTS.where(_IS_OURS)
_OUR_OTHER_REPORTS = _OUR_REPORTS.where(~_HAS_APPLIED)
_COUNT_APPLIED = select(func.count()).where(_IS_OURS, _HAS_APPLIED)


class Verdict(NamedTuple):
    """What the canaries say of the version on trial."""

    state: str
    """One of running, passed and halted."""
    cause: str = ""
    """What the nodes in `reason` did."""
    reason: str | None = None
    error: str | None = None
    """The error of the first of those nodes."""


class Survey:
    """The state of a config's nodes at one moment, worked out from their stored reports."""

    def __init__(
        self, rollout: Rollout, at: float, rows: Sequence[Any], unlisted: int, uptime: float
    ) -> None:
        """`unlisted` counts the nodes that have applied the newest version, and have no row."""
        self.rollout, self.at, self.uptime, self._unlisted = rollout, at, uptime, unlisted
        self._rows = sorted(rows, key=itemgetter(0))
        self.nodes = [_node(rollout, at, row) for row in self._rows]

    @property
    def canaries(self) -> list[NodeStatus]:
        return [node for node in self.nodes if node.canary]

    @functools.cached_property
    def verdict(self) -> Verdict:
        ours, known = self.canaries, {node.node for node in self.nodes}
        pairs = zip(self.nodes, self._rows, strict=True)
        silent = [
            n.node for n, row in pairs if n.state == "offline" and n.canary and self._is_silent(row)
        ]
        errors = {node.node: node.error for node in ours if node.health != "failing"}
        for state, names, cause in (
            ("halted", [n.node for n in ours if n.last_word == "rejected"], "rejected it"),
            ("halted", [n.node for n in ours if n.health == "failing"], "failed the health check"),
            ("halted", silent, "went silent"),
            ("halted", sorted(self.rollout.canaries - known), "left the status"),
            ("running", [n.node for n in ours if n.state == "offline"], "did not reconnect yet"),
            ("running", [n.node for n in ours if n.state == "pending"], "did not answer yet"),
        ):
            if names:
                more = f" and {len(names) - 3} more" if len(names) > 3 else ""
                reason = f"{', '.join(names[:3])}{more} {cause}"
                return Verdict(state, cause, reason, errors.get(names[0]))
        if not ours:
            return Verdict("halted", "no labels match", "none of its nodes has the labels any more")
        return Verdict("passed")

    def is_fleet_reconnecting(self, selector: Labels) -> bool:
        """Return whether over a tenth of the nodes with these labels are about to come back."""
        pairs = zip(self.nodes, self._rows, strict=True)
        ours = [(n.state, row) for n, row in pairs if selector <= _labels_of(row.labels)[0]]
        away = sum(state == "offline" and not self._is_silent(row) for state, row in ours)
        return 10 * away > away + sum(state != "offline" for state, _ in ours)

    def _is_silent(self, row: Any) -> bool:
        """Return whether a node has been away too long for a center's outage to explain it."""
        # The time is 0 for a node that has disconnected, or that a center saw go silent.
        lapsed_at = row.online_until and row.online_until + _TIME_TO_BE_SENT_AWAY
        gone_at = lapsed_at or row.left_at or row.heard_at
        queuing, has_found_us = (
            _TIME_PER_NODE * len(self._rows),
            row.heard_at > self.at - self.uptime,
        )
        could_find_us = has_found_us or self.uptime > _TIME_TO_FIND_CENTER + queuing
        return bool(self.at > gone_at + _TIME_TO_RECONNECT + queuing and could_find_us)

    def summary(self) -> ConfigSummary:
        rollout, counts = self.rollout, _counts(self.nodes, self._unlisted)
        return ConfigSummary(
            rollout.config, rollout.version, self._canary(), counts, self._staged(), self._due()
        )

    def status(self, recent: list[dict[str, Any]], *, is_brief: bool) -> Status:
        rollout, nodes, is_recovering = self.rollout, self.nodes, self.uptime < _TIME_TO_RETURN
        return Status(
            name=rollout.config,
            version=rollout.version,
            hash=rollout.hash,
            stable_version=rollout.stable.version,
            attempt=rollout.attempt,
            canary=self._canary(),
            counts=_counts(nodes, self._unlisted),
            returning=sum(0 < row.online_until <= self.at for row in self._rows) * is_recovering,
            nodes=[node for node in nodes if node.state != "applied"] if is_brief else nodes,
            events=recent,
            due=self._due(),
            rollout=self._staged(),
        )

    def _due(self) -> list[DueVersion]:
        groups = defaultdict(list)
        for node in self.nodes:
            groups[node.due_version].append(node)
        return [
            DueVersion(each.version, each.where, _counts(groups[each.version], self._unlisted))
            for each in self.rollout.live  # of which there is one if any node is unlisted
        ]

    def _canary(self) -> Canary | None:
        rollout = self.rollout
        if not rollout.candidate or rollout.running_stages:
            return None
        verdict = self.verdict
        return Canary(rollout.percent, len(rollout.canaries), verdict.state, verdict.reason)

    def _staged(self) -> StagedRollout | None:
        if not (stages := self.rollout.stages):
            return None
        ours = self.canaries
        return StagedRollout(
            version=stages.version,
            where=stages.where,
            state=stages.state.value,
            stages=list(stages.shares),
            stage=stages.index + 1,
            bake=stages.bake,
            bake_left=max(self.rollout.baked_at - self.at, 0.0),
            nodes=len(ours),
            applied=sum(node.state == "applied" for node in ours),
            reason=self.verdict.reason if stages.is_running else stages.reason,
        )


def unknown(config: str) -> NotFound:
    return NotFound(f"there is no config named {config}")


def _always_up() -> float:
    return math.inf


def survey(
    db: Connection, rollout: Rollout, uptime: Uptime = _always_up, *, is_brief: bool = False
) -> Survey:
    """Read the nodes' reports. A brief survey only counts those that have applied, if it can."""
    at, is_brief = now(db), is_brief and rollout.version == rollout.stable.version > 0
    given = {"config": rollout.config, "version": rollout.version, "hash": rollout.hash, "at": at}
    rows = db.execute(_OUR_OTHER_REPORTS if is_brief else _OUR_REPORTS, given).all()
    # The count comes last, so a node that acknowledges in between is seen twice and not missed.
    unlisted = db.execute(_COUNT_APPLIED, given).scalar_one() if is_brief else 0
    if not rows and not rollout.version:
        raise unknown(rollout.config)
    return Survey(rollout, at, rows, unlisted, uptime())


def read(
    db: Connection, config: str, uptime: Uptime = _always_up, is_brief: bool = False
) -> Status:
    """Return a config's status. A brief one counts the nodes that have applied, and lists none."""
    found = survey(db, rollouts.read(db, config), uptime, is_brief=is_brief)
    return found.status(events.read(db, config), is_brief=is_brief)


def matching(db: Connection, config: str, selector: Labels, *, is_online: bool) -> list[str]:
    """Return the nodes that have these labels: all that are known, or only the online ones."""
    listing = select(NODES.c.node, NODES.c.labels).where(NODES.c.config == config)
    rows = db.execute(listing.where(NODES.c.online_until > now(db)) if is_online else listing)
    return [node for node, text in rows if selector <= labels.parse(text or "")]


def read_summaries(db: Connection, uptime: Uptime = _always_up) -> list[ConfigSummary]:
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
    for row in db.execute(_REPORTS.add_columns(NODES.c.config).where(~is_left_out)):
        reports[row.config].append(row)
    counting = select(NODES.c.config, func.count()).where(is_left_out).group_by(NODES.c.config)
    unlisted = {row[0]: row[1] for row in db.execute(counting)}
    summaries = []
    for name in sorted({*known, *reports}):
        if isinstance(rollout := known.get(name, Rollout(name)), StoreUnavailable):
            raise rollout
        found = Survey(rollout, at, reports[name], unlisted.get(name, 0), uptime())
        summaries.append(found.summary())
    return summaries


def _counts(nodes: Sequence[NodeStatus], unlisted: int) -> dict[str, int]:
    states = Counter(node.state for node in nodes) + Counter(applied=unlisted)
    return {state: states[state] for state in STATES}


@functools.lru_cache(maxsize=4096)
def _labels_of(text: str | None) -> tuple[Labels, dict[str, str]]:
    found = labels.parse(text or "")
    return found, dict(sorted(found))


def _node(rollout: Rollout, at: float, row: Sequence[Any]) -> NodeStatus:
    node, version, hash_, rejected, applying, reason, trouble, mode, online_until = row[:9]
    heard_at, (its_labels, listed_labels), health = row[9], _labels_of(row[10]), row[11]
    due, is_online, last_word, why = rollout.due(node, its_labels), online_until > at, "none", None
    state = "pending"
    if not due.version:
        why = "no version is for its labels" if rollout.releases else None
    elif version == due.version and hash_ == due.hash:
        last_word = "applied"
        if health == "failing":
            state, why = "unhealthy", "its health check fails"
        elif health == "waiting":
            why = "its health is not checked yet"
        elif not (trouble or applying):
            state = "applied"
    elif applying == due.id:
        last_word, why = "applying", None if is_online else "it went silent while applying"
    elif rejected == due.id:
        state = last_word = "rejected"
        why = shown(reason) or "no reason was given"
    trouble = trouble and shown(trouble)
    return NodeStatus(
        node=node,
        state=state if is_online else "offline",
        last_word=last_word,
        ack_version=version,
        due_version=due.version,
        canary=due.version == rollout.version and node in rollout.canaries,
        error=f"{why}; {trouble}" if why and trouble else why or trouble or None,
        mode=mode,
        seen_at=heard_at,
        labels=listed_labels,
        health=health or None if last_word == "applied" else None,
    )
