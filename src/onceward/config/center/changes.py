"""Publish, roll back, promote and forget. Each is one transaction under the config's lock."""

from collections.abc import Callable
from typing import Any

import msgspec
from sqlalchemy import Connection

from onceward.config import bundle
from onceward.config.answers import ChangeResult, Forget, Promote, Publish, RollBack
from onceward.config.bundle import Files
from onceward.config.center import history, rollouts, status
from onceward.config.center.rollouts import Rollout
from onceward.config.center.tables import NODES, VERSIONS, now
from onceward.errors import IllegalTransition, InvalidConfig, NotFound, VersionConflict
from onceward.keys import atomic
from onceward.keys.identity import readable
from onceward.storage.sql import dialects
from onceward.storage.sql.texts import TextWriter


@atomic(key="key", name="onceward.config", ignore=["change", "command"])
def once(
    db: Connection, key: str, request: str, change: Callable[..., Any], config: str, command: Any
) -> Any:
    """Make a change once for its key, so that a late retry cannot undo a newer publish."""
    return msgspec.to_builtins(change(db, config, command))


def publish(db: Connection, config: str, command: Publish) -> ChangeResult:
    bundle.check(command.files)
    return _publish_files(db, rollouts.lock(db, config), command, command.files, command.canary)


def roll_back(db: Connection, config: str, command: RollBack) -> ChangeResult:
    rollout = _lock_existing(db, config)
    history.record_verdict(db, rollout)
    good = history.last_good(db, config, other_than="" if rollout.is_canary else rollout.hash)
    if not (source := command.to or (good and good[0])):
        raise IllegalTransition(f"{config} has no earlier version that was good: name one")
    earlier = history.load(db, config, source)
    if rollout.is_canary and earlier.hash == rollout.hash:
        raise IllegalTransition(f"the canary has the files of version {source}: promote it instead")
    return _publish_files(db, rollout, command, earlier.files, copy_of=source)


def promote(db: Connection, config: str, command: Promote) -> ChangeResult:
    rollout = _lock_existing(db, config)
    _check_expected(rollout, command.expect)
    if rollout.is_canary:
        if not command.force:
            _require_passed(db, rollout, "promote it with --force")
        rollouts.save(db, rollout.released())
        history.mark(db, config, rollout.version, released=True)
        by = f" by {_one_line(command.author)}" if command.author else ""
        message = f"version {rollout.version} was promoted{by}"
        status.record_event(db, config, "promoted", rollout.stamp, message, version=rollout.version)
    return ChangeResult(config, rollout.version, rollout.is_canary, 0)


def forget(db: Connection, config: str, command: Forget) -> list[str]:
    if bool(command.nodes) == (command.offline_for is not None):
        raise InvalidConfig("name the nodes to forget, or say how long they have been offline")
    nodes = {node.node: node for node in status.read(db, config).nodes}
    for name in command.nodes:
        if name not in nodes:
            raise NotFound(f"{config} has no node named {_one_line(name[:200])}")
        if nodes[name].state != "offline":
            raise IllegalTransition(f"{name} is online, and would return: stop its agent first")
    since = now(db) - (command.offline_for or 0)
    long_offline = (n.node for n in nodes.values() if n.state == "offline" and n.seen_at <= since)
    names = sorted(set(command.nodes or long_offline))
    for some in dialects.in_lists(names):
        db.execute(NODES.delete().where(NODES.c.config == config, NODES.c.node.in_(some)))
    return names


def _publish_files(
    db: Connection,
    rollout: Rollout,
    command: Publish | RollBack,
    files: Files,
    percent: float | None = None,
    copy_of: int = 0,
) -> ChangeResult:
    """Make these files the newest version, or else widen the canary or offer the version again."""
    config, manifest = rollout.config, bundle.manifest_of(files)
    hash_ = bundle.sha256(manifest)
    # The same content, with the version before it expected, is a repeat of a publish that worked.
    if hash_ != rollout.hash or command.expect != rollout.version - 1:
        _check_expected(rollout, command.expect)
    is_new = hash_ != rollout.hash
    if is_new:
        history.record_verdict(db, rollout)
        rollout = rollout.changed(version=rollout.version + 1, hash=hash_, canaries=frozenset())
        if percent and (good := history.last_good(db, config)):
            rollout = rollout.changed(stable_version=good[0], stable_hash=good[1])
        rollout = _with_canaries(db, rollout, percent) if percent else rollout.released()
        history.save_files(db, config, files, manifest)
        entry = {"config": config, "version": rollout.version, "hash": hash_, "copy_of": copy_of}
        entry |= {"files": len(files), "size": sum(map(len, files.values()))}
        remarks, writer = {"author": command.author, "message": command.message}, TextWriter(db)
        entry |= {name: writer.stored(" ".join(text.split())) for name, text in remarks.items()}
        entry |= {"published_at": now(db), "released": not percent, "rejected": False}
        db.execute(VERSIONS.insert(), entry)
    elif rollout.is_canary and percent and percent > rollout.percent:
        _require_passed(db, rollout, "publish it again with the same share")
        rollout = _with_canaries(db, rollout, percent)
    else:
        rollout = rollout.changed(attempt=rollout.attempt + 1)
    rollouts.save(db, rollout)
    return ChangeResult(config, rollout.version, is_new, len(rollout.canaries), copy_of or None)


def _with_canaries(db: Connection, rollout: Rollout, percent: float) -> Rollout:
    online = status.online(db, rollout.config)
    if not online:
        raise IllegalTransition(f"no node of {rollout.config} is online to be the canary")
    chosen = rollouts.choose_canaries(rollout.config, online, percent)
    return rollout.changed(percent=percent, canaries=rollout.canaries | chosen)


def _lock_existing(db: Connection, config: str) -> Rollout:
    if not (rollout := rollouts.lock(db, config)).version:
        raise status.unknown(config)
    return rollout


def _check_expected(rollout: Rollout, expected: int | None) -> None:
    if expected is not None and expected != rollout.version:
        raise VersionConflict(
            f"{rollout.config} is at version {rollout.version}, not {expected} as expected: "
            "nothing was changed"
        )


def _require_passed(db: Connection, rollout: Rollout, alternative: str) -> None:
    canary = status.read(db, rollout.config).canary
    if canary and canary.state != "passed":
        raise IllegalTransition(
            f"the canary of version {rollout.version} is {canary.state}: {canary.reason}. "
            f"Wait, roll back, publish a fix, or {alternative}"
        )


def _one_line(text: str) -> str:
    return readable(" ".join(text.split()).encode())
