"""Erases a version's files from the store, except those that other versions hold too."""

from collections import defaultdict

from sqlalchemy import Connection, select

from onceward.config import labels
from onceward.config.answers import Purge, PurgeResult, SharedFiles
from onceward.config.center import blobs, events, history, rollouts
from onceward.config.center.rollouts import Release, Rollout
from onceward.config.center.tables import NODES
from onceward.errors import IllegalTransition, NotFound

_MANIFESTS_PER_READ = 20


def purge(db: Connection, config: str, command: Purge) -> PurgeResult:
    rollout, version = rollouts.lock(db, config), command.version
    if not (found := history.find(db, config, version)):
        raise NotFound(f"{config} has no version {version}")
    release, was_purged = found
    reports = select(NODES.c.node, NODES.c.labels, NODES.c.ack_version)
    nodes = db.execute(reports.where(NODES.c.config == config).order_by(NODES.c.node)).all()
    running = [node for node, _, acked in nodes if acked == version]
    if was_purged:
        return PurgeResult(config, version, False, [], [], running)
    _refuse_if_due(rollout, release, {text or "" for _, text, _ in nodes})

    [manifest] = blobs.load_manifests(db, config, release.hash)
    holders = _other_holders(db, config, release, {release.hash, *manifest.values()})
    groups = defaultdict(list)
    for path, hash_ in manifest.items():
        groups[tuple(sorted(holders[hash_]))].append(path)
    erased = groups.pop((), [])
    if not command.dry_run:
        blobs.delete(db, config, [hash_ for hash_, versions in holders.items() if not versions])
        history.mark(db, config, version, purged=True, layout=None)
        left = tuple(each for each in rollout.releases if each != release)
        if left != rollout.releases:
            left = history.good_releases(db, rollout.changed(releases=left))
        rollouts.save(db, rollout.changed(releases=left, purged=max(rollout.purged, version)))
        message = f"version {version} was purged{command.by}"
        events.record(db, config, "purged", version, message, version=version)
    shared = [SharedFiles(paths, list(versions)) for versions, paths in groups.items()]
    return PurgeResult(config, version, not command.dry_run, erased, shared, running)


def empty_log(db: Connection) -> None:
    """Empty SQLite's write-ahead log, if it has one, which still holds what was purged."""
    if db.dialect.name == "sqlite":
        db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")


def _refuse_if_due(rollout: Rollout, release: Release, label_sets: set[str]) -> None:
    """Refuse a version that a node is due, would go back to from a canary, or would get if new."""
    due = (rollout.release_for(None, labels.parse(text)) for text in {"", *label_sets})
    if release == rollout.candidate or release in due:
        which = f"nodes with {release.where}" if release.where else "nodes"
        raise IllegalTransition(
            f"{which} are due version {release.version} of {rollout.config}: "
            "first publish other files for them, or roll back"
        )


def _other_holders(
    db: Connection, config: str, release: Release, hashes: set[str]
) -> dict[str, list[int]]:
    """Return, for each of these contents, the other versions that have it."""
    versions = defaultdict(list)
    for other in history.with_files(db, config):
        if other != release:
            versions[other.hash].append(other.version)
    holders: dict[str, list[int]] = {hash_: [] for hash_ in hashes}
    waiting = list(versions)
    for start in range(0, len(waiting), _MANIFESTS_PER_READ):
        some = waiting[start : start + _MANIFESTS_PER_READ]
        for hash_, manifest in zip(some, blobs.load_manifests(db, config, *some), strict=True):
            for shared in hashes.intersection([hash_, *manifest.values()]):
                holders[shared] += versions[hash_]
    return holders
