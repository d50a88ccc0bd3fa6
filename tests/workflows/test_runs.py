"""A run going forward, resuming and being undone, in one process."""

import asyncio
import dataclasses
import decimal
import functools
import itertools
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import sessionmaker

import onceward
from onceward import (
    ConfigurationError,
    InProgress,
    InvalidArgument,
    InvalidValue,
    KeyReused,
    OutcomeUnknown,
    ResultNotStored,
    TransactionMisuse,
    current,
)
from onceward.messaging import Consumer, send
from onceward.workflows import Abort, Finisher, exceptions, workflow
from onceward.workflows.runs import RUNS
from tests.shops.djangoshop import harness
from tests.support import stores
from tests.support.stores import Entry, entries, only, write
from tests.support.waiting import PATIENCE, until
from tests.workflows.shop import UNDONE, WHOLE, failing

pytestmark = pytest.mark.migrated

on_sqlite = only("sqlite")


@dataclasses.dataclass
class Receipt:
    order: str
    total: decimal.Decimal


@dataclasses.dataclass
class Placed:
    entry: Entry


class Declined(Abort):
    def __init__(self, code, *, retry):
        super().__init__(f"declined with {code}")
        self.code, self.retry = code, retry


@pytest.mark.thorough("async-postgresql", "async-mysql", "async def-mysql")
def test_a_run_ends_whole_or_undone_and_repeats_get_the_same(any_shop, engine):
    shop = any_shop
    assert shop.buy("A") == shop.buy("A") == ["A"] * 3
    for _ in range(2):
        with pytest.raises(Abort, match="out of stock"):
            shop.buy("refused")
    assert (shop.state("A"), *shop.effects("A")) == ("done", WHOLE, ["charge"])
    assert (shop.state("refused"), shop.writes("refused")) == ("undone", UNDONE)
    (_, charge), (_, refund) = shop.requests("refused")
    assert len({charge, refund, shop.requests("A")[0][1]}) == 3
    with engine.connect() as db:
        assert db.scalars(sa.select(RUNS.c.arguments)).all() == [None, None]
    assert stores.records(engine) == []
    with pytest.raises(KeyReused):
        shop.buy("A", 101)


@pytest.mark.thorough("postgresql", "mysql")
def test_after_any_failure_a_repeat_or_the_finisher_goes_on(any_shop):
    shop = any_shop
    places = ["after reserve", "before charge", "after charge", "after confirm"]
    for number, (place, resume) in enumerate(itertools.product(places, (shop.buy, None))):
        order, shop.hooks = f"O-{number}", {place: failing(ZeroDivisionError())}
        with pytest.raises(ZeroDivisionError):
            shop.buy(order)
        assert (shop.state(order), "confirm" in shop.writes(order)) == ("open", False)
        resume(order) if resume else shop.finish()
        assert (shop.state(order), *shop.effects(order)) == ("done", WHOLE, ["charge"])
        assert len(shop.requests(order)) == 1 + (place == "after charge")


@pytest.mark.thorough("postgresql", "mysql")
def test_undoing_goes_in_reverse_and_resumes(any_shop):
    shop, seen = any_shop, []
    shop.hooks = {"after release": failing(KeyError()), "after refund": lambda: seen.append(1)}
    with pytest.raises(KeyError):
        shop.buy("refused")
    assert (shop.state("refused"), shop.writes("refused"), seen) == ("undoing", ["reserve"], [1])
    shop.finish()
    assert (shop.state("refused"), shop.writes("refused"), seen) == ("undone", UNDONE, [1])


@on_sqlite
@pytest.mark.parametrize(
    ("place", "writes", "calls"),
    [
        ("after reserve", [], []),
        ("before charge", UNDONE, []),
        ("after confirm", UNDONE, ["charge", "refund"]),
    ],
)
def test_a_step_that_aborts_is_not_undone_itself(new_shop, place, writes, calls):
    shop = new_shop(on_unknown="hold")
    shop.hooks = {place: failing(Declined(51, retry=False))}
    for _ in range(2):
        with pytest.raises(Declined, match="declined with 51") as raised:
            shop.buy("A")
        assert (raised.value.code, raised.value.retry) == (51, False)
    assert (shop.state("A"), *shop.effects("A")) == ("undone", writes, calls)


@on_sqlite
def test_only_the_finisher_spends_attempts_and_then_it_undoes_the_run(new_shop):
    shop = new_shop(attempts=2)
    shop.hooks = {"before confirm": failing(KeyError(), 4 + 2)}
    for _ in range(4):
        with pytest.raises(KeyError):
            shop.buy("A")
    assert (shop.row("A").attempts, shop.row("A").failure) == (0, "KeyError at confirm")
    shop.finish()  # a third attempt would succeed, but undoing runs no forward step
    assert shop.effects("A") == (UNDONE, ["charge", "refund"])
    with pytest.raises(Abort, match="gave up after 2 attempts"):
        shop.buy("A")


@on_sqlite
def test_a_call_that_stays_unknown_is_not_made_again_to_undo_the_run(new_shop):
    shop = new_shop(attempts=1)
    shop.hooks = {"after charge": failing(TimeoutError(), 2)}
    with pytest.raises(TimeoutError):
        shop.buy("A")
    shop.finish()
    assert (shop.state("A"), shop.writes("A")) == ("stuck_undoing", ["reserve"])
    assert len(shop.requests("A")) == 2


@on_sqlite
def test_an_unknown_call_is_held_but_one_in_retry_on_is_not(new_shop):
    shop = new_shop(on_unknown="hold")
    shop.hooks = {"before charge": failing(ConnectionRefusedError())}
    shop.hooks["after charge"] = failing(TimeoutError())
    for error, state in [
        (ConnectionError, "open"),
        (TimeoutError, "stuck"),
        (OutcomeUnknown, "stuck"),
    ]:
        with pytest.raises(error):
            shop.buy("A")
        assert shop.state("A") == state
    shop.finish()
    assert (shop.state("A"), *shop.effects("A")) == ("stuck", ["reserve"], ["charge"])


@on_sqlite
@pytest.mark.parametrize("place", ["before charge", "after charge"])
@pytest.mark.parametrize("is_undone", [False, True])
def test_a_function_can_find_out_what_came_of_a_call(new_shop, command, place, is_undone):
    def look_up(attempt):
        order = attempt.arguments["order"]
        return (
            order
            if ("charge", attempt.derive("provider")) in shop.requests(order)
            else onceward.RETRY
        )

    shop = new_shop(on_unknown=look_up)
    shop.hooks = {place: failing(TimeoutError())}
    with pytest.raises(TimeoutError):
        shop.buy("A")
    if is_undone:
        command("runs", "abort", "A", "--store", shop.url)
    shop.finish()
    undone = ["charge", "refund"] * (place == "after charge")
    assert [what for what, _ in shop.requests("A")] == (undone if is_undone else ["charge"])
    assert shop.writes("A") == (UNDONE if is_undone else WHOLE)


@on_sqlite
def test_a_failure_that_the_body_caught_happens_again_in_a_replay(shop):
    def checkout(run, order, cents):
        try:
            run.call("card", shop.call("card"), order, retry_on=ConnectionError)
        except ConnectionRefusedError as error:
            run.call("wallet", shop.call("wallet"), order, error.errno)
        return run.write("confirm", shop.write("confirm"), order)

    shop.checkout = shop.define(checkout)
    shop.hooks = {"before card": failing(ConnectionRefusedError(111, "refused"))}
    shop.hooks["before confirm"] = failing(KeyError())
    with pytest.raises(KeyError):
        shop.buy("A")
    shop.buy("A")
    assert shop.effects("A") == (["confirm"], ["wallet"])


@on_sqlite
@pytest.mark.parametrize("then", ["pays", "returns", "aborts"])
def test_a_body_cannot_go_on_past_an_unknown_call(shop, then):
    def checkout(run, order, cents):
        run.write("reserve", shop.write("reserve"), order, undo=shop.write("release"))
        try:
            run.call("card", shop.call("card"), order)
        except TimeoutError:
            if then == "aborts":
                raise Abort("no luck") from None
            if then == "pays":
                run.call("wallet", shop.call("wallet"), order)

    shop.checkout, shop.hooks = shop.define(checkout), {"after card": failing(TimeoutError())}
    with pytest.raises((TimeoutError, OutcomeUnknown)):
        shop.buy("A")
    assert (shop.state("A")[:5], *shop.effects("A")) == ("stuck", ["reserve"], ["card"])


def deployed(shop, *names, abort=False):
    def checkout(run, order, cents):
        for name in names:
            run.write(name, shop.write(name), order, undo=shop.write(f"un{name}"))
        if abort:
            raise Abort

    shop.checkout = shop.define(checkout)


@on_sqlite
@pytest.mark.parametrize(
    ("after", "writes"),
    [("axbc", "abxc"), ("bc", "abc"), ("bac", "abc"), ("cab", "abc"), ("b", "ab"), ("ac", "abc")],
)
def test_a_deploy_may_add_drop_or_move_steps(shop, after, writes):
    deployed(shop, *"abc")
    shop.hooks = {"before c": failing(KeyError())}
    with pytest.raises(KeyError):
        shop.buy("A")
    deployed(shop, *after)
    shop.finish()
    assert (shop.state("A"), shop.writes("A")) == ("done", [*writes])


@on_sqlite
def test_steps_are_undone_in_the_reverse_of_the_order_that_they_ran_in(shop):
    deployed(shop, *"abc")
    shop.hooks = {"before c": failing(KeyError())}
    with pytest.raises(KeyError):
        shop.buy("A")
    deployed(shop, *"xba", abort=True)
    shop.finish()
    assert shop.writes("A") == ["a", "b", "x", "unx", "unb", "una"]


@on_sqlite
def test_an_undo_that_the_body_no_longer_reaches_is_left_to_an_operator(shop, command):
    deployed(shop, *"abc")
    shop.hooks = {"before c": failing(KeyError())}
    with pytest.raises(KeyError):
        shop.buy("A")
    deployed(shop, "a", abort=True)
    with pytest.raises(ResultNotStored, match="cannot undo its step 'b'"):
        shop.buy("A")
    assert (shop.state("A"), shop.writes("A")) == ("stuck_undoing", ["a", "b"])
    command("runs", "abort", "A", "--undone", "b", "--store", shop.url)
    shop.finish()
    assert (shop.state("A"), shop.writes("A")) == ("undone", ["a", "b", "una"])


@on_sqlite
def test_undoing_runs_no_step_that_a_deploy_has_added(shop):
    deployed(shop, *"ab", abort=True)
    shop.hooks = {"before unb": failing(KeyError())}
    with pytest.raises(KeyError):
        shop.buy("A")
    deployed(shop, *"abx", abort=True)
    shop.finish()
    assert (shop.state("A"), shop.writes("A")) == ("undone", ["a", "b", "unb", "una"])


@on_sqlite
def test_a_deploy_that_drops_an_unknown_call_does_not_hide_it(shop):
    shop.hooks = {"after charge": failing(TimeoutError())}
    with pytest.raises(TimeoutError):
        shop.buy("A")
    deployed(shop, "reserve", "confirm")
    shop.finish()
    assert shop.state("A") == "stuck"


@on_sqlite
def test_a_body_that_reads_its_own_writes_and_returns_does_not_end_the_run(shop, command):
    def checkout(run, order, cents):
        return "exists" if shop.writes(order) else usual(run, order, cents)

    usual = shop.checkout.__wrapped__
    shop.checkout, shop.hooks = shop.define(checkout), {"before confirm": failing(KeyError())}
    for error in (KeyError, TransactionMisuse):
        with pytest.raises(error):
            shop.buy("A")
    assert shop.state("A") == "stuck"
    command("runs", "retry", "A", "--dropped", "charge", "--store", shop.url)
    shop.finish()
    assert shop.buy("A") == "exists"


@on_sqlite
def test_a_deploy_cannot_change_the_arguments_of_an_open_run(shop):
    def before(run, order, currency="jpy"):
        run.write("reserve", shop.write("reserve"), order)

    def new_default(run, order, currency="usd"):
        run.write("reserve", shop.write(currency), order)

    def renamed(run, order, unit="usd"):
        run.write("reserve", shop.write(unit), order)

    for order, body in (("A", new_default), ("B", renamed)):
        shop.hooks = {"before reserve": failing(KeyError())}
        with pytest.raises(KeyError):
            shop.define(before)(order)
        Finisher([shop.define(body)]).drain(patience=0)
    assert (shop.writes("A"), shop.writes("B"), shop.state("B")) == (["jpy"], [], "stuck")


@on_sqlite
def test_a_finisher_with_another_closure_leaves_the_run_alone(engine, shop):
    def for_tenant(tenant):
        @workflow(engine, key="order")
        def checkout(run, order):
            run.write("reserve", shop.write(tenant), order)

        return checkout

    shop.hooks = {"before ann": failing(KeyError())}
    with pytest.raises(KeyError):
        for_tenant("ann")("A")
    Finisher([for_tenant("bob")]).drain(patience=0)
    assert (shop.state("A"), shop.writes("A")) == ("stuck", [])


@on_sqlite
def test_a_step_may_return_its_argument_and_an_undo_anything(shop):
    def checkout(run, order, cents):
        run.write("reserve", lambda db, given: given, order, undo=lambda db, _: write(db, "un do"))
        run.call("charge", str, order)
        run.write("confirm", shop.write("confirm"), "A")
        raise Abort(ValueError("no"))

    shop.checkout, shop.hooks = shop.define(checkout), {"before confirm": failing(KeyError())}
    for error in (KeyError, Abort, Abort):
        with pytest.raises(error) as raised:
            shop.buy(uuid.UUID(int=1))
    assert (raised.value.reason, str(raised.value), shop.writes("do")) == ("no", "no", ["un"])


@on_sqlite
def test_a_stored_failure_that_leaves_the_body_undoes_the_run(shop):
    def checkout(run, order, cents):
        run.write("reserve", shop.write("reserve"), order, undo=shop.write("release"))
        try:
            run.call("charge", shop.call("charge"), order, retry_on=ConnectionError)
        finally:
            run.call("audit", int)

    refusal = ConnectionRefusedError()
    refusal.code, refusal.headers = "busy", {"Authorization": "Bearer s3cret-s3cret"}
    shop.checkout, shop.hooks = shop.define(checkout), {"before charge": failing(refusal)}
    with pytest.raises(Abort, match="ConnectionRefusedError"):
        shop.buy("A")
    assert shop.effects("A") == (UNDONE, [])
    stored = exceptions.dump(checkout, refusal)
    assert (b"busy" in stored, b"s3cret" in stored) == (True, False)


@on_sqlite
def test_an_undo_that_aborts_leaves_the_run_to_an_operator(shop):
    shop.hooks = {"before refund": failing(Abort("too late"))}
    with pytest.raises(OutcomeUnknown, match="has raised Abort"):
        shop.buy("refused")
    assert (shop.state("refused"), shop.writes("refused")) == ("stuck_undoing", ["reserve"])


@on_sqlite
def test_a_workflow_may_be_a_step_of_another(shop):
    def basket(run, order):
        return run.call("checkout", shop.checkout, f"inner-{order}", 100)

    outer, shop.hooks = shop.define(basket, name="basket"), {"before confirm": failing(KeyError())}
    with pytest.raises(KeyError):
        outer("A")
    Finisher([outer]).drain(patience=0)
    assert (shop.state("A"), *shop.effects("inner-A")) == ("done", WHOLE, ["charge"])


@on_sqlite
def test_mapped_objects_are_changed_only_in_a_write(engine, shop):
    def place(db, *ids) -> list[Entry]:
        db.add_all(lines := [Entry(id=each, entry="new") for each in ids])
        return lines

    def pay(db, lines):
        for line in lines:
            line.entry += " paid"

    def checkout(run, order, change):
        lines = run.write("place", place, order, order + 1)
        with pytest.raises(sa.exc.IntegrityError):
            run.write("twice", place, order)
        run.write("pay", pay, lines)
        for line in lines:
            run.write(f"pay-{line.id}", pay, [line])
        if change:
            run.write("change", lambda db: pay(db, lines))

    shop.define(checkout)(1, False)
    assert entries(engine) == ["new paid paid"] * 2
    with pytest.raises(TransactionMisuse, match="would be lost"):
        shop.define(checkout)(3, True)


@on_sqlite
async def test_a_cancelled_run_is_held_until_the_thread_of_its_call_has_ended(new_shop):
    shop, entered, go_on = new_shop("async def", wait=0), threading.Event(), threading.Event()
    shop.hooks = {"before charge": lambda: (entered.set(), go_on.wait(PATIENCE))}
    request = asyncio.create_task(shop.checkout("A", 1))
    await asyncio.to_thread(entered.wait, PATIENCE)
    request.cancel()
    assert not (await asyncio.wait([request], timeout=0.2))[0]
    with pytest.raises(InProgress):
        await shop.checkout("A", 1)
    go_on.set()
    with pytest.raises(asyncio.CancelledError):
        await request


@on_sqlite
async def test_steps_side_by_side_or_cut_short_leave_the_run_open(new_shop):
    async def together(run, order):
        entered, failed = asyncio.Event(), asyncio.Event()

        async def slow():
            entered.set()
            await failed.wait()
            await asyncio.sleep(0.1)  # so that it outlasts the body

        async def second():
            await entered.wait()
            failed.set()
            await run.call("b", int)

        await asyncio.gather(run.call("a", slow), second())

    async def impatient(run, order):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as limit:
                await run.call("a", lambda: stall(limit))

    async def stall(limit):
        limit.reschedule(0)
        await asyncio.Event().wait()

    shop = new_shop("async def")
    with pytest.raises(TransactionMisuse, match="one step at a time"):
        await shop.define(together)("A")
    assert (shop.row("A").is_held, stores.states(shop.url)) == (False, {"A": "done"})
    with pytest.raises(onceward.TransactionLost, match="cut short"):
        await shop.define(impatient)("B")


@on_sqlite
async def test_a_def_write_works_under_async_def(engine, shop):
    class Stock:
        def add(self, db, entry):
            write(db, entry)

        async def __call__(self, db, entry):
            await write(db, entry)

    async def checkout(run, order):
        await run.write("method", stock.add, "a")
        await run.write("object", stock, "b")
        await run.write("around def", lambda db: stock.add(db, "c"))
        await run.write("around async def", lambda db: stock(db, "d"))

    stock = Stock()
    await shop.define(checkout)("A")
    assert entries(engine) == [*"abcd"]


@on_sqlite
def test_a_mapped_object_inside_a_result_cannot_be_changed_unseen(shop):
    def place(db) -> Placed:
        db.add(entry := Entry(entry="new"))
        return Placed(entry)

    def checkout(run, order):
        placed = run.write("place", place)
        run.write("pay", lambda db, placed: setattr(placed.entry, "entry", "paid"), placed)

    with pytest.raises(TransactionMisuse, match="would be lost"):
        shop.define(checkout)("A")


@on_sqlite
def test_a_replayed_django_instance_does_not_revert_a_later_write(new_shop, engine):
    def add(entry, word):
        entry.entry += word
        entry.save()

    def checkout(run, order, how):
        entry = run.write("place", lambda: harness.Entry.objects.create(entry=order))
        run.write("reserve", add, entry, " reserved")
        run.call("charge", shop.call("charge"), order, on_unknown="retry")
        if how == "body":
            entry.entry = "set in the body,"
        function = (lambda _, word: add(entry, word)) if how == "closure" else add
        run.write("confirm", function, entry, " paid")

    shop = new_shop("django")
    shop.checkout, shop.hooks = shop.define(checkout), {"after charge": failing(KeyError())}
    with pytest.raises(KeyError):
        shop.buy("A", "argument")
    shop.finish()
    shop.buy("B", "body")
    with pytest.raises(TransactionMisuse, match="pass it to a write as an argument"):
        shop.buy("C", "closure")
    assert entries(engine) == ["A reserved paid", "set in the body, paid", "C reserved"]


@on_sqlite
def test_a_failure_that_cannot_be_replayed_cannot_be_passed_over(shop):
    def checkout(run, order):
        with pytest.raises(ExceptionGroup):
            run.write("all", shop.write("all"), order)
        run.call("charge", shop.call("charge"), order)

    shop.hooks = {"before all": failing(ExceptionGroup("both", [KeyError()]))}
    with pytest.raises(InvalidValue, match="catch it inside the step"):
        shop.define(checkout)("A")
    assert shop.calls("A") == []


@on_sqlite
def test_bad_use_is_refused_at_once(shop, sql_store):
    def refused(error, message, body, argument=1):
        key = uuid.uuid4().hex
        with pytest.raises(error, match=message):
            shop.define(body)(key, argument)
        return key

    def twice(run, order, _):
        for _ in range(2):
            run.call("mail", shop.call("mail"), order)

    def swallowing(run, order, _):
        with pytest.raises(ConfigurationError):
            twice(run, order, _)

    def nested(run, order, _):
        run.call("outer", lambda: run.call("inner", int))

    async def awaited(_):
        pass

    assert len(shop.requests(refused(ConfigurationError, "two steps named 'mail'", twice))) == 1
    refused(ConfigurationError, "two steps", swallowing)
    assert not shop.row(refused(InvalidArgument, "cannot store", twice, threading.Lock()))
    refused(TransactionMisuse, "one step at a time", nested)
    for error, message, step in [
        (ConfigurationError, "starts with its name", lambda run: run.call(int, 1)),
        (ConfigurationError, "takes a function", lambda run: run.call("a", "text")),
        (ConfigurationError, "cannot call", lambda run: run.call("a", twice, 1)),
        (ConfigurationError, "the undo of", lambda run: run.call("a", int, undo=twice)),
        (ConfigurationError, "async def", lambda run: run.write("a", awaited)),
        (InvalidArgument, "cannot compare", lambda run: run.call("a", id, threading.Lock())),
        (InvalidValue, "cannot be stored", lambda run: run.write("a", lambda _: threading.Lock())),
        (TransactionMisuse, "commit", lambda run: run.write("a", lambda db: db.commit())),
        (TransactionMisuse, "another workflow", lambda run: shop.checkout("B", 1)),
    ]:
        refused(error, message, functools.wraps(twice)(lambda run, order, _, s=step: s(run)))
    with pytest.raises(ConfigurationError, match="first parameter"):
        workflow(sql_store, key="order")(lambda self, order: None)
    with pytest.raises(ConfigurationError, match="Redis"):
        workflow("redis://127.0.0.1:1", key="order")(twice)("A", 1)


@on_sqlite
def test_a_step_that_gets_other_arguments_than_at_first_is_refused(shop):
    def checkout(run, order, cents):
        run.call("charge", shop.call("charge"), order, next(amounts), on_unknown="retry")
        run.write("confirm", shop.write("confirm"), order)

    amounts, shop.checkout = itertools.count(), shop.define(checkout)
    for order, place in (("A", "after charge"), ("B", "before confirm")):
        shop.hooks = {place: failing(KeyError())}
        for error in (KeyError, KeyReused):
            with pytest.raises(error):
                shop.buy(order)
        assert (shop.writes(order), len(shop.requests(order))) == ([], 1)


@on_sqlite
def test_a_step_that_is_not_awaited_is_refused(new_shop):
    async def checkout(run, order, cents):
        run.call("charge", shop.call("charge"), order).close()

    shop = new_shop("async def")
    shop.checkout = shop.define(checkout)
    with pytest.raises(TransactionMisuse, match="await each"):
        shop.buy("A")
    assert (shop.state("A"), shop.calls("A")) == ("open", [])


def test_arguments_results_objects_hooks_and_messages(engine):
    seen, hook = [], failing(KeyError())

    def place(db, order) -> Entry:
        db.add(entry := Entry(entry=order))
        send(db, "orders", {"order": order})
        onceward.on_commit(lambda: seen.append(entries(engine)))
        return entry

    def confirm(db, entry, total):
        entry.entry += f" paid {total}"
        hook()

    @workflow(session=sessionmaker(engine), key=lambda receipt, **_: receipt.order)
    def checkout(run, receipt: Receipt, *, tip=decimal.Decimal("0.10")) -> Receipt:
        entry = run.write("place", place, receipt.order)
        total = run.call("charge", sum, [receipt.total, tip])
        run.write("confirm", confirm, entry, total=total)
        return Receipt(entry.entry, total)

    with pytest.raises(KeyError):
        checkout(given := Receipt("A", decimal.Decimal("9.90")))
    Finisher([checkout]).drain(patience=0)
    assert checkout(given) == Receipt("A", decimal.Decimal("10.00"))
    assert (entries(engine), seen) == (["A paid 10.00"], [["A"]])
    Consumer(engine, "orders", lambda _, message: seen.append(message.json()), group="g").drain()
    assert seen[1:] == [{"order": "A"}]


@on_sqlite
def test_large_arguments_are_stored_and_compared_whole(shop):
    def checkout(run, order, lines):
        run.call("charge", len, lines)
        run.write("confirm", shop.write("confirm"), order)
        return lines

    lines = [{"sku": f"[{number}]", "cents": 1.0} for number in range(300)]
    for order, given in (("A", lines), ("B", [{"at": (1, 2), **line} for line in lines[:299]])):
        shop.checkout, shop.hooks = shop.define(checkout), {"before confirm": failing(KeyError())}
        with pytest.raises(KeyError):
            shop.buy(order, given)
        shop.finish()
        assert shop.buy(order, [dict(reversed(line.items())) for line in given]) == given
        with pytest.raises(KeyReused):
            shop.buy(order, [*given[:-1], {**given[-1], "cents": 2.0}])


@only("postgresql")
def test_write_call_write_takes_two_commits(shop, engine):
    shop.buy("first")
    with engine.begin() as db:
        db.exec_driver_sql("CREATE TABLE seen (id xid8)")
        db.exec_driver_sql(
            "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS "
            "'BEGIN INSERT INTO seen VALUES (pg_current_xact_id()); RETURN NULL; END'"
        )
        for table in ("ledger", "onceward_keys", "onceward_runs"):
            db.exec_driver_sql(
                f"CREATE TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON {table} "
                "FOR EACH ROW EXECUTE FUNCTION note()"
            )
    shop.buy("A")
    with engine.connect() as db:
        assert db.scalar(sa.text("SELECT count(DISTINCT id) FROM seen")) == 2


@pytest.mark.parametrize("place", ["after reserve", "after charge"])
@pytest.mark.thorough("mysql")
def test_duplicates_wait_for_the_run_that_is_under_way(new_shop, place):
    shop, impatient = new_shop(wait=PATIENCE), new_shop(wait=0)
    entered, go_on = threading.Event(), threading.Event()
    shop.buy("first")
    shop.hooks = {place: lambda: (entered.set(), go_on.wait(PATIENCE))}
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(shop.buy, "A") for _ in range(3)]
        assert entered.wait(PATIENCE)
        if (shop.url[:6], place) != ("sqlite", "after reserve"):  # where it queues for the lock
            with pytest.raises(InProgress):
                impatient.buy("A")
        go_on.set()
    assert [call.result() for call in calls] == [["A"] * 3] * 3
    assert (shop.writes("A"), len(shop.requests("A"))) == (WHOLE, 1)


@on_sqlite
def test_a_run_is_forgotten_after_its_ttl(new_shop):
    shop = new_shop(ttl=0.05)
    shop.buy("A")
    until(lambda: not shop.row("A"))
    shop.buy("A")
    assert shop.writes("A") == WHOLE * 2


def test_in_memory():
    engine = sa.create_engine(
        "sqlite://", poolclass=sa.StaticPool, connect_args={"check_same_thread": False}
    )
    stores.LEDGER.create(engine)
    hook = failing(KeyError())

    @workflow(engine, key="order")
    def checkout(run, order):
        run.write("reserve", lambda db: write(db, "reserve").rowcount)
        run.call("charge", lambda: current().note(order=order) and hook(), on_unknown="retry")
        run.write("confirm", lambda db: write(db, "confirm").rowcount)

    with pytest.raises(KeyError):
        checkout("A")
    Finisher([checkout]).drain(patience=0)
    checkout("A")
    assert entries(engine) == WHOLE


@pytest.mark.thorough("mysql", "psycopg")
@pytest.mark.parametrize("driver", stores.ASYNC_DRIVERS)
async def test_a_cancelled_run_is_finished_on_the_applications_loop(async_ledger, driver):
    engine, watch = async_ledger(driver)
    entered, keys = asyncio.Event(), []

    async def add(db, what):
        await write(db, what)

    async def charge():
        keys.append(current().derive("provider"))
        if not entered.is_set():
            entered.set()
            await asyncio.Event().wait()

    @workflow(engine, key="order")
    async def checkout(run, order):
        await run.write("reserve", add, "reserve")
        await run.call("charge", charge, on_unknown="retry")
        await run.write("confirm", add, "confirm")

    finishing = asyncio.create_task(onceward.aio.Finisher([checkout]).run())
    request = asyncio.create_task(checkout("A"))
    await entered.wait()
    request.cancel()
    await asyncio.to_thread(until, lambda: entries(watch) == WHOLE)
    finishing.cancel()
    await asyncio.gather(request, finishing, return_exceptions=True)
    await engine.dispose()
    assert keys == keys[:1] * 2
