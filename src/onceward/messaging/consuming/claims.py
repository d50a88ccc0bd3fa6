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

The next handler waits for the chain's answer. Starting it meanwhile would be a fifth faster, but a
refused commit would then reach it as its own error, and could make a key that it holds unknown.
"""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, exc

from onceward.messaging.lifecycle import MARKED, Event, rows_permitting, state_after
from onceward.messaging.statements import each_row_of, updating
from onceward.messaging.tables import INBOX
from onceward.storage.sql import batches, dialects, tenancy
from onceward.storage.sql.transactions import Savepoint, forbidding_commit

_TAKEN = "onceward: the message cannot be claimed "
_FORBID_COMMIT, _ALLOW_COMMIT = forbidding_commit("onceward_guard"), "CLOSE onceward_guard"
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

    def chain(self, ids: Sequence[bytes]) -> bool:
        """Keep the work of the current call, and do as `open` for the next one."""
        self.finish([], [], has_succeeded=True)
        if self.is_chain_durable:
            batches.send(self._db, ["COMMIT AND CHAIN"])
        return self.open(ids)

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

    def open(self, ids: Sequence[bytes]) -> bool:
        if (row := self._claim(ids, [], [f"SELECT {tenancy.SETTINGS}"])) is not None:
            self.settings, self._is_as_before = row, tenancy.are(row)
        return row is not None

    def chain(self, ids: Sequence[bytes]) -> bool:
        ending = [_ALLOW_COMMIT, "SET LOCAL synchronous_commit = off", "COMMIT AND CHAIN"]
        return self._claim(ids, ending, []) is not None

    def finish(self, before: list[str], after: list[str], *, has_succeeded: bool) -> None:
        ids, state = self._ids, state_after(Event.UNCLAIM)
        undoing = [] if has_succeeded or not ids else [self._setting(state, ids, "true")]
        batches.send(self._db, [_ALLOW_COMMIT, *before, *undoing, *after])

    def _claim(
        self, ids: Sequence[bytes], before: list[str], after: list[str]
    ) -> Sequence[str] | None:
        self._ids, claiming = ids, []
        if ids:
            # A handler's function may have set the session's schema or role for good.
            is_ours = f"token = '{self._token}' AND state IN ({_MARKS}) AND {self._is_as_before}"
            claiming.append(
                f"WITH claimed AS ({self._setting(state_after(Event.FINISH), ids, is_ours)} "
                f"RETURNING 1) SELECT ('{_TAKEN}' || count(*))::int FROM claimed "
                f"HAVING count(*) <> {len(ids)}"
            )
        statements = [*before, _FORBID_COMMIT, *claiming, self._savepoint.setting, *after]
        try:
            row = batches.send(self._db, statements, fetch=bool(after))
        except exc.DBAPIError as error:
            if _TAKEN in str(error.orig):
                return None
            raise
        self._savepoint.note_set()
        return row

    def _setting(self, state: str, ids: Sequence[bytes], condition: str) -> str:
        rows = each_row_of(self._table, ids)
        return f"UPDATE {self._table} SET state = '{state}' WHERE {rows} AND {condition}"


def claims_on(db: Connection, token: str, savepoint: Savepoint) -> Claims:
    return (PostgresClaims if db.dialect.name == "postgresql" else Claims)(db, token, savepoint)


_IS_OURS = INBOX.c.token == bindparam("p_token")
_UPDATES = {
    event: updating(INBOX.c.id, _IS_OURS, rows_permitting(event))
    for event in (Event.CLAIM, Event.FINISH, Event.UNCLAIM)
}
