"""A version on trial with its canaries: widening it, releasing it, and taking it back.

Each function that changes a rollout needs the config's lock, and its caller saves the result. Every
replica calls `advance`, and the lock lets only the first of them move a staged rollout.
"""

from collections.abc import Callable
from functools import partial

from sqlalchemy import Connection

from onceward.config.center import events, history, rollouts, status
from onceward.config.center.rollouts import Release, Rollout
from onceward.config.center.stages import Event, Stages, State
from onceward.config.center.status import Survey, Uptime
from onceward.config.center.tables import now
from onceward.errors import IllegalTransition

# A stage fails if a node that is online has neither applied nor rejected it after this long.
_TIME_TO_APPLY = 600.0


def widen(db: Connection, rollout: Rollout, percent: float) -> Rollout:
    """Give the candidate to this share of the online nodes that it is for."""
    assert rollout.candidate
    config, where = rollout.config, rollout.candidate.where
    if not (online := status.matching(db, config, rollout.candidate.selector, is_online=True)):
        which = f"{config} with {where}" if where else config
        raise IllegalTransition(f"no node of {which} is online to be the canary")
    chosen = rollouts.choose_canaries(config, online, percent)
    return rollout.changed(percent=percent, canaries=rollout.canaries | chosen)


def begin_stages(db: Connection, rollout: Rollout, shares: list[float], bake: float) -> Rollout:
    assert rollout.candidate
    stages = Stages(rollout.version, rollout.candidate.where, tuple(shares), bake, now(db))
    return widen(db, rollout.changed(stages=stages), shares[0])


def release(db: Connection, rollout: Rollout, how: str) -> Rollout:
    """Give the candidate to every node that it is for."""
    assert rollout.candidate
    config, version, stages = rollout.config, rollout.version, rollout.running_stages
    history.mark(db, config, version, released=True)
    message = f"version {version} {how}"
    events.record(db, config, "promoted", rollout.stamp, message, version=version)
    ended = stages and stages.after(Event.RELEASED, now(db))
    return rollout.released(rollout.candidate, stages=ended)


def withdraw(db: Connection, rollout: Rollout, bad: Release, reason: str) -> Rollout:
    """Take a version back, so that each of its nodes is due the last good one that matches it."""
    config, stamp = rollout.config, rollout.stamp
    history.mark(db, config, bad.version, released=False, rejected=True)
    good = tuple(each for each in rollout.releases if each != bad)
    good = history.good_releases(db, rollout.changed(releases=good))
    if not any(each.covers(bad) for each in good):
        reason += "; nodes that no earlier version is for keep what they have"
    if bad == rollout.candidate:
        stages = rollout.running_stages
        ended = stages and stages.after(Event.WITHDRAWN, now(db), reason=reason)
        rollout = rollout.without_candidate(stages=ended)
    elif rollout.stages and rollout.stages.version == bad.version:
        rollout = rollout.changed(stages=None)
    message = f"version {bad.version} was rolled back: {reason}"
    events.record(db, config, "rolled back", stamp, message, version=bad.version)
    return rollout.changed(releases=good)


def is_due_to_advance(db: Connection, config: str, uptime: Uptime) -> bool:
    """Return whether `advance` has anything to do. This takes no lock."""
    return _next_move(db, rollouts.read(db, config), uptime) is not None


def advance(db: Connection, config: str, uptime: Uptime) -> None:
    """Make a staged rollout's next move if one is due, or record that a canary has halted."""
    if move := _next_move(db, rollouts.lock(db, config), uptime):
        rollouts.save(db, move())


def _next_move(db: Connection, rollout: Rollout, uptime: Uptime) -> Callable[[], Rollout] | None:
    if not rollout.candidate:
        return None
    survey = status.survey(db, rollout, uptime)
    if not (stages := rollout.running_stages):
        # The cause is part of the event's identity, so that one halt cannot hide another.
        halt = {"version": rollout.version, "attempt": rollout.attempt}
        identity = [halt, survey.verdict.cause]
        is_new = survey.verdict.state == "halted" and not events.is_recorded(
            db, rollout.config, "halted", identity
        )
        return partial(_record_halt, db, survey, identity, halt) if is_new else None
    if failure := _failure(survey, stages):
        return partial(withdraw, db, rollout, rollout.candidate, failure)
    if survey.verdict.state != "passed":
        return None
    if stages.state is State.APPLYING:
        return partial(rollout.changed, stages=stages.after(Event.APPLIED, survey.at))
    # A node that has frozen still counts as online for a while, so each must report once more.
    if min(survey.at, *(node.seen_at for node in survey.canaries)) < stages.due_at:
        return None
    # Shares are of the online nodes, so the next stages would leave out those that are not back.
    if survey.is_fleet_reconnecting(rollout.candidate.selector):
        return None
    return partial(_next_stage, db, rollout, stages)


def _failure(survey: Survey, stages: Stages) -> str | None:
    verdict = survey.verdict
    waited = min(survey.at - stages.due_at, survey.uptime)
    if verdict.state == "running" and waited > _TIME_TO_APPLY:
        reason = f"after {_TIME_TO_APPLY / 60:g} minutes, {verdict.reason}"
    elif verdict.state == "halted":
        reason = f"{verdict.reason}"
    else:
        return None
    return f"{reason} ({verdict.error})" if verdict.error else reason


def _next_stage(db: Connection, rollout: Rollout, stages: Stages) -> Rollout:
    """Begin the next stage that adds a node, or release the version if there is none."""
    for index, share in list(enumerate(stages.shares))[stages.index + 1 :]:
        if (wider := widen(db, rollout, share)).canaries != rollout.canaries:
            version, count = rollout.version, len(wider.canaries)
            message = f"version {version} went on to {share:g}% of its nodes, {count} in all"
            events.record(db, rollout.config, "widened", rollout.stamp, message, version=version)
            return wider.changed(stages=stages.after(Event.WIDENED, now(db), index=index))
    return release(db, rollout, "passed its last stage")


def _record_halt(db: Connection, survey: Survey, identity: object, halt: dict[str, int]) -> Rollout:
    rollout = survey.rollout
    message = f"the canary of version {rollout.version} halted: {survey.verdict.reason}"
    events.record(db, rollout.config, "halted", identity, message, **halt)
    return rollout
