"""An attempt whose key is committed apart from its effect, and is held under a lease."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence

import msgspec

from onceward import telemetry
from onceward.errors import LeaseLost, StoreUnavailable
from onceward.keys.claim import Claim, timed
from onceward.keys.identity import Identity
from onceward.keys.lifecycle import Event
from onceward.keys.policy import Policy
from onceward.keys.records import Command, Record, new_token
from onceward.keys.registry import records_of
from onceward.runtime.flow import Flow, run
from onceward.runtime.leases import LeaseBackend, renewers_of
from onceward.storage.base import Store

logger = logging.getLogger("onceward")

# A withdrawal must outlast any claim that is still delayed in the network.
_WITHDRAWAL_KEPT = 900.0
_SCAN_TRUSTED_FOR = 3600.0
_FINISH = Event.FINISH  # enum members are slow to look up


class Leases(LeaseBackend[Command]):
    """One store's records, and the renewal of their leases."""

    store: Store

    def __init__(self, store: Store) -> None:
        self.store = store
        self.records = records_of(store)
        self.renewers = renewers_of(self)
        self._scan_at = 0.0

    def connect(self, shard: str | None) -> Flow[None]:
        yield from super().connect(shard)
        if self.store.kind == "redis" and time.monotonic() >= self._scan_at:
            from onceward.storage.redis import expiry  # this loads redis-py

            # An unfinished scan is resumed at each `connect`, since its process may have ended.
            if (yield from expiry.resume_scan(self.store)):  # type: ignore[arg-type]
                self._scan_at = time.monotonic() + _SCAN_TRUSTED_FOR

    def send(self, commands: Sequence[Command]) -> Flow[list[Record | None]]:
        return self.records.apply_in_background(commands)

    def renewal(self, held: Command) -> Command:
        return msgspec.structs.replace(held, event=Event.RENEW)

    def report(self, command: Command, reply: Record | None) -> None:
        _report_refusal(command, reply)

    def size(self, command: Command) -> int:
        return len(command.result)


def _report_refusal(command: Command, refusal: Record | None) -> None:
    if refusal and command.event is Event.FINISH:
        logger.warning(
            "%s finished for the key %r after the key had passed to another; "
            "its result was not stored",
            command.identity.name,
            command.identity.key,
        )


class LeasedClaim(Claim):
    __slots__ = ("_records", "_renewer", "_renewers")

    def __init__(self, leases: Leases, policy: Policy, identity: Identity) -> None:
        Claim.__init__(self, policy, identity)  # super() is slow, and every call passes here
        self._records = leases.records
        self._renewers = leases.renewers

    def _take(self, command: Command) -> Flow[Record | None]:
        records, accepted = self._records, self.policy.accepted_risks
        store, shard = records.store, None
        if store.cluster or not store.is_prepared(accepted):
            yield from store.prepare(accepted)
            shard = records.shard_of(self.identity.id)
            # Without this check, a claim would be written although the replicas fail it, and
            # would become unknown if this process then ended.
            yield from store.require_replicas(shard)
        renewer = self._renewer = self._renewers.get()[shard]
        # Renewals start first, as a blocked event loop may not read the reply within the lease.
        renewer.hold(self.token, command.lease, command)
        try:
            record = yield from self._send_claim(command)
            if self.reservation and not record:
                record = yield from records.apply(self.reservation)
                yield from self.not_done() if record else ()
            if not record and not store.is_prepared(accepted):  # the claim met a changed server
                yield from store.prepare(accepted)
            if time.monotonic() >= renewer.connected_until:  # saves most calls a generator
                yield from renewer.connect(shard)
        except BaseException:
            self._renewer.drop(self.token)
            undoing = self._undoing(Event.WITHDRAW)
            if is_withdrawal := undoing.event is Event.WITHDRAW:
                # A record bars only one withdrawn token, so a duplicate's claim could still land.
                records.after_sending(command, lambda: renewer.deliver(undoing, is_withdrawal=True))
            self._renewer.deliver(undoing, is_withdrawal=is_withdrawal)
            raise
        if record:
            renewer.drop(self.token)
        return record

    def _send_claim(self, command: Command) -> Flow[Record | None]:
        return self._records.apply(command)

    def save_notes(self) -> Flow[None]:
        return self._save_notes(self._records.apply)

    def save_notes_blocking(self) -> None:
        def send(command: Command) -> Flow[Record | None]:
            return self._records.apply_blocking(command, self._renewer.deliver)

        run(self._save_notes(send))

    def _save_notes(self, send: Callable[[Command], Flow[Record | None]]) -> Flow[None]:
        policy, store, sent = self.policy, self._records.store, None
        # A note of another thread or task may have overtaken ours, which has then overwritten it.
        # A background task may take notes after the attempt has ended.
        while sent is not self.interim and self._renewer.holds(self.token):
            sent = self.interim
            self._records.refuse_deadlock("note()")
            command = self._command(Event.NOTE, policy.unknown_kept, lease=policy.lease)
            saving = store.unconfirmed(send(command))
            observer = telemetry.current()
            refusal = yield from timed(observer, command, saving) if observer else saving
            if refusal and refusal.token != self.token and self._renewer.holds(self.token):
                raise LeaseLost(
                    f"{self.identity.name} no longer holds the key {self.identity.key!r}: an "
                    "operator or a repeat has taken it, or the store has lost it"
                )

    def done(self, result: bytes) -> Flow[None]:
        return self._end(
            Command(_FINISH, self.identity, self.token, self.policy.ttl, result=result)
        )

    def also_done(self, identity: Identity, result: bytes) -> Flow[None]:
        return self._end(Command(_FINISH, identity, new_token(), self.policy.ttl, result=result))

    def not_done(self) -> Flow[None]:
        return self._end(self._undoing(Event.RELEASE))

    def unknown(self, cause: str) -> Flow[None]:
        return self._end(self._leaving_unknown(cause))

    def raised(self, error: BaseException) -> Flow[None]:
        if isinstance(error, self.policy.retry_errors):
            command = self._undoing(Event.RELEASE)
        else:
            # Only the type is stored, since a message may quote a body or a credential.
            command = self._leaving_unknown(type(error).__qualname__)
            then = (
                "raise OutcomeUnknown" if self.policy.on_unknown == "hold" else "go by on_unknown"
            )
            with contextlib.suppress(Exception):  # a frozen dataclass takes no note
                error.add_note(
                    f"onceward: the effect of {self.identity.name} for the key "
                    f"{self.identity.key!r} is now unknown, and repeats will {then}. "
                    "If this error means that nothing happened, list it in retry_on."
                )
        if isinstance(error, Exception):
            yield from self._end(command)
        else:  # a cancelled task or an exiting process must not wait for the store
            self._renewer.drop(self.token)
            self._renewer.deliver(command)

    def end_from_anywhere(self, command: Command) -> Flow[None]:
        """End the attempt from a transaction's hook, which may not run on the store's loop."""
        if self._records.store.needs_loop:
            self._renewer.drop(self.token)
            self._renewer.deliver(command)
        else:
            yield from self._end(command)

    def _leaving_unknown(self, cause: str) -> Command:
        if observer := telemetry.current():
            observer.unknowns(1, {"onceward.name": self.identity.name})
        return self._failing(cause)

    def _failing(self, cause: str | None) -> Command:
        return self._command(Event.FAIL, self.policy.unknown_kept, error=cause)

    def _undoing(self, event: Event) -> Command:
        """Return the command for an attempt that did nothing. A predecessor stays unknown."""
        if self.predecessor:
            self.interim = self._with_earlier_notes(self.interim)
            return self._failing(self.predecessor.cause)
        return self._command(event, _WITHDRAWAL_KEPT)

    def _end(self, command: Command) -> Flow[None]:
        try:
            saving = self._records.apply(command)
            observer = telemetry.current()
            refusal = yield from timed(observer, command, saving) if observer else saving
        except BaseException as error:
            self._renewer.deliver(command)
            if not isinstance(error, Exception):
                raise
            cause = error if isinstance(error, StoreUnavailable) else type(error).__name__
            logger.warning("Saving the key %r will be retried: %s", self.identity.key, cause)
        else:
            if refusal:
                _report_refusal(command, refusal)
        finally:
            self._renewer.drop(command.token)


def leave_unknown(
    store: Store, policy: Policy, identity: Identity, cause: str, interim: bytes = b""
) -> Flow[None]:
    """Make a key unknown that has no record, after a rollback that may have left an effect."""
    logger.warning(
        "The effect of %s for the key %r is unknown: %s", identity.name, identity.key, cause
    )
    claim = LeasedClaim(store.part(Leases), policy, identity)
    claim.token, claim._renewer = new_token(), claim._renewers.get()[None]
    claim.interim = interim
    yield from claim.unknown(cause)
