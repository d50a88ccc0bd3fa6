"""An effectively-once handler is under the same guard as `@atomic`."""

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import sessionmaker

from onceward import on_commit, outside
from onceward.coordination import Lock
from tests.support import stores
from tests.support.bus import on, record


@on("postgresql", "mysql")
def test_a_write_on_another_connection_is_refused(bus):
    def handler(db, message):
        record(db, message)
        with outside() if message.id == "meant" else db.no_autoflush, bus.engine.begin() as other:
            stores.write(other, f"beside {message.id}")

    bus.send("stray", "meant")
    bus.consumer(handler, attempts=2).drain()
    assert sorted(bus.effects) == ["beside meant", "meant"]
    assert [("another connection" in x.error, x.message_id) for x in bus.dead_letters] == [
        (True, "stray")
    ]


@on(*stores.SQL)
@pytest.mark.parametrize("has_listener", [False, True])
def test_hooks_run_after_the_real_commit_only(bus, has_listener):
    seen, maker = [], sessionmaker(bus.engine)
    if has_listener:
        sa.event.listen(maker, "after_commit", lambda db: seen.append(db.info["id"] in bus.effects))

    def handler(db, message):
        if has_listener:
            db.info["id"] = message.id
        record(db, message)
        on_commit(lambda: seen.append((message.id, message.id in bus.effects)))
        assert message.id != "fails"

    bus.send("0", "fails", "1")
    bus.consumer(handler, attempts=2, store=None, session=maker).drain()
    assert seen == [x for id_ in "01" for x in [*[True] * has_listener, (id_, True)]]


@on("postgresql")
def test_a_lock_ends_its_batch_and_outlasts_it(bus, new_store):
    store, transactions = new_store("redis"), []

    def handler(db, message):
        transactions.append(db.scalar(sa.text("SELECT txid_current()")))
        with Lock(store, "n", wait=0) as held:
            record(db, message)
        on_commit(lambda: transactions.append(held._is_released))
        assert not held._is_released

    bus.send(0, 1)
    bus.consumer(handler).drain()
    first, was_freed, second, _ = transactions
    assert (first != second, was_freed, bus.effects) == (True, True, ["0", "1"])


@on("mysql")
def test_a_failure_after_a_write_that_mysql_cannot_roll_back_is_a_dead_letter(bus):
    with bus.engine.begin() as db:
        db.execute(sa.text("ALTER TABLE ledger ENGINE = MyISAM"))

    def handler(db, message):
        record(db, message)
        assert message.id != "fails"

    bus.send("0", "fails", "1")
    bus.consumer(handler, attempts=3).drain()
    assert bus.effects == ["0", "fails", "1"]
    assert [(x.attempts, "cannot roll back" in x.error) for x in bus.dead_letters] == [(1, True)]


@on("sqlite")
def test_a_callback_can_read_its_handlers_objects(bus):
    seen = []

    def handler(db, message):
        db.add(entry := stores.Entry(entry="x"))
        on_commit(lambda: seen.append((entry.id, entry.entry)))

    bus.send(0)
    bus.consumer(handler).drain()
    assert seen == [(1, "x")]
