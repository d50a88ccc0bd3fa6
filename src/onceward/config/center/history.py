"""Reading a config's versions."""

from sqlalchemy import Connection, select

from onceward.config.answers import Entry
from onceward.config.bundle import Config
from onceward.config.center import contents, events, rollouts, status
from onceward.config.center.tables import VERSIONS
from onceward.errors import NotFound

_version = VERSIONS.c.version


def read(db: Connection, config: str, limit: int, before: int | None = None) -> list[Entry]:
    listing = select(VERSIONS).where(VERSIONS.c.config == config).order_by(_version.desc())
    rows = db.execute((listing.where(_version < before) if before else listing).limit(limit)).all()
    if not rows and not rollouts.read(db, config).version:
        raise status.unknown(config)
    return [
        Entry(
            *(row.version, row.hash, events.iso(row.published_at), row.files, row.size),
            *(row.author, row.message, row.copy_of or None, row.released),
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
    return Config(version, hash_, contents.load(db, config, hash_))


def load_pair(
    db: Connection, config: str, old: int | None, new: int | None
) -> tuple[Config, Config]:
    """Unless told, the newest and the one before. Version 0 has no files."""
    if not (newest := rollouts.read(db, config).version):
        raise status.unknown(config)
    new = newest if new is None else new
    after = load(db, config, new)
    old = new - 1 if old is None else old
    return load(db, config, old) if old else Config(0, "", {}), after


def last_good(db: Connection, rollout: rollouts.Rollout) -> int | None:
    """The newest version with other content that went to every node."""
    version: int | None = db.scalar(
        select(_version)
        .where(VERSIONS.c.config == rollout.config, VERSIONS.c.released)
        .where(VERSIONS.c.hash != rollout.hash)
        .order_by(_version.desc())
        .limit(1)
    )
    return version
