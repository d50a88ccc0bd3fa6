"""A simulated crash leaves what a real SIGKILL does, once that process's leases have run out."""

import itertools
import os
import signal
import traceback

import pytest
import sqlalchemy as sa

import onceward
from onceward.messaging.tables import INBOX
from onceward.runtime.leases import LeaseRenewer
from onceward.storage.sql.columns import clock
from onceward.testing import crash_points
from onceward.testing.process import Point, Process
from onceward.workflows.runs import RUNS
from tests.support import processes, stores
from tests.support.waiting import until
from tests.testing.shop import PROGRAMS, Shop

LEASED = ["leased", "leased_async", "leased_request", "leased_task"]
CASES = [
    *itertools.product(LEASED, ["sqlite", "postgresql", "mysql", "redis"]),
    *itertools.product(sorted(PROGRAMS.keys() - {*LEASED}), stores.SQL),
]
QUICK = [("leased", "redis"), ("checkout", "sqlite")]
LEASE = 1


def killed_at_point(name, url, folder, key, tried):
    """Run the program, and be killed where the simulation would crash."""
    usual = Process.is_dead_at

    def kill(process, name):
        return usual(process, name) and os.kill(os.getpid(), signal.SIGKILL)

    Process.is_dead_at = kill
    with PROGRAMS[name](Shop(url, folder, LEASE)) as call:
        crash = next(crash_points())
        crash._process._tried.update(tried)
        with crash:
            call(key)


def killed_at_step(name, url, folder, key, number):
    """Run the program, and be killed at an edge of its I/O, which knows nothing of the points."""
    shop = Shop(url, folder, LEASE)
    with PROGRAMS[name](shop) as call:
        call("warm-up")  # which connects, and is a repeat after the first time
        hold, shop.around_effect = LeaseRenewer.hold, processes.die_at_step(number)
        # A note is saved only under a lease that is held. It is still not renewed.
        LeaseRenewer.hold = lambda renewer, token, _, held: hold(renewer, token, 3600, held)
        call(key)
        os._exit(0)


def in_a_fork(function, *args):
    if not (pid := os.fork()):
        try:
            function(*args)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.fixture(scope="module")
def exit_code():
    """Runs a function in a new process, forked from one that has loaded the frameworks."""
    with processes.CONTEXT.Pool(1) as pool:
        yield lambda *call: pool.apply(in_a_fork, call)


class Watch:
    """Tells what each key has left, from the rows that are new since the last one."""

    def __init__(self, shop, engine):
        self._shop, self._engine, self._seen, self._left = shop, engine, set(), {}

    def _rows(self):
        """Give each row's id and its state, less its times and tokens."""
        for each in stores.records(self._shop.url):
            yield each.identity.id, ("key", str(each.state), each.cause, b"O-1" in each.result)
        if not self._engine:
            return
        run = RUNS.c
        is_held = sa.func.coalesce(run.lease_until > clock(), False)
        runs = sa.select(run.id, run.state, run.attempts, run.failure, run.reason, run.steps)
        with self._engine.connect() as db:
            for id_, *row, steps, held, due in db.execute(
                runs.add_columns(is_held, run.due_at <= clock())
            ):
                is_open = steps is not None and row[0] not in ("done", "aborted")
                yield id_, ("run", *row, steps, bool(held), is_open and bool(due))
            for id_, *row in db.execute(sa.select(*INBOX.c["id", "state", "runs", "deaths"])):
                yield id_, ("inbox", *row)

    def note(self, key):
        ids = {id_ for id_, _ in self._rows()}
        self._left[key], self._seen = ids - self._seen, ids

    def is_settled(self):
        rows = (row for _, row in self._rows())
        return not any(r[:2] == ("key", "running") or (r[0] == "run" and r[-2]) for r in rows)

    def left_by(self, key):
        rows = sorted(str(row) for id_, row in self._rows() if id_ in self._left[key])
        written = stores.entries(self._engine) if self._engine else []
        ours = [each.removeprefix(key) for each in written if each.split()[0] == key]
        return *rows, *ours, self._shop.effects().count(key)


@pytest.fixture
def simulated(name, kind, ledger, tmp_path):
    """Gives the shop, its watch, and what a crash at each point leaves without any waiting."""
    url, engine = ledger(kind)
    if engine:
        onceward.migrate(engine)
    shop, left = Shop(url, tmp_path), {}
    watch = Watch(shop, engine)
    with PROGRAMS[name](shop) as call:
        for crash in crash_points():
            with crash:
                call(crash.key)
            watch.note(crash.key)
            left[crash._process.died_at] = watch.left_by(crash.key)
    return shop, watch, left


@pytest.mark.parametrize(
    ("name", "kind"),
    [each if each in QUICK else pytest.param(*each, marks=pytest.mark.thorough) for each in CASES],
)
def test_a_kill_at_each_point_leaves_the_same(name, kind, simulated, exit_code, tmp_path):
    shop, watch, left = simulated
    points: list[Point] = [*filter(None, left)]
    for at in range(len(points)):
        arguments = name, shop.url, tmp_path, f"k{at}", points[:at]
        assert exit_code(killed_at_point, *arguments) == -signal.SIGKILL
        watch.note(f"k{at}")
    until(watch.is_settled)
    assert {p: watch.left_by(f"k{at}") for at, p in enumerate(points)} == {
        p: left[p] for p in points
    }


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "kind"), CASES)
def test_no_kill_leaves_a_state_that_no_point_does(name, kind, simulated, exit_code, tmp_path):
    shop, watch, left = simulated
    with PROGRAMS[name](shop) as call:
        call("warm-up")
    watch.note("warm-up")
    for number in itertools.count(1):
        code = exit_code(killed_at_step, name, shop.url, tmp_path, f"k{number}", number)
        watch.note(f"k{number}")
        if code != -signal.SIGKILL:
            break
    assert (code, number > 2) == (0, True)
    until(watch.is_settled)
    found = {watch.left_by(f"k{each}") for each in range(1, number + 1)}
    # A sweep in the background shifts the count, so the kills may miss a state that a point has.
    assert len(found) > 1
    assert found <= {*left.values()}
