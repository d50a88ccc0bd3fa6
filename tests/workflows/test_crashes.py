"""Real processes that are killed at each edge of their I/O, or paused past their lease."""

import contextlib
import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connections

from onceward import InProgress, OutcomeUnknown
from onceward.runtime import leases
from onceward.workflows import Abort, Finisher
from tests.shops.djangoshop import harness
from tests.support import processes, stores
from tests.support.stores import only
from tests.support.waiting import KEPT_LEASE, PATIENCE, until
from tests.workflows.conftest import KINDS
from tests.workflows.shop import UNDONE, WHOLE, Shop

LEASE = 0.2


@contextlib.contextmanager
def opened(url, folder, kind, **options):
    with harness.database(url) if kind.startswith("django") else contextlib.nullcontext():
        yield Shop(url, folder, kind, **options)


def kill_at_each_step(_, start, url, folder, kind, on_unknown, stride):
    """Fork a buyer for each step from one process that is warm. Return the orders."""
    orders = []
    with opened(url, folder, kind, on_unknown=on_unknown, lease=LEASE) as shop:
        for prefix in ("paid", "refused"):
            with contextlib.suppress(Abort):
                shop.buy(f"{prefix}-first")
            connections.close_all()
            for step in itertools.count(1, stride):
                orders.append(f"{prefix}-{step}")
                if not (pid := os.fork()):
                    buy_until_killed(shop, orders[-1], step)
                if (code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) != -signal.SIGKILL:
                    break
            assert (code, step > 20) == (0, True)
    return orders


def buy_until_killed(shop, order, step):
    shop.hooks["each"] = processes.die_at_step(step)
    try:
        with contextlib.suppress(Abort):
            shop.buy(order)
        os._exit(0)
    finally:
        os._exit(1)


def check(shop, order, *, may_be_stuck):
    state, effects = shop.state(order), shop.effects(order)
    if state in ("stuck", "stuck_undoing") and may_be_stuck:
        assert effects[1] in ([], ["charge"], ["charge", "refund"])
        assert (effects[0], bool(shop.row(order).blocked_by)) == (["reserve"], True)
    elif state is None:  # nothing had been committed
        assert effects == ([], [])
    elif order.startswith("refused"):
        assert (state, *effects) == ("undone", UNDONE, ["charge", "refund"])
    else:
        assert (state, *effects) == ("done", WHOLE, ["charge"])
    return state


@pytest.mark.thorough("sqlite", "mysql", "async", "django", "hold", "repeat")
@pytest.mark.parametrize("then", ["finisher", "repeat"])
@pytest.mark.parametrize("on_unknown", ["retry", "hold"])
@pytest.mark.parametrize("kind", KINDS[:3])
def test_killed_at_each_step_a_run_ends_whole_or_undone(
    new_shop, tmp_path, pytestconfig, kind, on_unknown, then
):
    shop = new_shop(kind, on_unknown=on_unknown, wait=PATIENCE)
    stride = 1 if pytestconfig.getoption("--thorough") else 5
    given = shop.url, tmp_path, kind, on_unknown, stride
    (orders,) = processes.together(kill_at_each_step, 1, *given)
    if then == "finisher":
        shop.finish(patience=PATIENCE)
    for order in orders * (then == "repeat"):
        with contextlib.suppress(Abort, OutcomeUnknown):
            shop.buy(order)
    states = {check(shop, order, may_be_stuck=on_unknown == "hold") for order in orders}
    stuck = {"stuck", "stuck_undoing"} if on_unknown == "hold" else set()
    assert states == {"done", "undone", *stuck, *[None] * (then == "finisher")}
    assert bool(stores.records(shop.url)) == bool(stuck)


def buy_and_pause(url, folder, place, outcome):
    shop = Shop(url, folder, lease=LEASE)

    def pause():
        outcome.put("paused")
        os.kill(os.getpid(), signal.SIGSTOP)
        if place == "before charge":
            raise TimeoutError

    shop.hooks[place] = pause
    try:
        outcome.put(shop.buy("refused" if "refund" in place else "A"))
    except (InProgress, TimeoutError):
        outcome.put("lost")
    leases._finish_at_exit()  # which multiprocessing does not call


def go_on(number, start, url, folder, order):
    shop = Shop(url, folder, lease=KEPT_LEASE, wait=PATIENCE)
    start()
    if number:
        Finisher([shop.checkout]).drain(patience=PATIENCE)
    else:
        with contextlib.suppress(Abort):
            shop.buy(order)


@pytest.mark.thorough("sqlite", "mysql", "refund", "before charge")
@pytest.mark.parametrize(
    "place", ["before charge", "after charge", "after confirm", "after refund"]
)
def test_a_paused_holder_a_repeat_and_two_finishers_advance_a_run_once(shop, tmp_path, place):
    if shop.url.startswith("sqlite") and place == "after confirm":
        pytest.skip("a process that is paused in a write holds SQLite's only write lock")
    outcome, order = processes.CONTEXT.SimpleQueue(), "refused" if "refund" in place else "A"
    with processes.child(buy_and_pause, shop.url, tmp_path, place, outcome) as holder:
        assert outcome.get() == "paused"
        token = shop.row(order).token
        with ThreadPoolExecutor(1) as pool:
            others = pool.submit(processes.together, go_on, 3, shop.url, tmp_path, order)
            # In a write, it holds locks that the others wait for.
            until(others.done if "confirm" not in place else lambda: shop.row(order).token != token)
            os.kill(holder.pid, signal.SIGCONT)
            assert outcome.get() == "lost"
            others.result()
        holder.join(PATIENCE)
    assert check(shop, order, may_be_stuck=False)
    # One for each call, and one for the call whose outcome the holder had not yet saved.
    assert len(shop.requests(order)) <= 1 + (order == "refused") + place.startswith("after")
    assert stores.records(shop.url) == []


@only("sqlite")
def test_a_run_that_kills_each_finisher_is_undone_in_the_end(shop, tmp_path):
    codes = [processes.exit_code(die_in_confirm, shop.url, tmp_path, n) for n in range(4)]
    assert codes == [-signal.SIGKILL] * 3 + [0]
    until(lambda: shop.state("A") == "undone")
    assert shop.effects("A") == (UNDONE, ["charge", "refund"])


def die_in_confirm(url, folder, number):
    shop = Shop(url, folder, on_unknown="hold", lease=LEASE, attempts=2)
    shop.hooks["after confirm"] = lambda: os.kill(os.getpid(), signal.SIGKILL)
    shop.finish(patience=PATIENCE) if number else shop.buy("A")
