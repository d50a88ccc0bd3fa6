"""The claims of a run's steps. They are those of `@atomic` and `@idempotent`, in its commits."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import msgspec

from onceward.errors import Abort, InvalidValue, TransactionLost
from onceward.keys import stored
from onceward.keys.atomic_claims import SavepointClaim
from onceward.keys.claim import OtherSchema
from onceward.keys.identity import Identity
from onceward.keys.leased import LeasedClaim, Leases
from onceward.keys.lifecycle import Event, State
from onceward.keys.policy import Policy
from onceward.keys.records import Command, Record
from onceward.runtime.flow import Flow
from onceward.storage.fixtures import for_leased_keys
from onceward.storage.sql import dialects
from onceward.storage.sql.transactions import CallerTransaction
from onceward.workflows.journal import Journal


class NeverHappened(Exception):
    """`on_unknown` has found that a call had no effect, and a run that is undone makes no call."""


class WriteClaim(SavepointClaim):
    def __init__(
        self, journal: Journal, db: CallerTransaction, policy: Policy, identity: Identity
    ) -> None:
        super().__init__(db, policy, identity)
        self._journal = journal

    def _claim_key(
        self, command: Command, before: Sequence[str] = (), after: Sequence[str] = ()
    ) -> Record | None:
        journal, own = self._journal, self._journal.own
        assert own
        leaving, journal.next.leaving = journal.next.leaving, []
        # The last of `closing` takes back the schema and the role that an earlier write has set.
        record = super()._claim_key(command, [*leaving, *own.closing[-1:], *before], after)
        if self._settings and not own.closing:
            own.note_settings(self._settings)
        if self.schema_name != journal.row.schema_name:
            raise OtherSchema(
                f"{self.identity.name} would write in another schema (search_path) than its run "
                "began in, as would the finisher: pass the tenant as an argument, put it in the "
                "key, and set search_path inside each write"
            )
        if self.has_snapshot:  # which would make a renewal conflict with our own commit
            journal.stop_renewing()
        return record

    def _store_result(self, command: Command, before: Sequence[str], after: Sequence[str]) -> None:
        connection = self._db.connection()
        if not self._table or dialects.may_be_aborted(connection):
            super()._store_result(command, before, after)
        else:
            self._journal.next.leaving = [*before, *self._closing, *after]
            self._journal.next.writes.append(self._inserting(connection, command))

    def done(self, result: bytes) -> Flow[None]:
        journal, identity = self._journal, self.identity
        if result.startswith(stored.NOTHING):
            refusal = InvalidValue(
                f"{identity.name} is rolled back, since its result cannot be stored for a run that "
                f"resumes: {stored.reason_in(result)}"
            )
            yield from self.raised(refusal)
            raise refusal
        yield from super().done(result)
        journal.has_writes = True
        journal.records[identity.id] = Record(identity, State.DONE)

    def raised(self, error: BaseException) -> Flow[None]:
        yield from super().raised(error)
        if self.has_lost_transaction:
            yield from self._journal.let_go(
                TransactionLost(
                    f"the transaction of {self.identity.name} has ended, as after a deadlock: a "
                    "repeat or the finisher will make its writes again"
                )
            )


class CallClaim(LeasedClaim):
    """What it sends in the background changes only a record that it holds.

    So a message that arrives late cannot leave a record of a run that has ended.
    """

    def __init__(self, journal: Journal, policy: Policy, identity: Identity) -> None:
        # Its record is in the run's commits, which are real outside a request's fixture.
        store = for_leased_keys(journal.store, follows_requests=False)
        super().__init__(store.part(Leases), policy, identity)
        self._journal = journal

    def _send_claim(self, command: Command) -> Flow[Record | None]:
        journal, id_ = self._journal, self.identity.id
        is_new = id_ not in journal.records
        refusal = yield from journal.claim(command, is_new=is_new)
        if is_new and refusal and not refusal.exists:
            refusal = yield from journal.claim(command, is_new=False)
        journal.records[id_] = refusal or Record(self.identity, State.RUNNING)
        return refusal

    def raised(self, error: BaseException) -> Flow[None]:
        if isinstance(error, Abort | NeverHappened):  # which speaks for an earlier try too
            return self._end(self._command(Event.RELEASE))
        return super().raised(error)

    def _save_notes(self, send: Callable[[Command], Flow[Record | None]]) -> Flow[None]:
        # There, no other connection sees the claim. A failure still stores the notes.
        if not (self._journal.store.in_memory or self._journal.database.is_in_a_test_case()):
            yield from super()._save_notes(send)

    def _failing(self, cause: str | None) -> Command:
        """A lease that is renewed for no time leaves the key unknown."""
        return msgspec.structs.replace(super()._failing(cause), event=Event.RENEW, lease=0)

    def _end(self, command: Command) -> Flow[None]:
        journal, identity = self._journal, self.identity
        self._renewer.drop(command.token)  # the run's lease stands for it until the commit
        if is_done := command.event is Event.FINISH:
            command = msgspec.structs.replace(command, event=Event.FINISH_IN_TRANSACTION)
        saved = command
        if command.event is Event.RENEW:
            saved = msgspec.structs.replace(command, event=Event.FAIL)
        journal.add(saved, if_lost=functools.partial(self._renewer.deliver, command))
        if command.event is Event.RELEASE:
            del journal.records[identity.id]
        else:
            state = State.DONE if is_done else State.UNKNOWN
            journal.records[identity.id] = Record(identity, state)
        if not (is_done and self.policy.on_unknown == "retry"):
            with contextlib.suppress(Exception):  # the journal raises it again
                yield from journal.commit()
