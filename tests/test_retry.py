"""`@retrying`, its schedule and its keys."""

import asyncio
import inspect
import time
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from onceward import ConfigurationError, OutsideAttempt
from onceward.retry import current_key, retrying
from onceward.retry.schedule import Schedule

OPAQUE = [object(), object()]
AT_ONCE = {"on": ConnectionError, "delay": 0}


def failing(times, error=ConnectionError):
    """Gives a function that fails that often, and the keys that it saw."""
    keys = []

    def call(value=None):
        keys.append(current_key())
        if len(keys) <= times:
            raise error(len(keys))
        return value

    return call, keys


def test_a_key_is_new_for_each_call_and_the_same_on_its_attempts(guarded):
    call, keys = failing(2)
    call = guarded(retrying(**AT_ONCE))(call)
    assert (call(7), call(7)) == (7, 7)
    assert keys[0] == keys[1] == keys[2] != keys[3]
    assert uuid.UUID(keys[0])
    with pytest.raises(OutsideAttempt, match="@retrying"):
        current_key()


class Falsy(ConnectionError):
    def __len__(self):
        return 0


@pytest.mark.parametrize("error", [ConnectionResetError, Falsy])
def test_the_last_exception_comes_out_as_it_is(guarded, error):
    call, _ = failing(9, error)
    with pytest.raises(error) as raised:
        guarded(retrying(**AT_ONCE, attempts=3))(call)()
    assert (raised.value.args, raised.value.__context__) == ((3,), None)


@pytest.mark.parametrize(
    ("on", "attempts"),
    [
        (KeyError, 1),
        (OSError, 5),
        ([KeyError, ConnectionError], 5),
        (lambda error: error.args[0] < 3, 3),
    ],
)
def test_what_is_retried(guarded, on, attempts):
    call, keys = failing(9)
    with pytest.raises(ConnectionError):
        guarded(retrying(on=on, delay=0))(call)()
    assert len(keys) == attempts


def test_an_interrupt_is_never_retried():
    call, keys = failing(9, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        retrying(on=lambda _: True)(call)()
    assert len(keys) == 1


async def test_a_pause_can_be_cancelled_and_blocks_no_other_task():
    failed = asyncio.Event()

    @retrying(on=Exception, backoff="fixed", delay=3600)
    async def call():
        failed.set()
        raise ConnectionError

    task = asyncio.create_task(call())
    await failed.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_the_three_backoffs():
    def pauses(backoff, failures):
        schedule = Schedule(backoff=backoff, delay=1, max_delay=timedelta(seconds=5))
        return [schedule.pause_after(number) for number in failures]

    assert pauses("fixed", [1, 2, 9]) == [1, 1, 1]
    assert pauses("exponential", [1, 2, 3, 4, 10_000]) == [1, 2, 4, 5, 5]
    for failures, most in ((1, 1), (3, 4), (10_000, 5)):
        spread = pauses("jittered", [failures] * 300)
        assert 0 <= min(spread) < most / 4 < most * 3 / 4 < max(spread) <= most
    assert Schedule(delay=0).pause_after(10_000) == 0
    assert len({Schedule().pause_after(50) for _ in range(10)}) == 10


def test_no_attempt_starts_past_the_deadline(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda span: now.__setitem__(0, now[0] + span))
    call, keys = failing(99)
    options = {"attempts": None, "deadline": 10, "backoff": "exponential", "delay": 1}
    with pytest.raises(ConnectionError):
        retrying(on=ConnectionError, **options)(call)()
    assert (len(keys), now) == (4, [1 + 2 + 4])


async def test_concurrent_calls_have_their_own_keys():
    @retrying(**AT_ONCE)
    async def call(keys):
        keys.append(current_key())
        await asyncio.sleep(0)
        keys.append(current_key())
        if len(keys) < 4:
            raise ConnectionError
        return frozenset(keys)

    seen = await asyncio.gather(*(call([]) for _ in range(20)))
    assert ({len(keys) for keys in seen}, len(set(seen))) == ({1}, 20)
    with ThreadPoolExecutor(8) as threads:
        key_of = retrying(**AT_ONCE)(lambda _: current_key())
        assert len(set(threads.map(key_of, range(50)))) == 50


def keys_inside(*attempts):
    """The key of each inner call, when each outer attempt makes those calls."""
    inner, keys = retrying(**AT_ONCE)(lambda _: current_key()), []

    @retrying(**AT_ONCE)
    def outer():
        own = current_key()
        keys.append([inner(argument) for argument in attempts[len(keys)]])
        assert current_key() == own not in keys[-1]
        if len(keys) < len(attempts):
            raise ConnectionError

    outer()
    names = list(dict.fromkeys(key for attempt in keys for key in attempt))
    return ["".join(str(names.index(key)) for key in attempt) for attempt in keys]


@pytest.mark.parametrize(
    ("attempts", "keys"),
    [
        (["aab", "aab"], ["012", "012"]),
        (["ab", "ba"], ["01", "10"]),
        (["ab", "bc", "cd"], ["01", "12", "23"]),
        (["ab", "xb", "ay"], ["01", "01", "01"]),
        ([[object(), object()], [object(), object()]], ["01", "01"]),
        ([OPAQUE, OPAQUE[1:]], ["01", "1"]),
    ],
    ids=[
        "repeated",
        "reordered",
        "finished ones skipped",
        "content changed",
        "made anew",
        "the same",
    ],
)
def test_an_inner_call_keeps_its_key_through_the_outer_retry(attempts, keys):
    assert keys_inside(*attempts) == keys


async def test_a_task_that_outlives_its_call_gets_keys_of_its_own():
    inner, tasks, over = retrying(**AT_ONCE)(current_key), [], asyncio.Event()

    async def work():
        await over.wait()
        return inner()

    @retrying(**AT_ONCE)
    async def connect():
        tasks.append(asyncio.create_task(work()))
        if len(tasks) < 2:
            raise ConnectionError

    await connect()
    over.set()
    assert len(set(await asyncio.gather(*tasks))) == 2


def test_failed_attempts_are_not_kept():
    errors = weakref.WeakSet()

    def noted(_):
        errors.add(error := Falsy())
        return error

    call, _ = failing(50, noted)
    assert retrying(**AT_ONCE, attempts=None)(lambda: call() or len(errors))() < 3


def test_the_signature_stays():
    async def pay(order: str, *, cents: int = 0) -> int:
        """Pay."""

    wrapped = retrying(on=OSError)(pay)
    assert inspect.iscoroutinefunction(wrapped)
    assert (inspect.signature(wrapped), wrapped.__doc__) == (inspect.signature(pay), "Pay.")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"on": "ConnectionError"}, "on takes"),
        ({"on": ()}, "on takes"),
        ({"on": BaseException}, "on takes"),
        ({"on": asyncio.sleep}, "on takes"),
        ({"attempts": 0}, "attempts"),
        ({"attempts": 2.5}, "attempts"),
        ({"backoff": "linear"}, "backoff"),
        ({"delay": -1}, "delay"),
        ({"deadline": "5s"}, "deadline"),
        ({"tries": 3}, "no option 'tries'"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        retrying(**{"on": OSError} | options)


def test_work_that_would_run_outside_the_retry_is_refused():
    def generator():
        yield

    with pytest.raises(ConfigurationError, match="generator"):
        retrying(on=OSError)(generator)
    with pytest.raises(ConfigurationError, match="coroutine"):
        retrying(on=OSError)(lambda: asyncio.sleep(0))()
