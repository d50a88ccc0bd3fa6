"""Getting a key, or the reason not to run: the rules that leased and atomic attempts share."""

import asyncio
import contextlib
import functools
import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from onceward import telemetry
from onceward.errors import InProgress, KeyReused, OutcomeUnknown
from onceward.keys import observed
from onceward.keys.attempt import Attempt
from onceward.keys.identity import Identity
from onceward.keys.lifecycle import UNSETTLED, Event, State
from onceward.keys.policy import RETRY, Policy
from onceward.keys.records import Command, Record, new_token
from onceward.runtime.backoff import Schedule
from onceward.runtime.flow import Flow, Twins, pause

_POLLING = Schedule(delay=0.008, max_delay=0.15)
_NOTHING = contextlib.nullcontext()
_CLAIM, _DONE = Event.CLAIM, State.DONE  # enum members are slow to look up


class OtherSchema(KeyReused):
    """The key was first claimed under another search_path."""


class Claim(ABC):
    """One caller's hold on a key. After `acquire` returns None, exactly one ending must follow."""

    __slots__ = ("compare", "identity", "interim", "on_replay", "policy", "predecessor", "token")

    def __init__(self, policy: Policy, identity: Identity) -> None:
        self.policy = policy
        self.identity = identity
        self.token = ""
        self.predecessor: Record | None = None  # the unknown attempt that this one took over
        self.compare: Callable[[Record], None] | None = None
        """Gets a record whose digests differ from ours, and raises unless this call repeats it."""
        self.interim = b""
        """What the record holds in place of a result, until there is one."""
        self.on_replay: Callable[[bytes], None] | None = None
        """Passed on as `Command.on_replay`."""

    def acquire(self) -> Flow[Record | None]:
        """Return the done record to replay, or None once the key is ours."""
        if seen := telemetry.current():
            return observed.acquiring(seen, self.identity.name, self._acquire, self._take)
        return self._acquire(self._take)

    def _acquire(self, take: observed.Take) -> Flow[Record | None]:
        policy, polls = self.policy, 0
        deadline = time.monotonic() + policy.wait
        while True:
            # A token for each try, so that a late copy of an earlier try can change nothing.
            token = self.token = new_token()
            command = Command(_CLAIM, self.identity, token, policy.unknown_kept, policy.lease)
            command.result, command.on_replay = self.interim, self.on_replay
            if self.predecessor:
                command.event, command.seen = Event.TAKE_OVER, self.predecessor.token
            record = yield from take(command)
            if record is None or (record.state is _DONE and record.identity is self.identity):
                return record
            took_over, self.predecessor = self.predecessor, None
            first, ours = record.identity, self.identity
            differs = first.fingerprint != ours.fingerprint or first.credentials != ours.credentials
            if differs and record.exists:
                if not self.compare:
                    raise self.reused()
                self.compare(record)
            if record.state is _DONE:
                return record
            if record.state in UNSETTLED and not took_over:
                if policy.on_unknown == "hold":
                    raise self._unknown(record)
                self.predecessor = record
                continue
            now = time.monotonic()
            if now >= deadline:
                raise InProgress(
                    f"{policy.name} is still running for the key {self.identity.key!r} after "
                    f"{policy.wait:g} s: try again later, or raise `wait`"
                )
            polls += 1
            yield pause(min(_POLLING.pause_after(polls), deadline - now))

    def look_up(self, attempt: Attempt) -> Flow[Any]:
        """Ask the user's `on_unknown` what became of the predecessor: its result, or RETRY."""
        function = self.policy.on_unknown
        if self.predecessor is None or isinstance(function, str):
            return RETRY
        if not isinstance(function, Twins):
            function = Twins(function, functools.partial(_call_off_the_loop, function))
        return (yield function.step(attempt))

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Return the context that the handler runs in."""
        return _NOTHING

    @abstractmethod
    def done(self, result: bytes) -> Flow[None]: ...

    def amend(self, result: bytes) -> Flow[None]:
        """Replace the result after `done`."""
        return self.done(result)

    def also_done(self, identity: Identity, result: bytes) -> Flow[None]:
        """Before `done`, store a result under another identity too, unless that has a record."""
        raise NotImplementedError("only Django's middleware needs this")

    @abstractmethod
    def not_done(self) -> Flow[None]: ...

    @abstractmethod
    def raised(self, error: BaseException) -> Flow[None]:
        """End the attempt after its handler's exception, raising none that would hide it."""

    @abstractmethod
    def _take(self, command: Command) -> Flow[Record | None]:
        """Try once. If this refuses or raises, nothing is left held."""

    def _command(self, event: Event, keep: float = 0, **content: Any) -> Command:
        content.setdefault("result", self.interim)
        return Command(event, self.identity, self.token, keep, **content)

    def reused(self) -> KeyReused:
        """The error for a call whose arguments differ from the first call's."""
        ours = self.identity
        return KeyReused(
            f"{ours.name} was first called with other arguments for the key {ours.key!r}: "
            "use a new key for a new operation, or list arguments that may vary in `ignore`"
        )

    def _unknown(self, record: Record) -> OutcomeUnknown:
        what = (
            "stopped renewing its lease, as when its process dies"
            if record.state is State.LAPSED
            else f"ended with {record.error}"
        )
        id_ = self.identity.id.hex()
        return OutcomeUnknown(
            f"an earlier attempt of {self.identity.name} with the key {self.identity.key!r} "
            f"{what}, so its effect may or may not have happened. Find out, then run "
            f"`onceward keys release --id {id_}` (it did not) or `onceward keys resolve --id "
            f"{id_}` (it did). To settle such keys in code, set `on_unknown` or `retry_on`"
        )


async def _call_off_the_loop(function: Callable[[Attempt], Any], attempt: Attempt) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(attempt)
    result = await asyncio.to_thread(function, attempt)
    return await result if inspect.isawaitable(result) else result
