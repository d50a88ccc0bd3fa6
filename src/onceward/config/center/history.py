"""A config's versions and their files in the database.

Each distinct content is stored once for a config, under its SHA-256. A version's manifest is stored
in the same way, and its hash is the version's hash.
"""

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from sqlalchemy import Connection, Row, func, select

from onceward.config import bundle
from onceward.config.answers import HistoryEntry
from onceward.config.bundle import Config, Files
from onceward.config.center import rollouts, status
from onceward.config.center.tables import BLOBS, NODES, VERSIONS, shown
from onceward.errors import NotFound, StoreUnavailable
from onceward.runtime.durations import iso
from onceward.storage.sql import dialects

_version = VERSIONS.c.version

# This is well under the smallest default packet limit of any MySQL.
_PART_BYTES = 512 << 10
# An allowance for the rest of a part's row, with a config's longest name.
_ROW_BYTES = 1000


def read(db: Connection, config: str, limit: int, before: int | None = None) -> list[HistoryEntry]:
    listing = select(VERSIONS).where(VERSIONS.c.config == config).order_by(_version.desc())
    rows = db.execute((listing.where(_version < before) if before else listing).limit(limit)).all()
    if not rows and not rollouts.read(db, config).version:
        raise status.unknown(config)
    return [
        HistoryEntry(
            version=row.version,
            hash=row.hash,
            published_at=iso(row.published_at),
            files=row.files,
            size=row.size,
            author=shown(row.author),
            message=shown(row.message),
            copy_of=row.copy_of or None,
            released=row.released,
            rejected=row.rejected,
        )
        for row in rows
    ]


def hash_at(db: Connection, config: str, version: int) -> str | None:
    hash_: str | None = db.scalar(
        select(VERSIONS.c.hash).where(VERSIONS.c.config == config, _version == version)
    )
    return hash_


def load(db: Connection, config: str, version: int) -> Config:
    if not (hash_ := hash_at(db, config, version)):
        raise NotFound(f"{config} has no version {version}")
    return Config(version, hash_, load_files(db, config, hash_))


def load_pair(
    db: Connection, config: str, old: int | None, new: int | None
) -> tuple[Config, Config]:
    """Load two versions to compare, by default the newest and the one before it."""
    if not (newest := rollouts.read(db, config).version):
        raise status.unknown(config)
    new = newest if new is None else new
    after = load(db, config, new)
    old = new - 1 if old is None else old
    return load(db, config, old) if old else bundle.NO_CONFIG, after


def mark(db: Connection, config: str, version: int, **flags: bool) -> None:
    db.execute(VERSIONS.update().where(VERSIONS.c.config == config, _version == version), flags)


def record_verdict(db: Connection, rollout: rollouts.Rollout) -> None:
    """Record whether more nodes rejected the stable version than applied it.

    This must happen before a new version replaces those nodes' reports.
    """
    config, version = rollout.config, rollout.stable_version
    ours = select(func.count()).where(NODES.c.config == config)
    applied = db.execute(ours.where(NODES.c.ack_version == version)).scalar_one()
    against = db.execute(ours.where(NODES.c.rejected.startswith(f"{version}."))).scalar_one()
    if version and (applied or against):
        mark(db, config, version, rejected=against > applied)


def last_good(db: Connection, config: str, other_than: str = "") -> tuple[int, str] | None:
    """Return the newest version that went to all nodes and was not rejected, with its hash."""
    good = select(_version, VERSIONS.c.hash).where(VERSIONS.c.released, ~VERSIONS.c.rejected)
    good = good.where(VERSIONS.c.config == config, VERSIONS.c.hash != other_than)
    row = db.execute(good.order_by(_version.desc()).limit(1)).first()
    return (row.version, row.hash) if row else None


def save_files(db: Connection, config: str, files: Files, manifest: bytes) -> None:
    """Store the contents that the config does not have yet. The caller must hold its lock."""
    blobs = {hash_: files[path] for path, hash_ in bundle.read_manifest(manifest).items()}
    blobs[bundle.sha256(manifest)] = manifest
    kept = {row.hash for row in _blob_rows(db, config, blobs, BLOBS.c.hash)}
    parts: list[dict[str, Any]] = [
        {"config": config, "hash": hash_, "part": part, "data": packed[start : start + _PART_BYTES]}
        for hash_ in blobs.keys() - kept
        for packed in [zlib.compress(blobs[hash_], 1)]
        for part, start in enumerate(range(0, len(packed), _PART_BYTES))
    ]
    if dialects.family(db.dialect) == "mysql":  # the other drivers send many rows at once
        dialects.insert_all(db, BLOBS, parts, [_ROW_BYTES + len(each["data"]) for each in parts])
    elif parts:
        db.execute(BLOBS.insert(), parts)


def load_files(db: Connection, config: str, hash_: str) -> Files:
    listed = bundle.read_manifest(_load_blobs(db, config, [hash_])[hash_])
    blobs = _load_blobs(db, config, set(listed.values()))
    return {path: blobs[each] for path, each in listed.items()}


def _load_blobs(db: Connection, config: str, hashes: Collection[str]) -> dict[str, bytes]:
    parts: defaultdict[str, dict[int, bytes]] = defaultdict(dict)
    for row in _blob_rows(db, config, hashes, BLOBS):
        parts[row.hash][row.part] = row.data
    try:
        return {
            hash_: zlib.decompress(b"".join(data for _, data in sorted(parts[hash_].items())))
            for hash_ in hashes
        }
    except zlib.error:
        raise StoreUnavailable(f"the stored files of {config} are missing or damaged") from None


def _blob_rows(
    db: Connection, config: str, hashes: Collection[str], what: Any
) -> Iterator[Row[Any]]:
    for some in dialects.in_lists(list(hashes)):
        yield from db.execute(select(what).where(BLOBS.c.config == config, BLOBS.c.hash.in_(some)))
