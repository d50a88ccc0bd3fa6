"""A config's rollout, which says which version each node is due, and its row in the database."""

import functools
import json
import math
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, Row, select

from onceward.config.center.tables import CONFIGS
from onceward.errors import StoreUnavailable
from onceward.keys.identity import digest
from onceward.keys.records import new_token
from onceward.storage.sql import dialects
from onceward.versions import insert_once


class Offer(NamedTuple):
    """The version that a node is due."""

    version: int
    hash: str
    id: str
    """A node names this id when it rejects. It changes when an operator asks for another try."""


class Rollout(msgspec.Struct, frozen=True, dict=True):
    """A config's newest and stable versions, and its canaries. An unknown config has version 0."""

    config: str
    stamp: str = ""
    version: int = 0
    hash: str = ""
    stable_version: int = 0
    stable_hash: str = ""
    attempt: int = 0
    percent: float = 0.0
    canaries: frozenset[str] = frozenset()

    @property
    def is_canary(self) -> bool:
        return self.version != self.stable_version

    def due(self, node: str | None) -> Offer:
        return self._offers[node in self.canaries]

    @functools.cached_property
    def _offers(self) -> list[Offer]:
        both = (self.stable_version, self.stable_hash), (self.version, self.hash)
        return [Offer(n, hash_, f"{n}.{self.attempt}.{hash_[:16]}") for n, hash_ in both]

    def changed(self, **changes: Any) -> "Rollout":
        return msgspec.structs.replace(self, stamp=new_token(), **changes)

    def released(self) -> "Rollout":
        return self.changed(
            stable_version=self.version, stable_hash=self.hash, percent=0.0, canaries=frozenset()
        )


def choose_canaries(config: str, nodes: Collection[str], percent: float) -> frozenset[str]:
    """Choose the same nodes each time, so that a fix reaches those that got the bad version."""
    count = math.ceil(Fraction(str(percent)) * len(nodes) / 100)
    return frozenset(sorted(nodes, key=lambda node: digest(config, node))[:count])


def read(db: Connection, config: str) -> Rollout:
    row = db.execute(select(CONFIGS).where(CONFIGS.c.config == config)).first()
    return _of(row) if row else Rollout(config)


def lock(db: Connection, config: str) -> Rollout:
    locking = select(CONFIGS).where(CONFIGS.c.config == config).with_for_update()
    if not (row := db.execute(locking).first()):
        insert_once(db, CONFIGS, _row(Rollout(config)))
        row = db.execute(locking).one()
    return _of(row)


def save(db: Connection, rollout: Rollout) -> None:
    db.execute(CONFIGS.update().where(CONFIGS.c.config == rollout.config), _row(rollout))


def read_each(db: Connection, configs: Sequence[str]) -> dict[str, Rollout | StoreUnavailable]:
    """Return each config's rollout, or the error if its row is damaged, which stops no other."""
    found: dict[str, Rollout | StoreUnavailable] = {name: Rollout(name) for name in configs}
    for row in _rows_of(db, configs, *CONFIGS.c):
        try:
            found[row.config] = _of(row)
        except StoreUnavailable as damage:
            found[row.config] = damage
    return found


def stamps(db: Connection, configs: Sequence[str]) -> dict[str, str]:
    return {row.config: row.stamp for row in _rows_of(db, configs, *CONFIGS.c["config", "stamp"])}


def _rows_of(db: Connection, configs: Sequence[str], *columns: Any) -> Iterator[Row[Any]]:
    for some in dialects.in_lists(configs):
        yield from db.execute(select(*columns).where(CONFIGS.c.config.in_(some)))


def _of(row: Row[Any]) -> Rollout:
    fields: dict[str, Any] = row._asdict()
    try:
        fields["canaries"] = frozenset(json.loads(row.canaries))
    except (ValueError, TypeError):
        raise StoreUnavailable(f"the stored row of {row.config} is damaged") from None
    return Rollout(**fields)


def _row(rollout: Rollout) -> dict[str, Any]:
    return msgspec.structs.asdict(rollout) | {"canaries": json.dumps(sorted(rollout.canaries))}
