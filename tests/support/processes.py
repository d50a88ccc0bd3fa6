"""Real child processes, forked from one that has the libraries loaded."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import traceback

from sqlalchemy.engine.default import DefaultDialect

from onceward.keys import rows
from onceward.keys.redis import RedisRecords
from onceward.runtime.leases import LeaseRenewer
from onceward.storage.sql import batches

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["tests.support.preload"],
)


@contextlib.contextmanager
def child(function, *args):
    process = CONTEXT.Process(target=function, args=args)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(function, *args):
    with child(function, *args) as process:
        process.join(60)
        return process.exitcode


def die_at_step(number):
    """Kill this process at that edge of its I/O. Returns the function that marks an edge."""
    edges = itertools.count(1)
    LeaseRenewer.hold = lambda *_: None  # on a slow machine, renewals would shift the count

    def edge():
        if next(edges) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def around(method):
        @functools.wraps(method)
        def marked(*args, **kwargs):
            edge()
            result = method(*args, **kwargs)
            edge()
            return result

        return marked

    for name in ("do_execute", "do_execute_no_params", "do_commit"):
        setattr(DefaultDialect, name, around(getattr(DefaultDialect, name)))
    rows._on_kept_cursor = around(rows._on_kept_cursor)
    batches._through_libpq = around(batches._through_libpq)

    apply = RedisRecords.apply

    def marked_apply(records, command):
        edge()
        reply = yield from apply(records, command)
        edge()
        return reply

    RedisRecords.apply = marked_apply
    return edge


def together(function, count, *args):
    """Runs `function(number, start, *args)` in that many processes, and gives their results.

    `start()` returns when all of them have called it.
    """
    everyone, results = CONTEXT.Barrier(count), CONTEXT.Queue()
    with contextlib.ExitStack() as stack:
        for number in range(count):
            stack.enter_context(child(_report, results, function, number, everyone.wait, *args))
        outcomes = [results.get(timeout=100) for _ in range(count)]
    assert not [failure for _, failure in outcomes if failure]
    return [result for result, _ in outcomes]


def _report(results, function, *args):
    try:
        results.put((function(*args), None))
    except BaseException:
        results.put((None, traceback.format_exc()))
