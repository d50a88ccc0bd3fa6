import asyncio
import time

PATIENCE = 30
# For a lease that must not lapse: a busy machine can hold up a renewal for a second.
KEPT_LEASE = 3


def until(condition, patience=PATIENCE):
    """Wait for a state that gives no signal of its own, and return the condition's value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


async def auntil(condition):
    return await asyncio.to_thread(until, condition)
