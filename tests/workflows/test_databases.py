"""Runs under lost replies, deadlocks, isolation levels, tenants and other drivers."""

import contextlib
import contextvars
import itertools

import pytest
import sqlalchemy as sa
from django.db import connection
from sqlalchemy.orm import sessionmaker

from onceward import KeyReused, StoreUnavailable, TransactionLost
from onceward.workflows import Abort, Finisher
from tests.support import stores
from tests.support.stores import entries, only, write
from tests.support.waiting import PATIENCE, until
from tests.workflows.shop import UNDONE, WHOLE, Shop, failing

tenant = contextvars.ContextVar("tenant", default="public")


@only("postgresql", "mysql")
@pytest.mark.thorough("mysql", "hold")
@pytest.mark.parametrize("on_unknown", ["retry", "hold"])
def test_the_reply_to_any_commit_may_be_lost(engine, sql_store, relayed, tmp_path, on_unknown):
    relay, url = relayed(sql_store)
    shop = Shop(url, tmp_path, on_unknown=on_unknown, wait=PATIENCE)
    shop.buy("first")
    places = ["after reserve", "after charge", "after confirm", "after refund", "after release"]
    for number, (prefix, place) in enumerate(itertools.product(("paid", "refused"), places)):
        order = f"{prefix}-{number}"
        shop.hooks = {place: lambda: relay.lose_reply_to(b"COMMIT")}
        with contextlib.suppress(StoreUnavailable, Abort):
            shop.buy(order)
        shop.hooks = {}
        relay.disarm()
        with contextlib.suppress(Abort):
            shop.buy(order)
        expected = (WHOLE, ["charge"]) if prefix == "paid" else (UNDONE, ["charge", "refund"])
        assert (shop.effects(order), len(shop.requests(order))) == (expected, len(expected[1]))


@only("postgresql")
def test_write_call_write_takes_seven_round_trips(engine, sql_store, relayed, tmp_path):
    relay, url = relayed(sql_store)
    shop = Shop(url, tmp_path)
    counts = []

    def is_undisturbed():  # by the first call's sweep, and its connection for renewals
        before = sum(relay.round_trips)
        shop.buy(f"O-{len(counts)}")
        counts.append(sum(relay.round_trips) - before)
        return counts[-1] <= 7 or len(counts) == 100

    until(is_undisturbed)
    assert min(counts) == 7


@only("postgresql")
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_in_a_translated_schema(engine, tmp_path, stack, driver):
    with engine.begin() as db:
        db.exec_driver_sql("CREATE SCHEMA shop")
    theirs = sa.create_engine(engine.url.set(drivername=f"postgresql+{driver}"))
    stack.callback(theirs.dispose)
    theirs = theirs.execution_options(schema_translate_map={None: "shop"})
    stores.LEDGER.create(theirs)
    shop = Shop(theirs, tmp_path)
    shop.hooks = {"after confirm": failing(KeyError())}
    with pytest.raises(KeyError):
        shop.buy("A")
    shop.finish()
    assert (entries(theirs), entries(engine)) == (["reserve A", "confirm A"], [])
    assert not sa.inspect(engine).has_table("onceward_runs")


@only("postgresql")
def test_a_tenant_is_an_argument_and_not_a_setting_of_the_session(engine, shop):
    def add(db, schema):
        db.execute(sa.text(f"SET LOCAL search_path = {schema}"))
        write(db, schema)

    def both(run, order):
        run.write("theirs", add, "ann")
        run.write("ours", shop.write("ours"), order)

    with engine.begin() as db:
        db.exec_driver_sql("CREATE SCHEMA ann; CREATE TABLE ann.ledger (LIKE ledger INCLUDING ALL)")
    shop.define(both)("A")
    assert entries(engine) == ["ours A"]

    def turn_to_tenant(connection):
        connection.exec_driver_sql(f"SET LOCAL search_path = {tenant.get()}, public")

    maker, body = sessionmaker(engine), shop.checkout.__wrapped__
    sa.event.listen(maker, "after_begin", lambda _, __, connection: turn_to_tenant(connection))
    token = tenant.set("ann")
    with pytest.raises(KeyReused, match="pass the tenant as an argument"):
        shop.define(body, engine, session=maker)("B", 1)
    sa.event.listen(engine, "begin", turn_to_tenant)
    with pytest.raises(KeyReused, match="put the tenant in the key"):
        shop.define(both, engine)("A")
    shop.hooks = {"before charge": failing(ConnectionRefusedError())}
    with pytest.raises(ConnectionError):
        shop.define(body, engine)("C", 1)
    tenant.reset(token)
    Finisher([shop.define(body, engine)]).drain(patience=0)
    assert (shop.state("C"), shop.calls("C")) == ("stuck", [])


@only("postgresql")
def test_a_renewal_does_not_break_a_write_under_repeatable_read(engine, tmp_path, sql_store):
    strict = engine.execution_options(isolation_level="REPEATABLE READ")
    shop, watch = Shop(strict, tmp_path, lease=0.3), Shop(sql_store, tmp_path)

    def until_the_lease_is_renewed_or_over():
        first = watch.row("A").lease_until
        until(lambda: (row := watch.row("A")).lease_until != first or not row.is_held)

    shop.hooks = {"after confirm": until_the_lease_is_renewed_or_over}
    shop.buy("A")
    assert watch.writes("A") == WHOLE


@only("mysql")
def test_a_body_cannot_go_on_after_its_transaction_has_ended(shop):
    def as_in_a_deadlock(db):
        db.execute(sa.text("ROLLBACK"))
        raise KeyError

    def checkout(run, order, cents):
        run.write("reserve", shop.write("reserve"), order)
        with contextlib.suppress(KeyError):
            run.write("lock", as_in_a_deadlock)
        run.call("charge", shop.call("charge"), order)

    with pytest.raises(TransactionLost, match="as after a deadlock"):
        shop.define(checkout)("A", 1)
    assert shop.effects("A") == ([], [])


@only("postgresql")
def test_a_django_write_may_turn_to_its_tenant(new_shop, engine):
    def add(order):
        connection.cursor().execute("SET LOCAL search_path = ann")
        return shop.write("theirs")(order)

    def checkout(run, order):
        run.write("first", add, order)
        run.write("ours", shop.write("ours"), order)
        run.call("charge", shop.call("charge"), order)
        run.write("second", add, order)

    with engine.begin() as db:
        db.exec_driver_sql("CREATE SCHEMA ann; CREATE TABLE ann.ledger (LIKE ledger INCLUDING ALL)")
    shop = new_shop("django")
    shop.define(checkout)("A")
    theirs = entries(engine.execution_options(schema_translate_map={None: "ann"}))
    assert (shop.state("A"), entries(engine), theirs) == ("done", ["ours A"], ["theirs A"] * 2)


@only("postgresql")
def test_a_commit_that_the_database_refuses_makes_no_call(shop, engine):
    def checkout(run, order):
        run.write("twice", lambda db: [write(db, order).rowcount for _ in range(2)])
        try:
            run.call("charge", shop.call("charge"), order)
        except sa.exc.IntegrityError:
            raise Abort from None

    with engine.begin() as db:
        db.exec_driver_sql("ALTER TABLE ledger ADD UNIQUE (entry) DEFERRABLE INITIALLY DEFERRED")
    with pytest.raises(sa.exc.IntegrityError):
        shop.define(checkout)("A")
    assert (shop.row("A"), entries(engine), shop.calls("A")) == (None, [], [])
