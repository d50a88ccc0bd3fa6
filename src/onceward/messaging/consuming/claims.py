"""The statements that bind a handler's transaction to its messages' inbox rows.

Each call of a handler has a transaction of its own, so that no setting and no lock reaches another
message. What makes that fast is chaining: one step commits a call and claims the next one's rows,
on the same connection.

| Database | A chained call | Is durable |
| --- | --- | --- |
| PostgreSQL | Commits in one round trip, not waiting for the disk | With the next full commit |
| MySQL | Commits as usual | At once |
| SQLite | Ends only its savepoint, as there is one lock and no setting to share | With the commit |

Nothing is acknowledged, and no hook runs, before it is durable. A chain is on one connection, so a
crash of the server can undo only its last calls, and those run again in order.

Where one thread runs all calls on psycopg, another key's handler starts while the server is still
at the chain, and its first statement waits for that. If the chain has failed, its run is void.
"""

from collections.abc import Callable, Sequence

from sqlalchemy import Connection, bindparam, exc

from onceward.messaging.lifecycle import MARKED, Event, rows_permitting, state_after
from onceward.messaging.statements import BulkStatement, each_row_of
from onceward.messaging.tables import INBOX
from onceward.storage.sql import batches, dialects, tenancy
from onceward.storage.sql.bulk import by_primary_key
from onceward.storage.sql.transactions import Savepoint, forbidding_commit

_TAKEN = "onceward: the message cannot be claimed "
_FORBID_COMMIT, _ALLOW_COMMIT = forbidding_commit("onceward_guard"), "CLOSE onceward_guard"
_COMMITTING = (_ALLOW_COMMIT, "SET LOCAL synchronous_commit = off", "COMMIT AND CHAIN")
_DONE = state_after(Event.FINISH)
_MARKS = ", ".join(f"'{state}'" for state in MARKED)


class Claims:
    """Claims rows that have the worker's `token`, on one connection. The savepoint follows each."""

    def __init__(self, db: Connection, token: str, savepoint: Savepoint) -> None:
        self._db, self._token, self._savepoint = db, token, savepoint
        self._ids: Sequence[bytes] = ()

    @property
    def is_chain_durable(self) -> bool:
        """Whether `chain` makes the call before it durable."""
        return dialects.family(self._db.dialect) == "mysql"

    def open(self, ids: Sequence[bytes]) -> bool:
        """Lock the rows, first in the transaction. Roll that back if this returns False."""
        self._ids = ids
        if not self._update(Event.CLAIM):
            return False
        self._savepoint.is_set = False
        self._savepoint.set()
        return True

    def chain(self, ids: Sequence[bytes], *, may_overlap: bool) -> bool:
        """Keep the work of the current call, and do as `open` for the next one.

        With `may_overlap`, the server may still be at it while the next handler starts.
        """
        self.finish([], [], has_succeeded=True)
        if self.is_chain_durable:
            batches.send(self._db, ["COMMIT AND CHAIN"])
        return self.open(ids)

    @property
    def is_overlapping(self) -> bool:
        return False

    def end_overlap(self) -> bool:
        """Return or raise what `chain` would have, had it waited."""
        return True

    def finish(self, before: list[str], after: list[str], *, has_succeeded: bool) -> None:
        """Write the call's result, last in the transaction. This raises if that has ended."""
        batches.send(self._db, [self._savepoint.releasing, *before])
        self._update(Event.FINISH if has_succeeded else Event.UNCLAIM)

    def _update(self, event: Event) -> bool:
        ids, values = self._ids, {"p_token": self._token, "state": state_after(event)}
        return not ids or _UPDATES[event](self._db, ids, **values).rowcount == len(ids)


class PostgresClaims(Claims):
    """A handler cannot commit by force here, so a claim stores the state of a finished call."""

    def __init__(self, db: Connection, token: str, savepoint: Savepoint) -> None:
        super().__init__(db, token, savepoint)
        self._table = dialects.quoted_name(db, INBOX)
        self.settings: Sequence[str] = ()
        """The values of `tenancy.SETTINGS` before the first handler."""
        self._is_as_before = "true"
        self._wait: Callable[[], None] | None = None

    def open(self, ids: Sequence[bytes]) -> bool:
        statements = [*self._claiming(ids), f"SELECT {tenancy.SETTINGS}"]

        def send() -> None:
            self.settings = batches.send(self._db, statements, fetch=True)
            self._is_as_before = tenancy.are(self.settings)

        return self._is_claimed(send)

    def chain(self, ids: Sequence[bytes], *, may_overlap: bool) -> bool:
        statements = [*_COMMITTING, *self._claiming(ids)]
        if not (may_overlap and batches.can_send_ahead(self._db)):
            return self._is_claimed(lambda: batches.send(self._db, statements))
        self._wait = batches.send_ahead(self._db, statements)
        return True

    @property
    def is_overlapping(self) -> bool:
        return self._wait is not None

    def end_overlap(self) -> bool:
        wait, self._wait = self._wait, None
        return wait is None or self._is_claimed(wait)

    def finish(self, before: list[str], after: list[str], *, has_succeeded: bool) -> None:
        ids, state = self._ids, state_after(Event.UNCLAIM)
        undoing = [] if has_succeeded or not ids else [self._setting(state, ids, "true")]
        batches.send(self._db, [_ALLOW_COMMIT, *before, *undoing, *after])

    def _claiming(self, ids: Sequence[bytes]) -> list[str]:
        self._ids, claim = ids, []
        if ids:
            # A handler's function may have set the session's schema or role for good.
            is_ours = f"token = '{self._token}' AND state IN ({_MARKS}) AND {self._is_as_before}"
            claim.append(
                f"WITH claimed AS ({self._setting(_DONE, ids, is_ours)} RETURNING 1) "
                f"SELECT ('{_TAKEN}' || count(*))::int FROM claimed HAVING count(*) <> {len(ids)}"
            )
        self._savepoint.note_set()
        return [_FORBID_COMMIT, *claim, self._savepoint.setting]

    @staticmethod
    def _is_claimed(sending: Callable[[], object]) -> bool:
        try:
            sending()
        except exc.DBAPIError as error:
            if _TAKEN in str(error.orig):
                return False
            raise
        return True

    def _setting(self, state: str, ids: Sequence[bytes], condition: str) -> str:
        rows = each_row_of(self._table, ids)
        return f"UPDATE {self._table} SET state = '{state}' WHERE {rows} AND {condition}"


def claims_on(db: Connection, token: str, savepoint: Savepoint) -> Claims:
    return (PostgresClaims if db.dialect.name == "postgresql" else Claims)(db, token, savepoint)


def _updating(event: Event) -> BulkStatement:
    ours = INBOX.update().where(INBOX.c.token == bindparam("p_token"), rows_permitting(event))
    return BulkStatement(INBOX.c.id, lambda rows: by_primary_key(ours.where(rows)))


_UPDATES = {event: _updating(event) for event in (Event.CLAIM, Event.FINISH, Event.UNCLAIM)}
