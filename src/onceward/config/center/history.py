"""Reading a config's versions."""

from sqlalchemy import Connection, func, select

from onceward.config.answers import Entry
from onceward.config.bundle import Config
from onceward.config.center import contents, rollouts, status
from onceward.config.center.tables import NODES, VERSIONS
from onceward.errors import NotFound
from onceward.runtime.durations import iso

_version = VERSIONS.c.version


def read(db: Connection, config: str, limit: int, before: int | None = None) -> list[Entry]:
    listing = select(VERSIONS).where(VERSIONS.c.config == config).order_by(_version.desc())
    rows = db.execute((listing.where(_version < before) if before else listing).limit(limit)).all()
    if not rows and not rollouts.read(db, config).version:
        raise status.unknown(config)
    return [
        Entry(
            version=row.version,
            hash=row.hash,
            published_at=iso(row.published_at),
            files=row.files,
            size=row.size,
            author=row.author,
            message=row.message,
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


def mark(db: Connection, config: str, version: int, **fate: bool) -> None:
    db.execute(VERSIONS.update().where(VERSIONS.c.config == config, _version == version), fate)


def judge(db: Connection, rollout: rollouts.Rollout) -> None:
    """Note if more nodes rejected the stable version than applied it, while they still say so."""
    config, version = rollout.config, rollout.stable_version
    ours = select(func.count()).where(NODES.c.config == config)
    applied = db.execute(ours.where(NODES.c.ack_version == version)).scalar_one()
    against = db.execute(ours.where(NODES.c.rejected.startswith(f"{version}."))).scalar_one()
    if version and (applied or against):
        mark(db, config, version, rejected=against > applied)


def last_good(db: Connection, config: str, other_than: str = "") -> tuple[int, str] | None:
    """The newest version that went to every node, and that most did not reject."""
    good = select(_version, VERSIONS.c.hash).where(VERSIONS.c.released, ~VERSIONS.c.rejected)
    good = good.where(VERSIONS.c.config == config, VERSIONS.c.hash != other_than)
    row = db.execute(good.order_by(_version.desc()).limit(1)).first()
    return (row.version, row.hash) if row else None
