"""Removes the 30-day expiry from the unknown keys that version 0.5.0 stored in Redis.

No caller depends on these writes, so they do not wait for a replica.
"""

import functools
from typing import Any

from onceward.runtime.durations import DAY
from onceward.runtime.flow import Flow
from onceward.storage.redis import KEY_PREFIX
from onceward.storage.redis.scripts import KeyScript, lua
from onceward.storage.redis.store import RedisStore

_REMOVE_EXPIRY = KeyScript(f"""{lua(__package__, "expiry")}
local function apply(index)
  local head = redis.call('GETRANGE', KEYS[index], 0, 12)
  if head:find('^%[1,"running"') or head:find('^%[1,"unknown"') then
    keep_unsettled(KEYS[index], redis.call('GET', KEYS[index]))
  end
  return 0
end""")
# Workers of 0.5.0 may go on writing beside newer ones, and a cursor from before a restart may skip
# keys, so one scan is not enough.
_REPEAT_AFTER = 7 * DAY
_POSITION, _DONE = b"onceward:expiry-scan", b"done"
_READ = KeyScript("local function apply(index) return redis.call('GET', KEYS[index]) or '' end")
# An argument is the position that the sender started from, and on a second line the next one.
_ADVANCE = KeyScript(f"""
local function apply(index)
  local from, to = ARGV[index]:match('(.*)\\n(.*)')
  if (redis.call('GET', KEYS[index]) or '') ~= from then return 0 end
  redis.call('PERSIST', KEYS[index])  -- a full Redis allows this, and then lets the script go on
  redis.call('SET', KEYS[index], to, 'EX', {_REPEAT_AFTER:.0f})
  return 1
end""")
_PATTERN = KEY_PREFIX + b"*"
# With this few keys, scanning them all costs about as much as coordinating a shared scan.
_FEW_KEYS = 1000


def scan_all(store: RedisStore) -> Flow[None]:
    """Scan from the start to the end, whatever other processes have done."""
    return store.unconfirmed(store.scan(_PATTERN, functools.partial(_remove_expiry, store)))


def resume_scan(store: RedisStore) -> Flow[bool]:
    """Scan a small Redis now, and go on with the shared scan of a large one in the background.

    Return whether the scan is known to be complete.
    """
    if (yield from store.count_keys()) <= _FEW_KEYS:
        yield from scan_all(store)
        return True
    if (position := (yield from _run_on_position(store, _READ, b""))) == _DONE:
        return True

    def scan_the_rest(position: bytes | None) -> Flow[None]:
        while position:
            position = yield from _scan_page(store, position)

    # The first page is scanned at once, so that even a short-lived process advances the scan.
    store.in_background(scan_the_rest((yield from _scan_page(store, position))))
    return False


def _scan_page(store: RedisStore, position: bytes) -> Flow[bytes | None]:
    """Return the next position, or None if the scan is over or another process is ahead.

    So only one process goes on scanning, without a lock that could outlive it.
    """
    following, keys = yield from store.scan_page(_PATTERN, position)
    if keys:
        yield from store.unconfirmed(_remove_expiry(store, keys))
    is_first = yield from _run_on_position(
        store, _ADVANCE, b"%s\n%s" % (position, following or _DONE)
    )
    return following if is_first else None


def _remove_expiry(store: RedisStore, keys: list[bytes]) -> Flow[None]:
    for reply in (yield from store.evaluate_all(_REMOVE_EXPIRY, [(key, b"") for key in keys])):
        store.checked(reply)


def _run_on_position(store: RedisStore, script: KeyScript, argument: bytes) -> Flow[Any]:
    (reply,) = yield from store.unconfirmed(store.evaluate_all(script, [(_POSITION, argument)]))
    return store.checked(reply)
