"""Where a simulated process can die, and what it must no longer do once it has.

Each function here wraps one method for as long as a `with crash:` block lasts, so production code
has no hooks. There is a point on each side of every write that outlasts the process.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from sqlalchemy import Connection, RootTransaction
from sqlalchemy.orm import Session, SessionTransaction

from onceward.errors import TransactionLost
from onceward.http.exchange import Exchange
from onceward.keys import rows
from onceward.keys.atomic_claims import SavepointClaim, TransactionClaim
from onceward.keys.claim import Claim
from onceward.keys.decorators import ReplayedFunction
from onceward.keys.leased import LeasedClaim, Leases
from onceward.keys.records import Command, Record
from onceward.messaging.consuming import inbox
from onceward.messaging.consuming.runners import Runner
from onceward.messaging.consuming.scheduler import Scheduler
from onceward.messaging.consuming.stored import StoredWork
from onceward.messaging.consuming.worker import Worker
from onceward.messaging.lifecycle import MARKED
from onceward.messaging.tables import HOLDS, INBOX
from onceward.runtime.background import TIMEOUT
from onceward.runtime.flow import Flow
from onceward.runtime.leases import LeaseRenewer
from onceward.storage.sql import dialects, django_connections, engines, guards, internals, writes
from onceward.storage.sql.adapters.sqlalchemy import SqlAlchemyTransaction
from onceward.storage.sql.columns import clock
from onceward.storage.sql.hooks import Callback
from onceward.storage.sql.transactions import OwnTransaction
from onceward.testing.process import RUN_OUT, Crashed, Process, current, no_points, roll_back
from onceward.workflows import journal, runs
from onceward.workflows.claims import CallClaim, WriteClaim
from onceward.workflows.journal import Journal

Usual = Callable[..., Any]
"""The method that is wrapped."""

_BEFORE_COMMIT, _AFTER_COMMIT = "before the application commits", "after the application commits"
_BEFORE_HOOK = "before a function that waits for a commit"
# These frames only pass a commit on, and so do not tell whose it is.
_PASSING_ON = ("sqlalchemy.", "contextlib", "onceward.testing.")


def install(block: contextlib.ExitStack) -> None:
    """Wrap the methods until `block` ends."""
    for owner, name, wrapper in _wrappers():
        block.callback(_restore, owner, name, vars(owner).get(name))
        setattr(owner, name, _while_running(getattr(owner, name), wrapper))


def _wrappers() -> Iterator[tuple[type, str, Any]]:
    yield from [
        (Claim, "acquire", _acquire),
        (ReplayedFunction, "once", _unwind),
        (Exchange, "admit", _unwind),
        (Exchange, "settle", _unwind),
        (Exchange, "raised", _unwind),
        (LeasedClaim, "_take", _take_lease),
        (LeasedClaim, "_save_notes", _save_notes),
        (LeasedClaim, "_end", _end_lease),
        (LeasedClaim, "end_from_anywhere", _end_lease_in_hook),
        (LeaseRenewer, "deliver", _send_later),
        (SavepointClaim, "done", _finish_in_transaction),
        (TransactionClaim, "raised", _roll_back_claim),
        (OwnTransaction, "commit", _commit_ours),
        (Callback, "committed", _run_hook),
        (Journal, "let_go", _let_run_go),
        (Scheduler, "pick", _pick_messages),
        (Runner, "_run_handler", _run_handler),
        (Worker, "_settle", _settle_messages),
        (Worker, "_end", _end_worker),
        (Session, "add", _use_session),
        (Session, "execute", _use_session),
        (SessionTransaction, "commit", _commit_session),
        (RootTransaction, "commit", _commit_connection),
        (Connection, "execute", _execute_on_connection),
        (Connection, "exec_driver_sql", _execute_on_connection),
    ]
    if django_connections.is_in_use():
        from django.db.backends.base.base import BaseDatabaseWrapper
        from django.db.backends.utils import CursorWrapper
        from django.db.transaction import Atomic

        yield Atomic, "__exit__", _leave_django_block
        yield BaseDatabaseWrapper, "run_and_clear_commit_hooks", _run_django_hooks
        yield CursorWrapper, "execute", _execute_in_django
        yield CursorWrapper, "executemany", _execute_in_django
    if "anyio" in sys.modules:
        from anyio.from_thread import BlockingPortal

        yield BlockingPortal, "start_task_soon", _start_in_portal


def _while_running(usual: Usual, wrapper: Callable[..., Any]) -> Usual:
    @functools.wraps(usual)
    def method(*args: Any, **options: Any) -> Any:
        process = current()
        return wrapper(process, usual, *args, **options) if process else usual(*args, **options)

    return method


def _restore(owner: type, name: str, own: object) -> None:
    setattr(owner, name, own) if own else delattr(owner, name)


# Keys


def _acquire(process: Process, usual: Usual, claim: Claim) -> Flow[Record | None]:
    if isinstance(claim, SavepointClaim) and not isinstance(claim, WriteClaim):
        process.note_transaction(claim._db)
    process.reach(f"before {claim.policy.name} claims its key")
    record: Record | None = yield from usual(claim)
    process.has_begun_work |= record is None
    return record


def _unwind(process: Process, usual: Usual, *args: Any) -> Flow[Any]:
    try:
        return (yield from usual(*args))
    finally:
        if process.died_at and not isinstance(sys.exception(), GeneratorExit):
            yield from process.end_what_needs_the_loop()


def _take_lease(process: Process, usual: Usual, claim: LeasedClaim, command: Command) -> Flow[Any]:
    process.require_alive()
    process.note_claim(claim, command)
    record = yield from usual(claim, command)
    if not (record or isinstance(claim, CallClaim)):  # whose claim is one of its run's commits
        process.reach(f"after {claim.policy.name} has claimed its key")
    return record


def _save_notes(process: Process, usual: Usual, claim: LeasedClaim, send: object) -> Flow[None]:
    process.reach(f"before {claim.policy.name} saves a note")
    yield from usual(claim, send)
    process.reach(f"after {claim.policy.name} has saved a note")


def _end_lease(process: Process, usual: Usual, claim: LeasedClaim, command: Command) -> Flow[None]:
    if not process.died_at:
        process.reach(f"before {claim.policy.name} saves its outcome")
        yield from usual(claim, command)
        process.reach(f"after {claim.policy.name} has saved its outcome")


def _end_lease_in_hook(
    process: Process, usual: Usual, claim: LeasedClaim, command: Command
) -> Flow[None]:
    # SQLAlchemy would discard the connection at an exception from inside its commit.
    if not process.is_dead_at(f"before {claim.policy.name} saves its outcome"):
        with no_points():
            yield from usual(claim, command)


def _send_later(
    process: Process, usual: Usual, renewer: LeaseRenewer[Any], command: object, **options: Any
) -> None:
    # A lock's release goes through, since it leaves what a lease that has run out does.
    if not (process.died_at and isinstance(renewer._backend, Leases | journal._Leases)):
        usual(renewer, command, **options)


def _finish_in_transaction(
    process: Process, usual: Usual, claim: SavepointClaim, result: bytes
) -> Flow[None]:
    try:
        process.reach(f"before {claim.policy.name} writes its result")
    except Crashed as crash:
        yield from claim.raised(crash)
        raise
    yield from usual(claim, result)
    process.reach(f"after {claim.policy.name} has written its result")


def _roll_back_claim(
    process: Process, usual: Usual, claim: TransactionClaim, error: BaseException
) -> Flow[None]:
    # After an ordinary exception it waits for the rollback, so the next try finds no lock.
    return usual(claim, TransactionLost() if process.died_at else error)  # type: ignore[no-any-return]


def _commit_ours(process: Process, usual: Usual, own: OwnTransaction, *args: Any) -> Flow[None]:
    process.reach(f"before the commit of {own._owner}")
    yield from usual(own, *args)
    process.reach(f"after the commit of {own._owner}")


def _run_hook(process: Process, usual: Usual, callback: Callback) -> Flow[None]:
    if not process.is_dead_at(_BEFORE_HOOK):
        yield from usual(callback)


# Workflows and consumers


def _let_run_go(process: Process, usual: Usual, run: Journal, error: BaseException) -> Flow[None]:
    if not process.died_at or vars(run).get("has_crashed"):
        return (yield from usual(run, error))  # type: ignore[no-any-return]
    vars(run)["has_crashed"] = True
    yield from usual(run, TransactionLost())

    def end_leases(connection: Connection) -> None:
        runs.set_lease(connection, run.row.identity.id, run.row.token, RUN_OUT, RUN_OUT)
        for claim, ending in process.claims.items():
            if isinstance(claim, CallClaim) and claim._journal is run:
                rows.apply(connection, ending)

    own = run.database.new_transaction()
    with no_points():
        try:
            yield from own.begin(end_leases)
            yield from own.commit(lambda: None, lambda before, after: None, TIMEOUT)
        finally:
            yield from own.rollback()
    return None


def _pick_messages(process: Process, usual: Usual, *args: Any, **options: Any) -> Any:
    if picked := usual(*args, **options):
        process.reach("before a consumer takes its messages")
    return picked


def _run_handler(
    process: Process, usual: Usual, runner: Runner, stage: Any, call: Any
) -> Flow[Any]:
    topic = call.job.config.topic
    process.has_begun_work = True
    process.reach(f"before the handler of {topic}")
    error = yield from usual(runner, stage, call)
    process.reach(f"after the handler of {topic}")
    return error


def _settle_messages(process: Process, usual: Usual, *args: Any) -> Flow[None]:
    if not process.died_at:
        yield from usual(*args)


def _end_worker(process: Process, usual: Usual, worker: Worker, *args: Any) -> Flow[None]:
    yield from usual(worker, *args)
    for topic in worker._topics if process.died_at else ():
        topic.buffer.in_progress = ()  # so that the fetcher gives all back to the broker
        if topic.executor and isinstance(topic.stored, StoredWork):
            leases = [lease.token for lease in topic.stored._leases if lease.token]
            with no_points():
                yield from topic.executor.write(_age_marks, topic._token, leases)


def _age_marks(connection: Connection, token: str, leases: list[str]) -> None:
    """Make a worker's marks old enough to show its death, and end its leases on parked keys."""
    marked = INBOX.update().where(INBOX.c.token == token, INBOX.c.state.in_(map(str, MARKED)))
    connection.execute(marked.values(marked_at=clock(-2 * inbox.MARK_LEASE_SECONDS)))
    if leases:
        connection.execute(HOLDS.update().where(HOLDS.c.owner.in_(leases)).values(due_at=clock()))


# The application's own writes


def _caller() -> str:
    """Return the module of the code that has asked for this commit."""
    frame: Any = sys._getframe(1)
    while frame:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        is_decorator = (module, function) == ("contextlib", "inner")
        if is_decorator or not (module.startswith(_PASSING_ON) or function == "_commit_and_notify"):
            return str(module)
        frame = frame.f_back
    return ""


def _is_called_by_a_session() -> bool:
    # The frames in between are those of the wrapper and of `_while_running`.
    return str(sys._getframe(3).f_globals["__name__"]).startswith("sqlalchemy.orm.")


def _is_applications(process: Process) -> bool:
    """Whether it is past the first guard, and in none. Before that, nothing could help it."""
    is_ours = _caller().startswith("onceward.")
    return process.has_met_a_guard and not (is_ours or guards.watching_guards())


@contextlib.contextmanager
def _around_commit(process: Process, roll_back: Callable[[], object]) -> Iterator[None]:
    if process.is_dead_at(_BEFORE_COMMIT):
        roll_back()
        process.require_alive()
    yield
    process.reach(_AFTER_COMMIT)


def _note_use(process: Process, given: Session | Connection) -> None:
    if not _caller().startswith("onceward."):
        db = SqlAlchemyTransaction(given)
        bind = given.bind if isinstance(given, Session) else given
        db.is_async = bool(bind and bind.dialect.is_async)  # this is its blocking face
        process.note_transaction(db)


def _use_session(process: Process, usual: Usual, session: Session, *args: Any, **more: Any) -> Any:
    _note_use(process, session)
    return usual(session, *args, **more)


def _commit_session(
    process: Process, usual: Usual, transaction: SessionTransaction, *args: Any, **options: Any
) -> None:
    session = transaction.session
    # Once it is dead, this also stops the commit that we make for a request without a key.
    is_late = process.died_at and not guards.watching_guards()
    if transaction.parent or not (is_late or _is_applications(process)):
        return usual(transaction, *args, **options)  # type: ignore[no-any-return]

    def after_commit(session: Session) -> None:
        if listeners and not process.is_dead_at(_BEFORE_HOOK):
            listeners(session)

    with _around_commit(process, lambda: roll_back(SqlAlchemyTransaction(session))):
        listeners = internals.intercept(session, "after_commit", after_commit)
        try:
            return usual(transaction, *args, **options)  # type: ignore[no-any-return]
        finally:
            internals.set_listeners(session, "after_commit", listeners)


def _commit_connection(process: Process, usual: Usual, transaction: RootTransaction) -> None:
    if _is_called_by_a_session() or not _is_applications(process):
        return usual(transaction)  # type: ignore[no-any-return]
    with _around_commit(process, transaction.rollback):
        return usual(transaction)  # type: ignore[no-any-return]


def _execute_on_connection(
    process: Process, usual: Usual, connection: Connection, statement: Any, *args: Any, **more: Any
) -> Any:
    is_write = (
        not (connection.closed or connection.invalidated)
        and not connection.get_execution_options().get(engines.OUTSIDE)
        and (getattr(statement, "is_dml", False) or writes.is_write(_text_of(statement)))
    )
    if is_write and not _is_called_by_a_session():
        _note_use(process, connection)
    if not (is_write and dialects.is_autocommit(connection) and _is_applications(process)):
        return usual(connection, statement, *args, **more)
    with _around_commit(process, lambda: None):
        return usual(connection, statement, *args, **more)


def _text_of(statement: object) -> str:
    return statement if isinstance(statement, str) else getattr(statement, "text", "")


def _leave_django_block(process: Process, usual: Usual, block: Any, *error: Any) -> Any:
    wrapper = sys.modules["django.db"].connections[block.using or "default"]
    of_tests = internals.atomic_blocks(wrapper)
    is_commit = error[0] is None and of_tests.count(False) == 1 and not of_tests[-1]
    if not (is_commit and _is_applications(process)):
        return usual(block, *error)
    with _around_commit(process, lambda: usual(block, Crashed, Crashed(), None)):
        return usual(block, *error)


def _run_django_hooks(process: Process, usual: Usual, wrapper: Any) -> None:
    def at_a_point(hook: Callable[[], object]) -> Callable[[], object]:
        return lambda: process.is_dead_at(_BEFORE_HOOK) or hook()

    if process.has_met_a_guard:
        internals.wrap_commit_hooks(wrapper, at_a_point)
    usual(wrapper)


def _execute_in_django(
    process: Process, usual: Usual, cursor: Any, sql: object, *args: Any, **options: Any
) -> Any:
    is_own_commit = writes.is_write(str(sql)) and not django_connections.in_transaction(cursor.db)
    if not (is_own_commit and _is_applications(process)):
        return usual(cursor, sql, *args, **options)
    with _around_commit(process, lambda: None):
        return usual(cursor, sql, *args, **options)


def _start_in_portal(
    process: Process, usual: Usual, portal: Any, work: Usual, *args: Any, **options: Any
) -> Any:
    """Starlette's TestClient has one event loop for all requests, which `Crashed` would end."""

    async def surviving() -> Any:
        try:
            return await result if inspect.isawaitable(result := work(*args)) else result
        except (Crashed, BaseExceptionGroup) as error:
            if not process.died_at:
                raise
            raise ConnectionResetError(f"the server has crashed {process.died_at}") from error

    return usual(portal, surviving, **options)
