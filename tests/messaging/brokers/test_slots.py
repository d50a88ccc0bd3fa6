"""The consumers of an ordered group share its keys, on SQL and on Redis Streams."""

import contextlib
import os
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from onceward.messaging import Consumer, admin, send
from onceward.messaging.brokers import leased, open_broker
from onceward.messaging.brokers.base import Subscription
from onceward.messaging.checkpoints import Checkpoints
from onceward.messaging.database import executor_for_thread
from onceward.messaging.tables import DELAYED
from onceward.runtime.flow import run
from onceward.storage.sql.columns import clock
from tests.support import processes
from tests.support.bus import by_key, on, record
from tests.support.waiting import KEPT_LEASE, PATIENCE, until

pytestmark = pytest.mark.thorough("cluster", "mysql", "[sqlite")
SHARING = on("redis", "cluster", "postgresql", "mysql", "sqlite")


class Member:
    """A source that the test drives by hand, and the deliveries that it still owns."""

    def __init__(self, bus, lease=600, **options):
        self.in_use, self._deliveries = set(), []
        subscription = Subscription(
            bus.topic, bus.group, True, lease, 1e6, is_in_use=self.in_use.__contains__, **options
        )
        self.source = open_broker(bus.url).source(subscription)
        bus.stack.callback(self.source.close)

    @property
    def deliveries(self):
        return [each for each in self._deliveries if not each.ownership.is_over]

    @property
    def ids(self):
        return [each.message.id for each in self.deliveries]

    @property
    def slots(self):
        return {*self.source._leases.ownerships}

    def fetch(self, room=1000):
        self._deliveries += (fetched := self.source.fetch(room, 0))
        return fetched

    def finish(self):
        deliveries, self._deliveries = self.deliveries, []
        assert not deliveries or self.source.ack(deliveries, confirm=False)
        return [each.message.id for each in deliveries]


def fetch_until(condition, *members, room=1000):
    def fetch():
        for member in members:
            member.fetch(room)
        return condition()

    until(fetch)


def share_evenly(*members, room=0):
    def is_even():
        counts = [len(member.slots) for member in members]
        return sum(counts) == leased.SLOTS and max(counts) - min(counts) <= 1

    fetch_until(is_even, *members, room=room)


def numbered(keys, each):
    return [f"key{key}.{n}" for n in range(each) for key in range(keys)]


@SHARING
def test_a_joining_member_gets_half_of_the_keys_and_a_stopping_one_gives_them_back(bus):
    bus.send(*(ids := numbered(250, 2)))
    first, second = Member(bus), Member(bus)
    first.fetch()
    assert first.ids == ids
    fetch_until(lambda: len(first.ids) + len(second.ids) == 500 > len(first.ids), first, second)
    assert by_key(first.ids) | by_key(second.ids) == by_key(ids)
    assert 240 <= len(second.ids) <= 260
    assert second.ids == [id_ for id_ in ids if id_ in second.ids]
    left = second.ids
    first.finish()
    second.source.close()
    fetch_until(lambda: first.ids == left, first)


@SHARING
def test_a_slot_stays_while_it_is_in_use_and_holds_up_no_other(bus):
    bus.send(*numbered(20, 1))
    first, second = Member(bus), Member(bus)
    running = first.fetch()
    first.in_use.update(each.ownership for each in running)
    fetch_until(lambda: len(first.slots) < leased.SLOTS and second.slots, first, second)
    leaving = [each for each in running if each.ownership.is_over]
    bus.send(*(later := [f"{each.message.partition_key}.1" for each in leaving]))
    bus.send(*(f"other{n}.0" for n in range(100)))
    fetch_until(lambda: second.ids, first, second)
    assert later
    assert all(id_.startswith("other") for id_ in second.ids)
    assert first.source.ack(leaving, confirm=True)
    first.in_use.clear()
    fetch_until(lambda: {*later} <= {*second.ids}, first, second)
    assert [id_ for id_ in second.ids if id_.startswith("key")] == later


@on("redis", "sqlite")
def test_a_closed_source_keeps_the_slots_that_are_in_use(bus):
    first = Member(bus)
    share_evenly(first, second := Member(bus))
    busy = {*sorted(first.slots)[:10]}
    first.in_use.update(first.source._leases.ownerships[slot] for slot in busy)
    first.source.close()
    fetch_until(lambda: leased._slots_of(second.source._leases._others.values()) == busy, second)


@on("sqlite")
def test_a_change_of_members_moves_only_the_slots_that_it_must(bus):
    members = []
    for _ in range(5):
        before = [member.slots for member in members]
        members.append(Member(bus))
        share_evenly(*members)
        assert all(member.slots <= old for member, old in zip(members, before, strict=False))
    members.pop(1).source.close()
    before = [member.slots for member in members]
    share_evenly(*members)
    assert all(member.slots >= old for member, old in zip(members, before, strict=True))


@SHARING
def test_a_member_that_takes_nothing_holds_up_only_its_own_keys(bus):
    share_evenly(slow := Member(bus), quick := Member(bus))
    bus.send(*(ids := numbered(10, 120) + [str(n) for n in range(20)]))
    done = []

    def is_at_the_end():
        assert len(quick.ids) <= 50
        done.extend(quick.finish())
        return not quick.source._has_entries(quick.source._after)

    fetch_until(is_at_the_end, quick, room=50)
    assert 5 < sum("." not in id_ for id_ in done) < 15
    if bus.is_sql:
        assert [line["backlog"] for line in bus.ask(admin.backlogs)] == [len(ids) - len(done)]
    fetch_until(lambda: len(slow.ids) + len(done) == len(ids), slow, room=50)
    assert by_key(done) | by_key(slow.ids) == by_key(ids)


@on("redis", "postgresql", "sqlite")
def test_odd_keys_each_stay_with_one_member(bus):
    share_evenly(first := Member(bus), second := Member(bus))
    keys = ["", "a", b"\0", b"\xff\0\xfe", "é", "x" * 8192]
    with bus.engine.begin() as db:
        for key in keys * 4:
            send(db, bus.topic, 1, partition_key=key)
    bus.publish()
    fetch_until(lambda: len(first.ids) + len(second.ids) == 24, first, second)
    counts = [Counter(d.message.partition_key for d in m.deliveries) for m in (first, second)]
    assert [count for each in counts for count in each.values()] == [4] * 6


@on("redis", "postgresql")
def test_a_member_whose_slots_were_taken_takes_nothing_more(bus):
    (first := Member(bus)).fetch()
    lease = first.source.read_group_lease()
    assert first.source.replace_group_lease(lease, leased.GroupLease(None, "", 0), 0)
    (second := Member(bus)).fetch()
    assert not first.source.replace_group_lease(lease, lease, 600)
    bus.send(*(ids := numbered(20, 1)))
    fetch_until(lambda: not first.slots, first)
    fetch_until(lambda: len(first.ids) + len(second.ids) == 20, first, second)
    assert sorted(first.ids + second.ids) == sorted(ids)


@on("redis", "postgresql", "sqlite")
def test_a_drain_waits_for_a_silent_member_and_not_for_a_live_one(bus):
    share_evenly(busy := Member(bus, lease=KEPT_LEASE), draining := Member(bus))
    bus.send(*numbered(20, 1))
    fetch_until(lambda: draining.finish(), draining)
    for _ in range(3):
        draining.fetch()
        assert not draining.source.is_drained()
    fetch_until(draining.source.is_drained, busy, draining)
    assert busy.ids


@on("redis")
def test_a_slow_member_does_not_move_the_groups_checkpoint_back(bus):
    both = [Checkpoints(executor_for_thread(bus.store), b"group", None) for _ in range(2)]
    share_evenly(*(members := [Member(bus, checkpoints=each) for each in both]))
    bus.send("key0.0", *["key1.0"] * 9)
    fetch_until(lambda: all(member.ids for member in members), *members)
    slow, quick = sorted(members, key=lambda member: member.ids)
    quick.finish()
    slow.finish()
    for member in (quick, slow):
        member.source.close()
        run(member.source.subscription.checkpoints.flush())
    assert [each.position for each in both[0].load().values()] == [10]


@on("sqlite")
def test_an_entry_that_a_failover_brings_back_is_delivered(bus):
    bus.send("k.0", "k.1")
    (member := Member(bus)).fetch()
    with bus.engine.begin() as db:
        db.exec_driver_sql("CREATE TABLE replica AS SELECT * FROM onceward_pending")
    member.finish()
    with bus.engine.begin() as db:
        db.exec_driver_sql("INSERT INTO onceward_pending SELECT * FROM replica")
    member.source._recheck_at = 0
    fetch_until(lambda: member.ids == ["k.0", "k.1"], member)


@on("sqlite")
def test_a_drain_waits_for_a_delayed_message_only_within_its_patience(bus):
    with bus.engine.begin() as db:
        db.execute(DELAYED.insert().values(topic=bus.topic, id="a", body=b"", due_at=clock(600)))
    drained = [Member(bus, patience=patience).source.is_drained() for patience in (10, 1000)]
    assert drained == [True, False]


RELEASED_CONSUMER = """
import os, sys, time
from onceward.messaging import Consumer
url, topic, group, store, started, may_end = sys.argv[1:]

def handle(message):
    if message.id == "key0.1":
        open(started, "w").close()
        while not os.path.exists(may_end):
            time.sleep(0.01)
        consumer.stop()

consumer = Consumer(url, topic, handle, group=group, store=store, delivery="at-least-once")
consumer.run()
"""


@SHARING
@pytest.mark.thorough("sqlite")
def test_members_wait_for_a_released_consumer_and_go_on_with_what_it_left(bus, released, tmp_path):
    started, may_end = tmp_path / "started", tmp_path / "may end"
    bus.send(*(ids := numbered(10, 30)))
    given = bus.url, bus.topic, bus.group, bus.store, started, may_end
    members = Member(bus), Member(bus)
    with ThreadPoolExecutor() as thread:
        old = thread.submit(released.python, "-c", RELEASED_CONSUMER, *given)
        until(lambda: started.exists() or old.done())
        taken = [member.fetch() for member in members]
        may_end.touch()
        old.result()
    assert taken == [[], []]
    share_evenly(*members)
    fetch_until(lambda: len(members[0].ids + members[1].ids) >= 289, *members)
    assert by_key(members[0].ids) | by_key(members[1].ids) == by_key(ids[11:])
    assert all(member.ids for member in members)


RELEASED_STANDBY = """
import sys
from onceward.messaging.brokers import open_broker
from onceward.messaging.brokers.base import Terms
url, topic, group = sys.argv[1:]
print(len(open_broker(url).source(Terms(topic, group, True, 30, 1e6)).fetch(10, 0)))
"""


@on("redis", "postgresql")
@pytest.mark.thorough
def test_a_released_consumer_waits_until_the_last_member_has_stopped(bus, released):
    bus.send("k.0")
    share_evenly(*(members := [Member(bus), Member(bus)]))
    taken = []
    for member in members:
        member.source.close()
        taken.append(int(released.python("-c", RELEASED_STANDBY, bus.url, bus.topic, bus.group)))
    assert taken == [0, 1]


def consume(url, topic, settings, path):
    def note(message):
        with open(path, "a") as file:
            file.write(f"{os.getpid()}/{message.id}\n")
        time.sleep(0.002)

    Consumer(url, topic, note, **settings).run()


class Group:
    """Consumers in processes of their own, which write down each run of their handler."""

    def __init__(self, bus, path, **options):
        self._bus, self._path, self._settings = bus, path, bus.options(**options)
        self.sent = []
        path.touch()

    @property
    def runs(self):
        return [line.split("/") for line in self._path.read_text().split("\n")[:-1]]

    @property
    def ids(self):
        return [id_ for _, id_ in self.runs]

    def send_until(self, condition):
        """Keep a backlog of messages until the condition holds."""

        def top_up():
            if len(self.sent) < len({*self.ids}) + 200:
                ids = [f"key{n % 20}.{len(self.sent) + n}" for n in range(100)]
                self._bus.send(*ids)
                self.sent += ids
            return condition()

        until(top_up)

    def join(self):
        bus = self._bus
        process = bus.stack.enter_context(
            processes.child(consume, bus.url, bus.topic, self._settings, self._path)
        )
        self.until_busy(process)
        return process

    def until_busy(self, process):
        start = len(self.runs)
        self.send_until(lambda: sum(int(pid) == process.pid for pid, _ in self.runs[start:]) >= 20)

    def until_done(self):
        until(lambda: {*self.ids} == {*self.sent})


@SHARING
@pytest.mark.parametrize("delivery", ["at-least-once", "at-most-once"])
@pytest.mark.thorough("most", "sqlite")
def test_joining_and_stopping_double_and_reorder_nothing(bus, delivery, tmp_path):
    group = Group(bus, tmp_path / "runs", delivery=delivery, lease=600)
    first, second, _ = (group.join() for _ in range(3))
    for process in (first, second):
        group.until_busy(process)
        process.terminate()
        process.join(PATIENCE)
        assert process.exitcode == 0
    group.until_done()
    assert by_key(group.ids) == by_key(group.sent)


def consume_until_a_death(url, topic, settings, has_died):
    def handle(db, message):
        record(db, message)
        if message.id == "key3.10" and not has_died.exists():
            has_died.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    Consumer(url, topic, handle, **settings).run()


@SHARING
@pytest.mark.thorough("sqlite", "redis")
def test_a_killed_members_keys_go_on_in_order_with_one_effect(bus, tmp_path):
    given = bus.url, bus.topic, bus.options(lease=KEPT_LEASE), tmp_path / "has died"
    watcher = Member(bus).source
    with contextlib.ExitStack() as stack:
        children = [
            stack.enter_context(processes.child(consume_until_a_death, *given)) for _ in range(3)
        ]
        until(lambda: len(leased._SlotLeases._members_in(watcher.read_group_lease())) == 3)
        bus.send(*(ids := numbered(20, 20)))
        assert by_key(bus.until_effects(len(ids))) == by_key(ids)
        assert sum(child.is_alive() for child in children) == 2


@on("redis", "cluster")
@pytest.mark.thorough
def test_a_frozen_member_loses_its_keys_and_gets_a_share_again(bus, tmp_path):
    group = Group(bus, tmp_path / "runs", delivery="at-least-once", lease=KEPT_LEASE)
    frozen, _ = group.join(), group.join()
    group.until_busy(frozen)
    os.kill(frozen.pid, signal.SIGSTOP)
    group.until_done()
    os.kill(frozen.pid, signal.SIGCONT)
    group.until_busy(frozen)
    group.until_done()
    assert by_key(dict.fromkeys(group.ids)) == by_key(group.sent)


@on("redis", "postgresql")
@pytest.mark.thorough
def test_a_single_pass_beside_a_member_waits_for_its_share(bus):
    bus.send(*numbered(20, 1))
    (member := Member(bus)).fetch()
    has_ended = threading.Event()
    with ThreadPoolExecutor() as thread:
        thread.submit(fetch_until, has_ended.is_set, member)
        has_worked = bus.consumer().run_once()
        has_ended.set()
    assert has_worked
