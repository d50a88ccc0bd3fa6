"""A config's versions in the database, and which of them are good."""

import json
from typing import Any

import msgspec
from sqlalchemy import Connection, bindparam, case, false, func, select, true

from onceward.config import bundle, labels
from onceward.config.answers import HistoryEntry
from onceward.config.bundle import NO_LAYOUT, Config, Layout
from onceward.config.center import blobs, rollouts, status
from onceward.config.center.rollouts import Release, Rollout
from onceward.config.center.tables import NODES, VERSIONS, now, shown
from onceward.errors import NotFound, StoreUnavailable
from onceward.runtime.durations import iso
from onceward.storage.sql.texts import TextWriter

_version = VERSIONS.c.version
# Version 0.5 left these columns null.
_is_purged = func.coalesce(VERSIONS.c.purged, false())
_where = func.coalesce(VERSIONS.c.selector, "")
_RELEASES = select(_version, VERSIONS.c.hash, func.coalesce(VERSIONS.c.layout_id, ""), _where)
_ENTRIES = select(*(column for column in VERSIONS.c if column is not VERSIONS.c.layout))
_IS_GOOD = VERSIONS.c.released & ~VERSIONS.c.rejected & ~_is_purged
_IS_THIS = (VERSIONS.c.config == bindparam("name")) & (_version == bindparam("number"))
_MARK = VERSIONS.update().where(_IS_THIS)
_FIND = _RELEASES.add_columns(_is_purged).where(_IS_THIS)
_DETAILS = select(VERSIONS.c.size, VERSIONS.c.layout).where(_IS_THIS)
_REPORTED = NODES.c.labels, NODES.c.ack_version, NODES.c.rejected
_ONLINE = func.count(case((NODES.c.online_until > bindparam("at"), 1)))
_TALLY = (
    select(*_REPORTED, _ONLINE, func.count())
    .where(NODES.c.config == bindparam("name"))
    .group_by(*_REPORTED)
)


def read(db: Connection, config: str, limit: int, before: int | None = None) -> list[HistoryEntry]:
    listing = _ENTRIES.where(VERSIONS.c.config == config).order_by(_version.desc())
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
            where=row.selector or "",
            purged=bool(row.purged),
        )
        for row in rows
    ]


def add(
    db: Connection, config: str, release: Release, new: Config, remarks: dict[str, str], **more: Any
) -> None:
    """Add a version's row. `remarks` are its author and message."""
    writer = TextWriter(db)
    entry = {name: writer.stored(" ".join(text.split())) for name, text in remarks.items()} | more
    entry |= {"config": config, "version": release.version, "hash": release.hash}
    entry |= {"files": len(new.files), "size": sum(map(len, new.files.values()))}
    entry |= {"selector": release.where, "layout_id": release.layout_id}
    entry |= {"layout": json.dumps(msgspec.to_builtins(new.layout))}
    db.execute(VERSIONS.insert(), entry | {"published_at": now(db), "rejected": False})


def mark(db: Connection, config: str, version: int, **values: object) -> None:
    db.execute(_MARK, values | {"name": config, "number": version})


def find(db: Connection, config: str, version: int) -> tuple[Release, bool] | None:
    """Return a version, and whether it has been purged."""
    row = db.execute(_FIND, {"name": config, "number": version}).first()
    return (Release(*row[:-1]), bool(row[-1])) if row else None


def require(db: Connection, config: str, version: int) -> Release:
    """Return a version whose files are still there."""
    if not (found := find(db, config, version)):
        raise NotFound(f"{config} has no version {version}")
    if found[1]:
        raise NotFound(f"version {version} of {config} was purged, so its files are gone")
    return found[0]


def details(db: Connection, config: str, version: int) -> tuple[int, Layout]:
    """Return the size of a version's files in bytes, and its layout."""
    if not (row := db.execute(_DETAILS, {"name": config, "number": version}).first()):
        raise StoreUnavailable(f"version {version} of {config} is missing from the store")
    return row.size, msgspec.json.decode(row.layout, type=Layout) if row.layout else NO_LAYOUT


def load(db: Connection, config: str, version: int) -> Config:
    hash_ = require(db, config, version).hash
    files = blobs.load_files(db, config, *blobs.load_manifests(db, config, hash_))
    return Config(version, hash_, files, details(db, config, version)[1])


def load_pair(
    db: Connection, config: str, old: int | None, new: int | None
) -> tuple[Config, Config]:
    """Load two versions to compare, by default the newest and the one before it."""
    if not (newest := rollouts.read(db, config).version):
        raise status.unknown(config)
    after = require(db, config, newest if new is None else new)
    if old is None:
        # A version that was for other nodes is not what this one changed.
        earlier = (each for each in with_files(db, config) if each.version < after.version)
        old = next((each.version for each in earlier if each.covers(after)), 0)
    return load(db, config, old) if old else bundle.NO_CONFIG, load(db, config, after.version)


def with_files(db: Connection, config: str) -> list[Release]:
    """Return the versions that have not been purged, newest first."""
    return _releases(db, config, ~_is_purged)


def record_verdicts(db: Connection, rollout: Rollout, changed: Release) -> None:
    """Record whether most nodes rejected a release, for each that shares nodes with `changed`.

    This must happen before another version replaces those nodes' reports.
    """
    tally = db.execute(_TALLY, {"name": rollout.config, "at": now(db)}).all()
    for release in filter(changed.overlaps, rollout.releases):
        version, against, applied, others = release.version, 0, 0, 0
        for text, acked, rejected, online, count in tally:
            if not release.selector <= labels.parse(text or ""):
                continue
            if rejected.startswith(f"{version}."):
                against += count
            else:
                applied += count * (acked == version)
                # A node that is still applying it, or has gone on from it, is not against it.
                others += count if acked >= version else online
        if against > others or applied >= max(against, 1):
            mark(db, rollout.config, version, rejected=against > others)


def good_releases(db: Connection, rollout: Rollout) -> tuple[Release, ...]:
    """Return the newest good version for each selector. A node with none stays due what it is."""
    ours = VERSIONS.c.config == rollout.config
    for_all = db.scalar(select(func.max(_version)).where(ours, _IS_GOOD, _where == ""))
    good = _releases(db, rollout.config, _IS_GOOD & (_version >= (for_all or 0)))
    return rollouts.reachable([*good, *rollout.releases])


def last_good(db: Connection, config: str, other_than: Release | None) -> Release | None:
    """Return the newest good version that has other files."""
    good = _releases(db, config, _IS_GOOD)
    return next((r for r in good if not (other_than and r.has_files_of(other_than))), None)


def purged_twin(db: Connection, config: str, release: Release) -> Release | None:
    """Return a purged version that had the same files as this one, if there is any."""
    return next(iter(_releases(db, config, _is_purged & (VERSIONS.c.hash == release.hash))), None)


def newest_if_withdrawn(db: Connection, config: str, where: str | None) -> Release | None:
    """Return the newest version, or the newest for this selector, if it has been taken back."""
    listing = _RELEASES.add_columns(~VERSIONS.c.released & VERSIONS.c.rejected)
    listing = listing.where(
        VERSIONS.c.config == config, true() if where is None else _where == where
    )
    row = db.execute(listing.order_by(_version.desc()).limit(1)).first()
    return Release(*row[:-1]) if row and row[-1] else None


def _releases(db: Connection, config: str, condition: Any) -> list[Release]:
    listing = _RELEASES.where(VERSIONS.c.config == config, condition).order_by(_version.desc())
    return [Release(*row) for row in db.execute(listing)]
