"""An attempt in a transaction of its own, which its handler borrows."""

import functools
from collections.abc import Callable
from typing import NoReturn

from sqlalchemy import Connection, exc

from onceward.errors import StoreUnavailable, TransactionLost, TransactionMisuse
from onceward.keys import in_transaction, rows
from onceward.keys.committing import CommittingClaim, keys_in_line
from onceward.keys.identity import Identity
from onceward.keys.policy import Policy
from onceward.keys.records import Command, Record
from onceward.keys.registry import records_of
from onceward.runtime import background
from onceward.runtime.background import TIMEOUT
from onceward.runtime.flow import Flow
from onceward.storage.sql import dialects, faults, tenancy
from onceward.storage.sql.pools import Checkout
from onceward.storage.sql.store import PoolKind, SqlStore

# The handler's last writes may have to wait for row locks.
_FLUSH_TIMEOUT = 60.0


class TransactionClaim(CommittingClaim):
    __slots__ = ("_checkout", "_reclaim", "_restore", "_store", "connection", "last_work")

    connection: Connection

    def __init__(self, store: SqlStore, policy: Policy, identity: Identity) -> None:
        super().__init__(policy, identity)
        self._store = store
        # The handler's closing work, and whether it writes. It runs in one job with the commit,
        # which thus needs nothing of an event loop that another handler may block.
        self.last_work: tuple[Callable[[], None], bool] = (lambda: None, False)

    def _take(self, command: Command) -> Flow[Record | None]:
        store, id_ = self._store, self.identity.id
        self._checkout: Checkout = yield from store.checkout(PoolKind.TRANSACTIONS)
        in_line = store.part(keys_in_line).get()
        record: Record | None = rows.absent(command)
        try:
            # A repeat only reads, and need not queue. This also finds out a store that is hung.
            if store.file or (
                not store.in_memory and (id_ in in_line or self._checkout.must_queue)
            ):
                found = yield from records_of(store).read(id_)
                if found and not found.permits(command):
                    return found
            if in_line.setdefault(id_, self.token) == self.token:
                claim = functools.partial(self._claim, command)
                record = yield from self._checkout.open(claim)
        finally:
            if record:  # a duplicate waits without a connection
                self._close()
        return record

    def _claim(self, command: Command, connection: Connection) -> Record | None:
        if not connection.in_transaction():
            connection.begin()
        dialects.require_transaction(connection, "atomic=True", "the engine")
        dialects.acquire_sqlite_write_lock(connection)
        if record := in_transaction.take(connection, command):
            return record
        self.connection = connection
        self._restore = tenancy.restorer(connection)
        is_sqlite = self._store.family == "sqlite"
        self._reclaim = in_transaction.reclaimer(connection, command) if is_sqlite else None
        vars(connection)["commit"] = _refuse_commit
        return None

    def raised(self, error: BaseException) -> Flow[None]:
        if isinstance(error, Exception):
            yield background.finished(self._close(), TIMEOUT)
            self._checkout.give_up()  # in case the rollback hangs
        else:
            self.abandon()

    def abandon(self) -> background.Job[None]:
        """Roll back by cutting the connection, on which the handler may still be at work."""
        self._checkout.give_up()
        return self._close()

    def not_done(self) -> Flow[None]:
        """Roll back the claim, and with it all that the handler wrote."""
        return self._end(Connection.rollback)

    def _commit(self, command: Command) -> Flow[None]:
        def seal(connection: Connection) -> None:
            self._restore()
            in_transaction.end(connection, command)

        return self._end(seal)

    def _apply_alone(self, command: Command) -> Flow[None]:
        def apply(connection: Connection) -> None:
            dialects.acquire_sqlite_write_lock(connection)
            rows.apply(connection, command)

        return self._store.call(apply, PoolKind.TRANSACTIONS, first=True)

    def _end(self, ending: Callable[[Connection], None]) -> Flow[None]:
        work, writes = self.last_work

        def commit(connection: Connection) -> None:
            if self._reclaim:
                self._reclaim()
            work()
            ending(connection)
            del vars(connection)["commit"]
            self._checkout.finish()

        try:
            yield from self._checkout.call(commit, _FLUSH_TIMEOUT if writes else TIMEOUT)
        except TransactionLost as error:
            raise StoreUnavailable(str(error)) from None
        except (exc.PendingRollbackError, exc.ResourceClosedError) as error:
            raise self._store.unavailable(type(error).__name__) from None
        except exc.DBAPIError as error:
            if error.connection_invalidated or faults.fault_of(error) in faults.WORTH_A_RETRY:
                raise self._store.unavailable(error) from None
            error.hide_parameters = True
            raise  # the handler's own, such as a broken constraint
        finally:
            self._close()

    def _close(self) -> background.Job[None]:
        in_line = self._store.part(keys_in_line).get()
        if in_line.get(self.identity.id) == self.token:
            del in_line[self.identity.id]
        return self._checkout.close()


def _refuse_commit() -> NoReturn:
    raise TransactionMisuse(
        "commit() on the request's connection would part its writes from its response: "
        "commit the session instead"
    )
