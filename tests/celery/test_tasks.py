"""What each way for a task to end means. Real workers and kills are in test_workers.py."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import flask
import flask_sqlalchemy
import pytest
import sqlalchemy as sa
from celery import Task, chain, chord, group
from celery.exceptions import Ignore, MaxRetriesExceededError, Reject
from sqlalchemy.orm import sessionmaker

import onceward
from onceward import ConfigurationError, RetryLater, current, current_session, idempotent
from onceward.celery import AtomicTask, IdempotentTask, runs
from onceward.errors import BrokerUnavailable
from onceward.http import wsgi
from tests.support.stores import Entry, days_kept, entries, only, states, write
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.migrated

sqlite = only("sqlite")


@pytest.fixture(params=[AtomicTask, IdempotentTask], ids=["atomic", "leased"])
def either(request, queue, engine):
    return lambda **options: queue.task(request.param, store=engine, **options)


@pytest.fixture
def atomic(queue, engine):
    return lambda **options: queue.task(AtomicTask, store=engine, **options)


@pytest.fixture
def leased(queue, engine):
    return lambda **options: queue.task(IdempotentTask, store=engine, **options)


@sqlite
def test_a_task_that_fails_leaves_its_notes(queue, engine, leased):
    @leased()
    def email(order):
        current().note(order=order)
        raise TimeoutError

    sent = email.delay("O-1")
    queue.run_all()
    assert onceward.keys.show(engine, sent.id).notes == {"order": "O-1"}


def test_a_redelivery_replays_the_result(queue, engine, atomic):
    @atomic()
    def settle(order):
        current_session().add(Entry(entry=order))
        return {"order": order, "key": current().key}

    first, second = settle.delay("A"), settle.delay("A")
    messages = queue.take()
    assert [queue.run(each) for each in messages * 2] == ["done"] * 4
    assert (first.get(), entries(engine)) == ({"order": "A", "key": first.id}, ["A", "A"])
    assert days_kept(engine) == {first.id: 7, second.id: 7}
    assert (settle.acks_late, settle.reject_on_worker_lost) == (True, True)


@sqlite
def test_with_a_key_two_messages_have_one_effect(queue, either):
    seen = []

    @either(key=lambda order: order["id"], ignore="note", bind=True)
    def settle(task, order, note=None):
        seen.append(order)
        return len(seen)

    results = [settle.delay({"id": 1}, note) for note in "ab"]
    settle.delay({"id": 1, "other": True})
    assert queue.run_all() == ["done", "done", "KeyReused"]
    assert [each.get() for each in results] == [1, 1] == [settle({"id": 1}), len(seen)]


@sqlite
def test_an_id_that_is_used_again_for_other_arguments_is_refused(queue, either):
    task = either()(lambda order: None)
    for order in "AAB":
        task.apply_async([order], task_id="same")
    task.apply_async(["C"], task_id="same", parent_id="same")  # as when it has had to wait
    task.apply_async(["D"], task_id="same", parent_id="the one before it in a chain")
    assert queue.run_all() == ["done", "done", "KeyReused", "KeyReused", "done"]


@pytest.mark.thorough("mysql")
@pytest.mark.parametrize(
    ("ending", "outcome", "kept"),
    [
        ("rollback", "done", ["committed"]),
        ("commit", "done", ["committed", "later"]),
        ("return", "TransactionMisuse", []),
        ("raise", "ZeroDivisionError", []),
        ("ignore", "Ignore", ["committed"]),
        ("reject", "Reject", []),
    ],
)
def test_the_session_behaves_as_a_requests_does(queue, engine, ending, outcome, kept):
    after = []

    @queue.task(AtomicTask, session=sessionmaker(engine))
    def settle():
        db = current_session()
        write(db, "committed")
        onceward.on_commit(lambda: after.append(entries(engine)))
        db.commit()
        write(db, "later")
        if error := {"raise": ZeroDivisionError, "ignore": Ignore, "reject": Reject}.get(ending):
            raise error
        getattr(db, ending, int)()

    settle.delay()
    (message,) = queue.take()
    assert [queue.run(message), queue.run(message)] == [outcome] * 2
    assert (entries(engine), after) == (kept, [kept] if kept else [])


@sqlite
@pytest.mark.parametrize("how", ["raise", "no throw", "swallowed", "autoretry", "other arguments"])
def test_a_retry_is_not_done_and_is_published_after_the_attempt(
    queue, engine, either, how, monkeypatch
):
    attempts, when_published, publish = [], [], runs.broker.publish

    def noting(app, messages):
        when_published.extend(states(engine) for _ in messages)
        publish(app, messages)

    monkeypatch.setattr(runs.broker, "publish", noting)

    @either(bind=True, autoretry_for=[ConnectionError], default_retry_delay=0)
    def settle(self, order):
        attempts.append(order)
        if isinstance(self, AtomicTask):
            write(current_session(), order)
        if self.request.retries:
            return
        if how == "autoretry":
            raise ConnectionError
        try:
            self.retry(args=["B"] if how == "other arguments" else None, throw=how != "no throw")
        except Exception:
            if how != "swallowed":
                raise

    result = settle.delay("A")
    (first,) = queue.take()
    queue.run(first)
    assert (states(engine), entries(engine), when_published) == ({}, [], [{}])
    assert [*queue.run_all(), queue.run(first)] == ["done"] * 2
    assert (len(attempts), states(engine)) == (2, {result.id: "done"})
    assert entries(engine) == (attempts[1:] if isinstance(settle, AtomicTask) else [])


@sqlite
def test_the_last_retry_leaves_the_key_free_unless_the_task_copes(queue, engine, leased):
    @leased(bind=True, max_retries=0, autoretry_for=[OSError], dont_autoretry_for=[TimeoutError])
    def email(self, how):
        if error := {"auto": OSError, "excepted": TimeoutError, "other": KeyError}.get(how):
            raise error
        try:
            self.retry()
        except MaxRetriesExceededError:
            if how != "copes":
                raise

    for how in ("auto", "excepted", "other", "copes", "gives up"):
        email.apply_async([how], task_id=how)
    queue.run_all()
    assert states(engine) == {"excepted": "unknown", "other": "unknown", "copes": "done"}


@sqlite
@pytest.mark.parametrize(
    ("options", "second"),
    [
        ({}, "OutcomeUnknown"),
        ({"on_unknown": "retry"}, "done"),
        ({"on_unknown": lambda attempt: attempt.arguments["order"]}, "done"),
        ({"retry_on": TimeoutError}, "done"),
    ],
)
def test_a_leased_failure_is_unknown(queue, leased, options, second):
    errors = [TimeoutError]

    @leased(**options)
    def email(order):
        if errors:
            raise errors.pop()

    email.delay("A")
    (message,) = queue.take()
    assert [queue.run(message), queue.run(message)] == ["TimeoutError", second]


@pytest.mark.thorough("mysql")
def test_a_redelivery_of_a_running_task_comes_again_and_uses_up_no_retry(queue, either):
    started, may_end, calls = threading.Event(), threading.Event(), []

    @either(wait=0, max_retries=0)
    def slow(order):
        calls.append(order)
        started.set()
        may_end.wait(PATIENCE)
        return order

    result = chain(slow.s("A"), queue.task(Task)(lambda order: order * 2).s()).delay()
    (message,) = queue.take()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(queue.run, message)
        started.wait(PATIENCE)
        try:
            assert queue.run(message) == "Ignore"
            (again,) = queue.take()
        finally:
            may_end.set()
    assert (again.headers["retries"], again.headers["id"]) == (0, message.headers["id"])
    assert again.headers["eta"]
    queue.take()  # what the first has sent on, as if it had died before that
    assert (first.result(), queue.run(again), queue.run_all()) == ("done", "done", ["done"])
    assert (calls, result.get()) == (["A"], "AA")


@only("postgresql")
@pytest.mark.parametrize("base", [AtomicTask, IdempotentTask])
def test_a_task_waits_out_an_outage_of_the_store(queue, sql_store, relayed, base, monkeypatch):
    monkeypatch.setattr(runs, "_MAX_RERUNS", 1)
    relay, url = relayed(sql_store)
    task = queue.task(base, store=url)(lambda: None)
    relay.go_down()
    task.delay()
    for _ in range(3):
        assert [queue.run(each) for each in queue.take()] == ["Ignore"]
    relay.come_up()
    assert queue.run_all() == ["done"]


@only("postgresql", "mysql")
@pytest.mark.thorough("mysql")
@pytest.mark.parametrize(("cuts", "last"), [(2, "done"), (3, "OperationalError")])
def test_a_task_whose_connection_is_cut_runs_again_a_few_times(
    queue, engine, sql_store, relayed, monkeypatch, cuts, last
):
    monkeypatch.setattr(runs, "_MAX_RERUNS", 2)
    relay, url = relayed(sql_store)
    left = [relay.cut] * cuts

    @queue.task(AtomicTask, store=url)
    def settle():
        write(current_session(), "before")
        left and left.pop()()
        write(current_session(), "after")

    settle.delay()
    assert queue.run_all() == ["Ignore", "Ignore", last]
    assert entries(engine) == (["before", "after"] if last == "done" else [])


@only("postgresql")
def test_a_commit_whose_reply_is_lost_is_replayed(queue, engine, sql_store, relayed):
    relay, url = relayed(sql_store)

    @queue.task(AtomicTask, store=url)
    def settle():
        write(current_session(), "A")
        relay.lose_reply_to(b"COMMIT")

    settle.delay()
    assert (queue.run_all(), entries(engine)) == (["Ignore", "done"], ["A"])


@sqlite
@pytest.mark.parametrize("base", [AtomicTask, IdempotentTask])
def test_a_retry_has_the_arguments_of_the_work_that_is_left(queue, engine, base):
    """Only an atomic task has undone what it did for the first order."""
    seen = []

    @queue.task(base, store=engine, bind=True)
    def settle(self, orders):
        seen.append(orders.pop(0))
        if not self.request.retries:
            self.retry()

    settle.delay(["A", "B"])
    queue.run_all()
    assert seen == ["A", "A" if base is AtomicTask else "B"]


@only("postgresql")
@pytest.mark.parametrize(("first", "outcome"), [("commit", "done"), ("flush", "TransactionMisuse")])
def test_a_database_error_that_the_task_catches_is_no_outage(queue, engine, atomic, first, outcome):
    @atomic()
    def settle():
        write(db := current_session(), "A")
        getattr(db, first)()
        with pytest.raises(sa.exc.DataError):
            db.execute(sa.text("SELECT 1 / 0"))

    settle.delay()
    assert (queue.run_all(), entries(engine)) == ([outcome], ["A"] * (first == "commit"))


@only("postgresql")
def test_progress_may_go_to_a_backend_in_the_same_database(queue, engine, atomic):
    queue.app.conf.result_backend = f"db+{engine.url}"

    @atomic(bind=True)
    def settle(self):
        self.update_state(state="HALFWAY")
        return self.AsyncResult(self.request.id).state

    result = settle.delay()
    assert (queue.run_all(), result.get()) == (["done"], "HALFWAY")


@sqlite
def test_retry_later_uses_up_no_retry(queue, either):
    errors, began = [RetryLater(0.01)] * 2, datetime.now(UTC)

    @either(max_retries=0)
    def settle():
        if errors:
            raise errors.pop()

    settle.delay()
    for _ in range(2):
        (message,) = queue.take()
        assert queue.run(message) == "Ignore"
    (message,) = queue.take()
    # On quorum queues, Celery refuses a countdown of under a second.
    assert datetime.fromisoformat(message.headers["eta"]) > began + timedelta(seconds=1)
    assert queue.run(message) == "done"


@sqlite
@pytest.mark.parametrize("error", [ConnectionError, RetryLater(1)], ids=["autoretry", "later"])
def test_if_the_retry_cannot_be_published_the_message_is_kept(queue, either, monkeypatch, error):
    def down(app, messages):
        if messages:
            raise BrokerUnavailable

    @either(autoretry_for=[ConnectionError])
    def settle():
        raise error

    settle.delay()
    monkeypatch.setattr(runs.broker, "publish", down)
    assert (queue.run_all(), queue.error.requeue) == (["Reject"], True)


@sqlite
@pytest.mark.parametrize("shape", [lambda a, b: [a, b], chain, group])
def test_callbacks_that_a_replay_sends_again_run_once(queue, engine, atomic, shape):
    @atomic()
    def note(earlier, entry):
        write(current_session(), entry)

    note.apply_async([None, "A"], link=shape(note.s("B"), note.s("C")))
    (message,) = queue.take()
    queue.run(message), queue.run(message)
    assert (set(queue.run_all()), entries(engine)) == ({"done"}, ["A", "B", "C"])


@sqlite
def test_a_task_may_replace_itself(queue, engine, atomic):
    @atomic(bind=True)
    def count(self, left):
        with (db := current_session()).begin():
            write(db, str(left))
        with db.begin():  # which Celery's Ignore rolls back
            return self.replace(count.s(left - 1)) if left else "end"

    result = count.delay(2)
    for _ in range(3):
        (message,) = queue.take()
        queue.run(message), queue.run(message)
        assert not queue.take()
        queue.relay(engine)
    assert (entries(engine), result.get()) == (["2", "1", "0"], "end")


@sqlite
@pytest.mark.parametrize(
    ("options", "pages"), [({}, [0, 1]), ({"key": "job", "ignore": "page"}, [0])]
)
def test_a_replacement_is_not_taken_for_a_replay(queue, engine, either, options, pages):
    seen, plain = [], queue.task(Task)(lambda: None)

    @either(bind=True, **options)
    def export(self, job, page):
        seen.append(page)
        if not page:
            self.replace(chord([plain.si(), plain.si()], plain.si() | export.si(job, 1)))

    export.delay("J", 0)
    outcomes = queue.run_all()
    queue.relay(engine)
    outcomes += queue.run_all()
    assert (seen, outcomes[-1]) == (pages, "KeyReused" if options else "done")


@sqlite
def test_a_hook_that_calls_its_task_does_not_have_its_id(queue, either):
    seen = []
    task = either(on_success=lambda self, *_: self("B"))(lambda order: seen.append(order))
    task.apply_async(["A"], parent_id="another")
    assert (queue.run_all(), seen) == (["done"], ["A", "B"])


@sqlite
@pytest.mark.parametrize(("ignored", "second"), [(True, "done"), (False, "ResultNotStored")])
def test_a_result_that_cannot_be_stored_matters_only_if_it_is_wanted(
    queue, either, ignored, second
):
    either(ignore_result=ignored)(lambda: object()).delay()
    (message,) = queue.take()
    queue.run(message)
    assert queue.run(message) == second


@sqlite
def test_a_function_inside_keeps_its_key_as_long_as_the_task(queue, leased, new_store):
    charge = idempotent(store := new_store("sqlite"), key="order", name="charge")(lambda order: 1)
    leased(ttl=30 * 86400)(lambda: charge("A")).delay()
    assert (queue.run_all(), days_kept(store)) == (["done"], {"A": 30})


@sqlite
def test_called_as_a_function_it_joins_its_callers_session(queue, engine, atomic):
    @atomic(key="entry")
    def keyed(entry):
        write(current_session(), entry)

    @atomic()
    def count(left, fails=False):
        write(current_session(), str(left))
        keyed("once")
        if left:
            count(left - 1)
        assert not fails

    count.delay(1, fails=True), count.delay(1)
    assert queue.run_all() == ["AssertionError", "done"]
    count(0)
    assert entries(engine) == ["1", "once", "0", "0"]
    inside = onceward.atomic(key="key", name="inside")(lambda db, key: count(0))
    with engine.begin() as db, pytest.raises(onceward.TransactionMisuse, match="with delay"):
        inside(db, "A")


@sqlite
def test_a_class_or_a_mixin_that_calls_run_is_guarded_too(queue, engine):
    class InContext(Task):
        def __call__(self, *args):
            return self.run(*args)

    class Settle(InContext, AtomicTask):
        store = engine

        def __init__(self):
            self.prefix = "order "

        def run(self, order):
            write(current_session(), self.prefix + order)

    queue.app.register_task(Settle()).delay("A")
    (message,) = queue.take()
    assert ([queue.run(message), queue.run(message)], entries(engine)) == (
        ["done"] * 2,
        ["order A"],
    )


@sqlite
@pytest.mark.parametrize("throw", [True, False])
def test_apply_is_keyed_and_retries(engine, atomic, throw):
    @atomic(bind=True)
    def settle(self):
        write(current_session(), f"try {self.request.retries}")
        return None if self.request.retries else self.retry(throw=throw)

    assert [settle.apply(task_id="A").state for _ in range(2)] == ["SUCCESS"] * 2
    assert entries(engine) == ["try 1"]


@sqlite
def test_flask_sqlalchemy_needs_only_its_db_as_the_store(queue, engine):
    web = flask.Flask(__name__)
    web.config["SQLALCHEMY_DATABASE_URI"] = engine.url
    db = flask_sqlalchemy.SQLAlchemy(web)
    web.wsgi_app = wsgi.IdempotencyMiddleware(web.wsgi_app, db, atomic=True)

    @queue.task(AtomicTask, store=db)
    def settle(order):
        db.session.add(Entry(entry=f"settled {order}"))
        db.session.commit()

    @web.post("/")
    def place():
        db.session.add(order := Entry(entry="A"))
        db.session.commit()
        return settle.delay(order.entry).id

    assert web.test_client().post("/", headers={"Idempotency-Key": "1"}).status_code == 200
    assert not queue.take()
    queue.relay(engine)
    assert [queue.run(each) for each in queue.take() * 2] == ["done"] * 2
    assert entries(engine) == ["A", "settled A"]


def test_the_url_of_an_async_application_serves(queue, new_store):
    url = new_store("sqlite+aiosqlite")
    task = queue.task(AtomicTask, store=url)(lambda: current_session().scalar(sa.select(1)))
    assert task.apply().get() == 1


async def awaited():
    pass


@pytest.mark.parametrize(
    ("base", "options", "body", "message"),
    [
        (AtomicTask, {"store": "redis://localhost"}, int, "Redis cannot join"),
        (AtomicTask, {"using": "other"}, int, "takes no store"),
        (AtomicTask, {}, awaited, "async def"),
        (IdempotentTask, {"key": "order"}, lambda number: 0, "name a parameter"),
        (IdempotentTask, {"ignore": "number"}, lambda number: 0, "goes with key"),
        (IdempotentTask, {"retry_on": "OSError"}, int, "retry_on takes"),
    ],
)
def test_a_bad_option_stops_the_worker_from_starting(
    queue, monkeypatch, base, options, body, message
):
    queue.task(base, **{"store": "sqlite://"} | options)(body if body is not int else lambda: 0)
    # A worker sets this for the whole process, and later tests could then get no result.
    monkeypatch.setattr("celery._state._task_join_will_block", False)
    with pytest.raises(ConfigurationError, match=message):
        queue.app.WorkController(pool_cls="solo")
