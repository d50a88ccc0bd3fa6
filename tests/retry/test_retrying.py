"""`@retrying`, its schedule and its keys."""

import asyncio
import contextlib
import inspect
import time
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from sqlalchemy.orm import Session

from onceward import ConfigurationError, KeyReused, OutsideAttempt
from onceward.retry import current_key, retrying
from onceward.runtime.backoff import Schedule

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
        ([[Session()], [Session()]], ["0", "0"]),
        ([OPAQUE, OPAQUE[1:]], ["01", "1"]),
    ],
    ids=[
        "repeated",
        "reordered",
        "finished ones skipped",
        "a session of its own",
        "the same",
    ],
)
def test_an_inner_call_keeps_its_key_through_the_outer_retry(attempts, keys):
    assert keys_inside(*attempts) == keys


class Unprintable:
    def __repr__(self):
        raise ValueError


@pytest.mark.parametrize(
    "attempts",
    [
        ["a", "b"],
        ["ab", "xb"],
        ["ab", "ay"],
        [[object()], [object()]],
        [[Unprintable()] for _ in "ab"],
    ],
    ids=["the next item", "first changed", "last changed", "made anew", "no repr"],
)
def test_the_key_of_a_call_that_succeeded_is_not_given_to_another(attempts):
    with pytest.raises(KeyReused, match="explicit key"):
        keys_inside(*attempts)


class Payee:
    def __init__(self, who, provider):
        self.who, self.provider = who, provider

    def pay(self):
        self.provider(self.who)


again = retrying(on=Exception, attempts=None, delay=0)


def through_a_helper(who, provider):
    def helper():
        provider(who)

    again(lambda: helper())()


def through_a_retried_helper(who, provider):
    helper = retrying(**AT_ONCE)(lambda: provider(who))
    again(lambda: helper())()


def in_a_dict(who, provider):
    order = {"payee": who}
    again(lambda: provider(order["payee"]))()


def by_two_functions(who, provider):
    again((lambda: provider("ann")) if who == "ann" else (lambda: provider("bob")))()


WAYS_TO_PAY = {
    "an argument": lambda who, provider: again(provider)(who),
    "a keyword": lambda who, provider: again(provider)(who=who),
    "a captured name": lambda who, provider: again(lambda: provider(who))(),
    "a default": lambda who, provider: again(lambda who=who: provider(who))(),
    "a method's object": lambda who, provider: again(Payee(who, provider).pay)(),
    "two levels down": lambda who, provider: again(lambda x: again(provider)("x"))(who),
    "a helper's captured name": through_a_helper,
    "a callback": lambda who, provider: again(lambda call: call())(lambda: provider(who)),
    "a retried helper": through_a_retried_helper,
    "a captured dict": in_a_dict,
    "another function": by_two_functions,
}


@pytest.mark.parametrize("pay", WAYS_TO_PAY.values(), ids=WAYS_TO_PAY)
def test_a_loop_that_goes_on_with_the_remaining_work_raises_and_is_not_retried(guarded, pay):
    todo, keys = ["ann", "bob"], []

    def payroll():
        pay(todo[0], lambda who: keys.append(current_key()))
        todo.pop(0)
        raise ConnectionError

    with pytest.raises(KeyReused, match="explicit key"):
        guarded(retrying(on=Exception, delay=0))(payroll)()
    assert (todo, len(keys)) == (["bob"], 1)


@pytest.mark.parametrize(
    "way", ["an argument", "a captured dict", "a callback", "a retried helper"]
)
def test_functions_that_each_attempt_defines_anew_keep_their_keys(way):
    keys = []

    @retrying(**AT_ONCE)
    def outer():
        WAYS_TO_PAY[way]("ann", lambda _: keys.append(current_key()))
        if len(keys) < 2:
            raise ConnectionError

    outer()
    assert keys == keys[:1] * 2


def test_a_closure_that_counts_and_logs_is_still_the_same_call():
    count, keys = 0, []

    @retrying(**AT_ONCE)
    def pay():
        nonlocal count
        count += 1
        keys.append(current_key())

    @retrying(**AT_ONCE)
    def outer():
        pay()
        if len(keys) < 3:
            raise ConnectionError

    outer()
    assert keys == keys[:1] * count == keys[:1] * 3


def test_a_loop_with_explicit_keys_or_none_goes_on():
    todo, paid = ["ann", "bob", "cy"], {}
    pay = retrying(**AT_ONCE)(lambda who, key: paid.setdefault(key, who))

    @retrying(**AT_ONCE)
    def payroll():
        pay(todo[0], key=f"{current_key()}-{todo[0]}")
        if todo.pop(0) != "cy":
            raise ConnectionError

    payroll()
    assert list(paid.values()) == ["ann", "bob", "cy"]


def test_a_failed_calls_key_goes_to_the_one_in_its_place_and_then_stays_with_that():
    stamps, keys = [1, 2, 1], []

    @retrying(on=TimeoutError)
    def pay(stamp):
        keys.append(current_key())
        if len(keys) == 1:
            raise ConnectionError

    @retrying(**AT_ONCE)
    def outer():
        pay(stamps.pop(0))
        raise ConnectionError

    with pytest.raises(KeyReused):
        outer()
    assert (keys, stamps) == (keys[:1] * 2, [])


def test_two_calls_of_one_attempt_never_share_a_key():
    plans, keys = ["a", "xa"], []

    @retrying(on=TimeoutError)
    def pay(_):
        keys.append(current_key())
        raise ValueError

    @retrying(**AT_ONCE)
    def outer():
        for who in plans.pop(0):
            with contextlib.suppress(ValueError):
                pay(who)
        if plans:
            raise ConnectionError

    with pytest.raises(KeyReused):
        outer()
    assert len(keys) == 2


async def test_a_call_that_is_still_running_keeps_its_key():
    todo, tasks, started = ["ann", "bob"], [], asyncio.Event()

    @retrying(**AT_ONCE)
    async def pay(who):
        current_key()
        if who == "ann":
            started.set()
            await asyncio.Future()

    @retrying(**AT_ONCE)
    async def payroll():
        if tasks:
            return await pay(todo.pop(0))
        tasks.append(asyncio.create_task(pay(todo.pop(0))))
        await started.wait()
        raise ConnectionError

    with pytest.raises(KeyReused):
        await payroll()
    tasks[0].cancel()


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
