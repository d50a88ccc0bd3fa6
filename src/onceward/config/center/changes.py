"""Publish, roll back, promote and forget. Each is one transaction under the config's lock."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
from sqlalchemy import Connection

from onceward.config import bundle, labels
from onceward.config.answers import ChangeResult, Forget, Promote, Publish, RollBack
from onceward.config.bundle import NO_LAYOUT, Config, Layout
from onceward.config.center import blobs, events, history, rollouts, status, trials
from onceward.config.center.rollouts import Release, Rollout
from onceward.config.center.tables import NODES, now
from onceward.errors import IllegalTransition, InvalidConfig, NotFound, VersionConflict
from onceward.keys import atomic
from onceward.keys.identity import readable
from onceward.storage.sql import dialects

_MAX_SELECTORS = 1000
_MAX_NAMED_PATHS = 5


@atomic(key="key", name="onceward.config", ignore=["change", "command"])
def once(
    db: Connection, key: str, request: str, change: Callable[..., Any], config: str, command: Any
) -> Any:
    """Make a change once for its key, so that a late retry cannot undo a newer publish."""
    return msgspec.to_builtins(change(db, config, command))


def publish(db: Connection, config: str, command: Publish) -> ChangeResult:
    bundle.check(command.files, Layout.of(command.executable, command.folders))
    return _publish(db, rollouts.lock(db, config), command)


def roll_back(db: Connection, config: str, command: RollBack) -> ChangeResult:
    """Publish an earlier version's files again, or else take the newest version back."""
    rollout = _lock_existing(db, config)
    where = None if command.where is None else labels.text_of(labels.parse(command.where))
    if command.to:
        return _publish_again(db, rollout, command, history.require(db, config, command.to), where)
    # A rollback that comes just after an automatic one must not undo a good version.
    if done := history.newest_if_withdrawn(db, config, where):
        _check_expected(rollout, command.expect)
        return ChangeResult(config, done.version, False, 0, where=done.where, withdrawn=True)
    if not (newest := next((r for r in rollout.live if where in (None, r.where)), None)):
        which = f" for {where}" if where else ""
        raise IllegalTransition(f"no node is due a version of {config}{which}")
    history.record_verdicts(db, rollout, newest)
    is_on_trial = newest == rollout.candidate
    good = history.last_good(db, config, other_than=None if is_on_trial else newest)
    # One copy cannot bring nodes with different labels back to different versions.
    has_selectors = any(each and each.where for each in (good, *rollout.live))
    if has_selectors or rollout.running_stages:
        return _withdraw(db, rollout, command, newest)
    if not good:
        raise _nothing_to_go_back_to(config)
    _refuse_purged_files(db, rollout, [good])
    return _publish_again(db, rollout, command, good, where)


def promote(db: Connection, config: str, command: Promote) -> ChangeResult:
    rollout = _lock_existing(db, config)
    _check_expected(rollout, command.expect)
    if candidate := rollout.candidate:
        if not command.force:
            _require_passed(db, rollout, "promote it with --force")
        rollouts.save(db, trials.release(db, rollout, f"was promoted{command.by}"))
    elif not rollout.releases or rollout.releases[0].version != rollout.version:
        raise IllegalTransition(f"version {rollout.version} was rolled back: publish it again")
    return ChangeResult(config, rollout.version, candidate is not None, 0)


def forget(db: Connection, config: str, command: Forget) -> list[str]:
    if bool(command.nodes) == (command.offline_for is not None):
        raise InvalidConfig("name the nodes to forget, or say how long they have been offline")
    nodes = {node.node: node for node in status.read(db, config).nodes}
    for name in command.nodes:
        if name not in nodes:
            raise NotFound(f"{config} has no node named {readable(name[:200].encode())}")
        if nodes[name].state != "offline":
            raise IllegalTransition(f"{name} is online, and would return: stop its agent first")
    since = now(db) - (command.offline_for or 0)
    long_offline = (n.node for n in nodes.values() if n.state == "offline" and n.seen_at <= since)
    names = sorted(set(command.nodes or long_offline))
    for some in dialects.in_lists(names):
        db.execute(NODES.delete().where(NODES.c.config == config, NODES.c.node.in_(some)))
    return names


def _publish_again(
    db: Connection, rollout: Rollout, command: RollBack, source: Release, where: str | None
) -> ChangeResult:
    if rollout.candidate and rollout.candidate.has_files_of(source):
        raise IllegalTransition(
            f"the canary has the files of version {source.version}: promote it instead"
        )
    earlier = history.load(db, rollout.config, source.version)
    again = Publish(
        files=dict(earlier.files),
        executable=list(earlier.layout.executable),
        folders=list(earlier.layout.folders),
        where=source.where if where is None else where,
        expect=command.expect,
        author=command.author,
        message=command.message,
    )
    return _publish(db, rollout, again, copy_of=source.version)


def _withdraw(db: Connection, rollout: Rollout, command: RollBack, bad: Release) -> ChangeResult:
    _check_expected(rollout, command.expect)
    why = f", saying: {readable(' '.join(command.message.split()).encode())}"
    reason = f"it was ordered{command.by}{why if command.message else ''}"
    after = trials.withdraw(db, rollout, bad, reason)
    has_fallback = any(map(bad.overlaps, after.releases))
    if not has_fallback and bad != rollout.candidate:
        raise _nothing_to_go_back_to(rollout.config)
    _refuse_purged_files(db, rollout, after.releases)
    rollouts.save(db, after)
    return ChangeResult(rollout.config, bad.version, True, 0, where=bad.where, withdrawn=True)


def _publish(db: Connection, rollout: Rollout, command: Publish, copy_of: int = 0) -> ChangeResult:
    """Make these files the newest version, unless the nodes that they are for are due them."""
    config, manifest = rollout.config, bundle.manifest_of(command.files)
    layout = Layout.of(command.executable, command.folders)
    where = labels.text_of(labels.parse(command.where))
    release = Release(rollout.version + 1, bundle.sha256(manifest), layout.id, where)
    # Only a version that no newer one overlaps is still due on all the nodes that it is for.
    top = next(filter(release.overlaps, rollout.live), None)
    if top and top.where == where and top.has_files_of(release):
        # The same content, with the version before it expected, is a repeat of a publish.
        if not command.expect == top.version - 1 == rollout.version - 1:
            _check_expected(rollout, command.expect)
        rollout, release = _offer_again(db, rollout, top, command), top
        result = ChangeResult(config, top.version, False, 0)
    else:
        _check_expected(rollout, command.expect)
        new = Config(release.version, release.hash, command.files, layout)
        try:
            result = _compare(db, rollout, release, _paths(bundle.read_manifest(manifest), layout))
        except blobs.Missing:  # a damaged version must not keep its fix out
            if not command.replace:
                raise
            result = ChangeResult(config, release.version, True, 0, added=sorted(command.files))
        if result.deleted and not command.replace:
            raise _would_delete(config, result.deleted)
        rollout = _add(db, rollout, release, command)
        blobs.save_files(db, config, command.files, manifest)
        remarks = {"author": command.author, "message": command.message}
        released = rollout.candidate is None
        history.add(db, config, release, new, remarks, copy_of=copy_of, released=released)
    rollouts.save(db, rollout)
    if release == rollout.candidate:
        result.canaries, result.staged = len(rollout.canaries), bool(rollout.running_stages)
    if where:
        result.matches = len(status.matching(db, config, release.selector, is_online=False))
    result.copy_of, result.where = copy_of or None, where
    return result


def _add(db: Connection, rollout: Rollout, release: Release, command: Publish) -> Rollout:
    """Return the rollout with a new version, which takes the place of any that is on trial."""
    if (trial := rollout.candidate) and not release.covers(trial):
        which = f"the nodes with {trial.where}" if trial.where else "all nodes"
        raise IllegalTransition(
            f"version {trial.version} is on trial for {which}, and this would end that: "
            "wait for it, promote it or roll it back"
        )
    history.record_verdicts(db, rollout, release)
    is_trial = command.canary or command.stages
    # A version for every node at once leaves no earlier one due.
    good = history.good_releases(db, rollout) if is_trial or release.where else ()
    if len(good) >= _MAX_SELECTORS and all(each.where != release.where for each in good):
        raise InvalidConfig(f"a config can have versions for {_MAX_SELECTORS:,} selectors at most")
    # Nodes that this version is not for are about to change, which the operator does not expect.
    for bad in set(rollout.releases).difference(good):
        if not release.covers(bad):
            message = f"version {bad.version} was taken back, as most of its nodes rejected it"
            events.record(
                db, rollout.config, "rolled back", bad.version, message, version=bad.version
            )
    rollout = rollout.without_candidate(
        version=release.version, hash=release.hash, releases=good, stages=None
    )
    if not is_trial:
        return rollout.released(release)
    return _widen(db, rollout.changed(candidate=release), command)


def _offer_again(db: Connection, rollout: Rollout, release: Release, command: Publish) -> Rollout:
    """Widen a canary if the command asks for that, or else have the nodes that rejected retry."""
    if rollout.running_stages:  # which a retry must not keep from seeing a rejection
        return rollout
    if release == rollout.candidate and (command.stages or (command.canary or 0) > rollout.percent):
        _require_passed(db, rollout, "publish it again with the same share")
        return _widen(db, rollout, command)
    return rollout.changed(attempt=rollout.attempt + 1)


def _widen(db: Connection, rollout: Rollout, command: Publish) -> Rollout:
    if command.canary:
        return trials.widen(db, rollout, command.canary)
    return trials.begin_stages(db, rollout, command.stages, command.bake)


def _compare(
    db: Connection, rollout: Rollout, release: Release, new: Mapping[str, object]
) -> ChangeResult:
    """Return what a version with these `_paths` adds, changes and deletes on any of its nodes."""
    config, filled = rollout.config, {f"{folder}/" for folder in bundle.folders_of(new)}
    added, modified, deleted = set(), set(), set()
    for base in filter(release.overlaps, rollout.live):
        layout = history.details(db, config, base.version)[1] if base.layout_id else NO_LAYOUT
        old = _paths(blobs.load_manifests(db, config, base.hash)[0], layout)
        added |= new.keys() - old.keys()
        modified |= {path for path, its in new.items() if old.get(path, its) != its}
        deleted |= old.keys() - new.keys() - filled
        if base.covers(release) and base != rollout.candidate:
            break
    if not any(map(release.overlaps, rollout.live)):
        added = set(new)
    result = ChangeResult(config, release.version, True, 0, deleted=sorted(deleted))
    result.added, result.modified = sorted(added - modified), sorted(modified)
    return result


def _paths(manifest: blobs.Manifest, layout: Layout) -> dict[str, object]:
    """Return something to compare for each file and empty folder. A folder ends in a slash."""
    executable = set(layout.executable)
    folders: dict[str, object] = {f"{folder}/": None for folder in layout.folders}
    return folders | {path: (hash_, path in executable) for path, hash_ in manifest.items()}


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
    if (verdict := status.survey(db, rollout).verdict).state != "passed":
        raise IllegalTransition(
            f"the canary of version {rollout.version} is {verdict.state}: {verdict.reason}. "
            f"Wait, roll back, publish a fix, or {alternative}"
        )


def _refuse_purged_files(db: Connection, rollout: Rollout, targets: Iterable[Release]) -> None:
    """Refuse to go back, unasked, to a version that has the very files of a purged one."""
    for target in set(targets).difference(rollout.releases):
        if twin := history.purged_twin(db, rollout.config, target):
            raise IllegalTransition(
                f"this would go back to version {target.version}, which has the files of the "
                f"purged version {twin.version}: purge it too, or name the version to go back to"
            )


def _nothing_to_go_back_to(config: str) -> IllegalTransition:
    return IllegalTransition(f"{config} has no earlier version that was good: name one")


def _would_delete(config: str, paths: list[str]) -> IllegalTransition:
    rest = len(paths) - _MAX_NAMED_PATHS
    named = ", ".join(paths[:_MAX_NAMED_PATHS]) + (f" and {rest} more" if rest > 0 else "")
    return IllegalTransition(
        f"this would delete {named} from {config}, so nothing was published. "
        "Name all of its files, or pass --replace to delete the others"
    )
