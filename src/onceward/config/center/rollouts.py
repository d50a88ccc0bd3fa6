"""A config's rollout, which says which version each node is due, and its row in the database."""

import functools
import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, Executable, Row, bindparam, select

from onceward.config import labels
from onceward.config.center.stages import Stages, State
from onceward.config.center.tables import CONFIGS
from onceward.config.labels import NO_LABELS, Labels
from onceward.errors import StoreUnavailable
from onceward.keys.identity import digest
from onceward.keys.records import new_token
from onceward.storage.sql import dialects
from onceward.versions import insert_once

_IS_OURS = CONFIGS.c.config == bindparam("name")
_READ, _SAVE = select(CONFIGS).where(_IS_OURS), CONFIGS.update().where(_IS_OURS)
_LOCK = _READ.with_for_update()
_READ_EACH = select(CONFIGS).where(CONFIGS.c.config.in_(bindparam("names")))
_STAMPS = _READ_EACH.with_only_columns(CONFIGS.c.config, CONFIGS.c.stamp)
_WITH_CANDIDATES = select(CONFIGS.c.config).where(CONFIGS.c.percent > 0)


class Release(msgspec.Struct, frozen=True, dict=True):
    """A version, and the nodes that it is for."""

    version: int
    hash: str
    layout_id: str = ""
    where: str = ""
    """The labels that a node needs, as `labels.text_of` writes them."""

    @functools.cached_property
    def selector(self) -> Labels:
        return labels.parse(self.where)

    def covers(self, other: "Release") -> bool:
        """Return whether this is for every node that the other one is for."""
        return self.selector <= other.selector

    def overlaps(self, other: "Release") -> bool:
        """Return whether some node could be one that both are for."""
        return labels.overlap(self.selector, other.selector)

    def has_files_of(self, other: "Release") -> bool:
        return (self.hash, self.layout_id) == (other.hash, other.layout_id)


NO_RELEASE = Release(0, "")


class Offer(NamedTuple):
    """The version that a node is due."""

    version: int
    hash: str
    layout_id: str
    id: str
    """A node names this id when it rejects. It changes when an operator asks for another try."""


class Rollout(msgspec.Struct, frozen=True, dict=True):
    """The versions of a config that nodes are due. An unknown config has version 0."""

    config: str
    stamp: str = ""
    version: int = 0
    """The newest version, which may have been rolled back or be for only some nodes."""
    hash: str = ""
    attempt: int = 0
    releases: tuple[Release, ...] = ()
    """The good versions, newest first. A node is due the first one that matches its labels."""
    candidate: Release | None = None
    """The version on trial, which only the canaries are due."""
    percent: float = 0.0
    canaries: frozenset[str] = frozenset()
    stages: Stages | None = None
    """The last staged rollout, until another version is published."""
    purged: int = 0
    """The highest version that has been purged."""

    @property
    def stable(self) -> Release:
        """The version for a node that has no labels and is no canary."""
        return self.release_for(None, NO_LABELS)

    @property
    def live(self) -> tuple[Release, ...]:
        """Every version that some node can be due, newest first."""
        return (self.candidate, *self.releases) if self.candidate else self.releases

    @property
    def running_stages(self) -> Stages | None:
        return self.stages if self.stages and self.stages.is_running else None

    @functools.cached_property
    def baked_at(self) -> float:
        """When the stage that is baking may end, or 0 if there is none."""
        return self.stages.due_at if self.stages and self.stages.state is State.BAKING else 0.0

    def release_for(self, node: str | None, its_labels: Labels) -> Release:
        if node in self.canaries and self.candidate and self.candidate.selector <= its_labels:
            return self.candidate
        return self._release_for_labels(its_labels)

    @functools.cached_property
    def _release_for_labels(self) -> Callable[[Labels], Release]:
        """Finds the first release that matches, without trying those for other labels."""
        by_label: dict[object, list[tuple[int, Release]]] = {}
        for rank, release in enumerate(self.releases):
            by_label.setdefault(min(release.selector, default=None), []).append((rank, release))

        def find(its_labels: Labels) -> Release:
            near = (each for label in (None, *its_labels) for each in by_label.get(label, ()))
            matching = (each for each in near if each[1].selector <= its_labels)
            return min(matching, default=(0, NO_RELEASE))[1]

        return functools.lru_cache(maxsize=4096)(find)

    def due(self, node: str | None, its_labels: Labels) -> Offer:
        return self._only_offer or self._offers[self.release_for(node, its_labels).version]

    @functools.cached_property
    def _offers(self) -> dict[int, Offer]:
        return {
            r.version: Offer(
                r.version, r.hash, r.layout_id, f"{r.version}.{self.attempt}.{r.hash[:16]}"
            )
            for r in (*self.live, NO_RELEASE)
        }

    @functools.cached_property
    def _only_offer(self) -> Offer | None:
        """The offer for every node, if they all get the same one, as they usually do."""
        return self._offers[self.stable.version] if self.live == (self.stable,) else None

    def changed(self, **changes: Any) -> "Rollout":
        return msgspec.structs.replace(self, stamp=new_token(), **changes)

    def without_candidate(self, **changes: Any) -> "Rollout":
        return self.changed(candidate=None, percent=0.0, canaries=frozenset(), **changes)

    def released(self, release: Release, **changes: Any) -> "Rollout":
        return self.without_candidate(releases=reachable([release, *self.releases]), **changes)


def reachable(releases: Iterable[Release]) -> tuple[Release, ...]:
    """Leave out each release that no node can get, because one before it covers it."""
    kept: dict[str, Release] = {}
    for release in releases:
        if release.where not in kept and not any(each.covers(release) for each in kept.values()):
            kept[release.where] = release
    return tuple(kept.values())


def choose_canaries(config: str, nodes: Collection[str], percent: float) -> frozenset[str]:
    """Choose the same nodes each time, so that a fix reaches those that got the bad version."""
    count = math.ceil(Fraction(str(percent)) * len(nodes) / 100)
    return frozenset(sorted(nodes, key=lambda node: digest(config, node))[:count])


def read(db: Connection, config: str) -> Rollout:
    row = db.execute(_READ, {"name": config}).first()
    return _of(row) if row else Rollout(config)


def lock(db: Connection, config: str) -> Rollout:
    if not (row := db.execute(_LOCK, {"name": config}).first()):
        insert_once(db, CONFIGS, _row(Rollout(config)))
        row = db.execute(_LOCK, {"name": config}).one()
    return _of(row)


def save(db: Connection, rollout: Rollout) -> None:
    db.execute(_SAVE, _row(rollout) | {"name": rollout.config})


def with_candidates(db: Connection) -> Sequence[str]:
    """Return the configs that have a canary or a staged rollout."""
    return db.scalars(_WITH_CANDIDATES).all()


def read_each(db: Connection, configs: Sequence[str]) -> dict[str, Rollout | StoreUnavailable]:
    """Return each config's rollout, or the error if its row is damaged, which stops no other."""
    found: dict[str, Rollout | StoreUnavailable] = {name: Rollout(name) for name in configs}
    for row in _rows_of(db, configs, _READ_EACH):
        try:
            found[row.config] = _of(row)
        except StoreUnavailable as damage:
            found[row.config] = damage
    return found


def stamps(db: Connection, configs: Sequence[str]) -> dict[str, str]:
    return {row.config: row.stamp for row in _rows_of(db, configs, _STAMPS)}


def _rows_of(db: Connection, configs: Sequence[str], query: Executable) -> Iterator[Row[Any]]:
    for some in dialects.in_lists(configs):
        yield from db.execute(query, {"names": some})


class _Plan(msgspec.Struct):
    """What the column `plan` holds. It counts only while it has the row's stamp."""

    stamp: str
    releases: tuple[Release, ...]
    candidate: Release | None
    stages: Stages | None = None
    purged: int = 0


def _of(row: Row[Any]) -> Rollout:
    try:
        canaries = frozenset(json.loads(row.canaries))
        plan = row.plan and msgspec.json.decode(row.plan, type=_Plan)
    except (ValueError, TypeError, msgspec.DecodeError):
        raise StoreUnavailable(f"the stored row of {row.config} is damaged") from None
    if not plan or plan.stamp != row.stamp:  # version 0.5 was the last to write this row
        stable = (Release(row.stable_version, row.stable_hash),) if row.stable_version else ()
        plan = _Plan(row.stamp, stable, Release(row.version, row.hash) if row.percent else None)
    fields = {name: getattr(row, name) for name in ("config", "version", "hash", "attempt")}
    return Rollout(**fields, percent=row.percent, canaries=canaries, **msgspec.structs.asdict(plan))


def _row(rollout: Rollout) -> dict[str, Any]:
    fields = msgspec.structs.asdict(rollout)
    plan = _Plan(*(fields[name] for name in _Plan.__struct_fields__))
    return {name: value for name, value in fields.items() if name in CONFIGS.c} | {
        "stable_version": rollout.stable.version,
        "stable_hash": rollout.stable.hash,
        "canaries": json.dumps(sorted(rollout.canaries)),
        "plan": json.dumps(msgspec.to_builtins(plan)),  # in ASCII, which any database holds
    }
