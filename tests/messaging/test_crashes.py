"""Consumers and relays in processes of their own, which are killed, stopped and cut off."""

import contextlib
import functools
import itertools
import operator
import os
import random
import signal
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest

from onceward.messaging import Consumer, Relay, dispatch
from onceward.messaging.outbox import relaying
from onceward.runtime import background
from tests.support import processes, stores
from tests.support.bus import by_key, on, record
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.thorough("cluster", "mysql")
CONCURRENCIES = pytest.mark.parametrize(
    "concurrency", [pytest.param(1, marks=pytest.mark.thorough), 16]
)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def consume(url, topic, settings, handler, *extra):
    Consumer(url, topic, lambda *given: handler(*extra, *given), **settings).run()


def consuming(bus, handler, *extra, **options):
    settings = bus.options(lease=bus.short_lease, **options)
    return processes.child(consume, bus.url, bus.topic, settings, handler, *extra)


def restarting(start, is_done, limit=40):
    """Returns how many processes died before one saw the work done."""
    for deaths in range(limit):
        with start() as process:
            until(lambda: is_done() or not process.is_alive(), patience=2 * PATIENCE)
            if is_done():
                return deaths
    raise AssertionError("it never got through")


def note(path, message):
    with open(path, "a") as file:
        file.write(f"{message.id}\n")


def noted(path):
    return path.read_text().split() if path.exists() else []


def record_for(group, db, message):
    stores.write(db, f"{group}/{message.id}")


def consume_to_a_step(url, topic, settings, step):
    processes.die_at_step(step)
    consume(url, topic, settings, record_for, settings["group"])


def relay_until_round(store, url, last_round):
    """Die when the broker has confirmed that round, and the outbox does not know it yet."""
    rounds, publish = itertools.count(1), dispatch.Dispatcher._publish

    def publish_and_die(*given):
        results = publish(*given)
        return die() if next(rounds) == last_round else results

    dispatch.Dispatcher._publish = publish_and_die
    relaying._LEASE_SECONDS = 0.3
    Relay(store, url, name="main").run()


@pytest.mark.timeout(240)
@pytest.mark.thorough
@CONCURRENCIES
def test_kills_cuts_and_duplicates_leave_one_effect_for_each_id_in_each_group(bus, concurrency):
    chance, groups = random.Random(5), [bus.group, f"other-{bus.group}"]
    bus.join(groups[1])
    ids = [f"{n % 40}.{n}" for n in range(600)]
    bus.send(
        *(each for n, id_ in enumerate(ids) for each in [id_, ids[n // 2]][: 1 + (n % 10 == 9)]),
        publish=False,
    )
    wires = (
        [] if bus.kind in ("sqlite", "kafka", "cluster") else [bus.breakable(), bus.wire_to_store()]
    )
    lives = Counter()

    def start(role):
        lives[role] += 1
        is_doomed = lives[role] <= (2 if bus.kind == "kafka" else 4)
        if role[0] == "relay":
            last_round = chance.randint(1, 2) if is_doomed else 0
            return processes.child(relay_until_round, bus.store, bus.url, last_round)
        settings = bus.options(group=role[0], lease=bus.short_lease, concurrency=concurrency)
        step = chance.randint(80, 300) if is_doomed else 0
        return processes.child(consume_to_a_step, bus.url, bus.topic, settings, step)

    names = groups if bus.is_sql else [*groups, "relay"]
    running, cut_at = {}, 100

    def keep_going():
        nonlocal cut_at
        for role in itertools.product(names, range(2 if concurrency == 1 else 3)):
            if role not in running or not running[role].is_alive():
                running[role] = stack.enter_context(start(role))
        if (count := len(bus.effects)) >= cut_at:
            cut_at = count + 200
            for wire in wires:
                wire.cut()
        return count >= 2 * len(ids)

    with contextlib.ExitStack() as stack:
        until(keep_going, patience=200)
    for group in groups:  # whatever is still to come again
        bus.publish()
        bus.consumer(lambda db, m, group=group: record_for(group, db, m), group=group).drain()
        own = [entry.partition("/")[2] for entry in bus.effects if entry.startswith(f"{group}/")]
        assert by_key(own) == by_key(ids)
    assert lives.total() - len(lives) >= 4
    assert not bus.dead_letters


def poison(path, how, *given):
    note(path, message := given[-1])
    if message.id == "k.poison":
        die() if how == "kill" else sys.exit(3)
    if len(given) == 2:
        record(*given)


@pytest.mark.thorough("kafka", "redis", "sqlite")
@CONCURRENCIES
def test_a_message_that_kills_the_process_gets_its_attempts_and_no_more(bus, concurrency, tmp_path):
    bus.send(*(ids := ["k.0", "k.1", "k.poison", "k.2", "k.3"]))
    path = tmp_path / "runs"
    settings = {"attempts": 3, "concurrency": concurrency, "after_dead_letter": "continue"}
    deaths = restarting(
        lambda: consuming(bus, poison, path, "kill", **settings), lambda: "k.3" in bus.effects
    )
    assert (deaths, noted(path).count("k.poison"), bus.effects) == (3, 3, ids[:2] + ids[3:])
    assert [(x.message_id, x.attempts, "died" in x.error) for x in bus.dead_letters] == [
        ("k.poison", 3, True)
    ]


@on("rabbitmq")
@pytest.mark.parametrize(
    ("how", "attempts", "delivery"),
    [
        ("kill", 1, "effectively-once"),
        ("exit", 2, "effectively-once"),
        ("kill", 2, "at-least-once"),
    ],
)
def test_other_deaths_are_counted_too(bus, how, attempts, delivery, tmp_path):
    bus.send("k.0", "k.poison", "k.1")
    path, settings = tmp_path / "runs", {"attempts": attempts, "delivery": delivery}
    settings |= {"after_dead_letter": "continue"}
    restarting(lambda: consuming(bus, poison, path, how, **settings), lambda: "k.1" in noted(path))
    assert (noted(path).count("k.poison"), [x.message_id for x in bus.dead_letters]) == (
        attempts,
        ["k.poison"],
    )


@pytest.mark.thorough("kafka", "sqlite")
def test_at_most_once_loses_only_the_current_message(bus, tmp_path):
    bus.send(*(ids := ["k.0", "k.poison", "k.1", "k.2"]))
    path = tmp_path / "runs"
    deaths = restarting(
        lambda: consuming(bus, poison, path, "kill", delivery="at-most-once"),
        lambda: "k.2" in noted(path),
    )
    assert (deaths, noted(path)) == (1, ids)


def signalled_at_the_second(number, db, message):
    if message.id == "k.1":
        os.kill(os.getpid(), number)
        if number == signal.SIGTERM:  # the main thread hears of it, and may be another
            until(lambda: signal.getsignal(number) == signal.SIG_DFL)
    record(db, message)


@CONCURRENCIES
@pytest.mark.thorough("kafka")
def test_sigterm_finishes_the_current_message_and_gives_back_the_rest(bus, concurrency):
    bus.send(*(ids := [f"k.{n}" for n in range(5)]))
    settings = bus.options(
        lease=bus.lease * 10 if bus.is_sql else bus.lease, concurrency=concurrency
    )
    given = (bus.url, bus.topic, settings, signalled_at_the_second, signal.SIGTERM)
    assert (processes.exit_code(consume, *given), bus.effects) == (0, ids[:2])
    later = []
    bus.consumer(
        lambda message: later.append(message.id), delivery="at-least-once", attempts=1
    ).drain()
    assert (later, bus.dead_letters) == (ids[2:], [])


def interrupted_twice(url, topic, settings, is_async):
    def handler(message):
        first = signal.getsignal(signal.SIGINT)
        os.kill(os.getpid(), signal.SIGINT)
        until(lambda: signal.getsignal(signal.SIGINT) != first)
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait()

    async def awaited(message):
        await background.off_loop(handler, message)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        Consumer(url, topic, awaited if is_async else handler, **settings).run()


@on("sqlite")
@pytest.mark.parametrize("is_async", [False, True])
def test_a_second_signal_does_not_wait_for_a_concurrent_handler(bus, is_async):
    bus.send(0)
    settings = bus.options(delivery="at-least-once", concurrency=2)
    assert processes.exit_code(interrupted_twice, bus.url, bus.topic, settings, is_async) == 0


@on("redis", "rabbitmq", "kafka", "postgresql", "mysql")
@pytest.mark.thorough("kafka", "rabbitmq")
@CONCURRENCIES
def test_a_frozen_consumer_loses_its_turn_and_doubles_nothing(bus, concurrency):
    bus.send("k.0", "k.1", "k.2")
    with consuming(bus, signalled_at_the_second, signal.SIGSTOP, concurrency=concurrency) as frozen:
        until(lambda: "State:\tT" in Path(f"/proc/{frozen.pid}/status").read_text())
        bus.send("k.3", "other.0")
        stop = bus.start(bus.consumer(concurrency=concurrency))
        assert "other.0" in until(lambda: "other.0" in bus.effects and bus.effects)
        assert "k.3" not in bus.effects
        os.kill(frozen.pid, signal.SIGCONT)
        assert by_key(bus.until_effects(5))["k"] == ["k.0", "k.1", "k.2", "k.3"]
        stop()
    assert len(bus.effects) == 5


@on("redis", "postgresql")
def test_out_of_order_a_dead_consumers_messages_are_reclaimed(bus, tmp_path):
    bus.send("0", "k.poison", "1")
    with consuming(bus, poison, tmp_path / "runs", "kill", ordered=False) as doomed:
        doomed.join(PATIENCE)
    bus.consumer(ordered=False, lease=1).drain()
    assert sorted(bus.effects) == ["0", "1", "k.poison"]


def drain_to_a_step(url, topic, settings, step):
    def start_counting(db, message):
        record(db, message)

    consumer = Consumer(url, topic, start_counting, **settings)
    processes.die_at_step(step)
    consumer.drain()


@on("rabbitmq")
@pytest.mark.thorough
@pytest.mark.timeout(400)
def test_a_kill_at_each_step_of_a_batch(bus):
    for step in itertools.count(1):
        bus.send(*(ids := [f"{step}.{n}" for n in range(3)]))
        code = processes.exit_code(drain_to_a_step, bus.url, bus.topic, bus.options(), step)
        bus.consumer().drain()
        assert by_key(bus.effects)[str(step)] == ids
        if code == 0:
            break
    assert step > 30


def commit_by_force_and_die(db, message):
    record(db, message)
    if message.id == "1":
        db.connection().connection.commit()
        die()


@on("sqlite", "mysql")
def test_a_forced_commit_and_a_death_leave_that_message_as_a_dead_letter(bus):
    bus.send(0, 1, 2)
    with consuming(bus, commit_by_force_and_die) as doomed:
        doomed.join(PATIENCE)
    bus.consumer().drain()
    dead = {row.message_id for row in bus.dead_letters if "may stand" in row.error}
    assert (bus.effects, dead) == (["0", "1", "2"], {"1"})


@on("rabbitmq")
def test_by_default_a_killer_stops_after_five_deaths_and_its_neighbours_live(bus, tmp_path):
    others = [f"{n}.0" for n in range(30)]
    bus.send(*others[:15], "k.poison", "k.later", *others[15:])
    path = tmp_path / "runs"
    deaths = restarting(
        lambda: consuming(bus, poison, path, "kill", concurrency=16),
        lambda: bus.count("parked") and len(bus.effects) == len(others),
    )
    assert (deaths, sorted(bus.effects)) == (5, sorted(others))
    assert [(x.message_id, x.attempts) for x in bus.dead_letters] == [("k.poison", 5)]


def fail_at_first(group, db, message):
    record_for(group, db, message)
    assert int(message.id.partition(".")[2]) % 7 or message.attempt > 1


def consume_failing_to_a_step(url, topic, settings, step):
    processes.die_at_step(step)
    consume(url, topic, settings, fail_at_first, "g")


@on("redis", "postgresql", "mysql", "kafka")
@pytest.mark.thorough("redis", "kafka")
@pytest.mark.timeout(240)
def test_kills_while_messages_are_parked_and_run_keep_one_effect_and_the_order(bus):
    chance, ids = random.Random(7), [f"{n % 10}.{n}" for n in range(300)]
    bus.send(*ids, *ids[::9])
    settings = bus.options(lease=bus.short_lease, concurrency=16, attempts=50)
    running, lives = [], itertools.count()

    def keep_going():
        running[:] = [process for process in running if process.is_alive()]
        while len(running) < 3:
            step = chance.randint(60, 400) if next(lives) < 9 else 0
            child = processes.child(consume_failing_to_a_step, bus.url, bus.topic, settings, step)
            running.append(stack.enter_context(child))
        return len(bus.effects) >= len(ids) and not bus.count("holds")

    with contextlib.ExitStack() as stack:
        until(keep_going, patience=200)
    assert by_key(entry[2:] for entry in bus.effects) == by_key(ids)
    assert (next(lives) > 5, bus.count("parked"), bus.dead_letters) == (True, 0, [])


def compensate_and_die(path, db, message, error):
    stores.write(db, "compensated")
    note(path, message)
    if len(noted(path)) <= int(message.json()):
        die()


@on("rabbitmq")
@pytest.mark.parametrize("deaths", [1, pytest.param(100, marks=pytest.mark.thorough)])
def test_a_death_in_on_dead_letter_commits_neither_half(bus, deaths, tmp_path):
    bus.send("0", body=deaths)
    hook = functools.partial(compensate_and_die, tmp_path / "runs")
    restarting(
        lambda: consuming(bus, operator.truediv, attempts=1, on_dead_letter=hook),
        lambda: bus.dead_letters,
    )
    assert bus.effects == ["compensated"] * (deaths == 1)
    assert ("on_dead_letter failed" in bus.dead_letters[0].error) == (deaths > 1)
