"""Taking the expiry off the unknown keys that version 0.5.0 stored in Redis for 30 days."""

from onceward.durations import DAY
from onceward.flow import Flow
from onceward.keys.redis import PREFIX
from onceward.storage.redis.scripts import KeyScript
from onceward.storage.redis.store import RedisStore

# The first line of a record is JSON, and its seventh field is the expiry: see transition.lua.
_KEEP = KeyScript("""
local function apply(index)
  local head = redis.call('GETRANGE', KEYS[index], 0, 12)
  if head:find('^%[1,"running"') or head:find('^%[1,"unknown"') then
    local record = redis.call('GET', KEYS[index])
    local before, expires, rest = record:match('^(%[1,"%a+","%x+",%d+,%d+,%d+,)(%d+)()')
    if expires ~= '0' then redis.call('SET', KEYS[index], before .. '0' .. record:sub(rest)) end
  end
  return 0
end""")
# An argument is how many seconds the key lasts, and whether to set it even if it exists.
_TAKE_TURN = KeyScript("""
local function apply(index)
  local seconds, always = ARGV[index]:match('(%d+) (%d)')
  if always == '0' and redis.call('EXISTS', KEYS[index]) == 1 then return 0 end
  redis.call('SET', KEYS[index], '', 'EX', seconds)
  return 1
end""")
_TURN = b"onceward:expiry-scan"
# A scan of no more keys than this costs about as much as agreeing on who does it.
_FEW_KEYS = 1000
RETRY_AFTER = 3600
# Workers of 0.5.0 may go on writing beside newer ones, so one scan is not enough.
_REPEAT_AFTER = 7 * DAY


def keep_unsettled(store: RedisStore) -> Flow[None]:
    """Scan a small Redis now, and a large one in the background unless another process has."""

    def take_turn(seconds: float, *, always: bool = False) -> Flow[bool]:
        argument = b"%d %d" % (seconds, always)
        (reply,) = yield from store.evaluate_all(_TAKE_TURN, [(_TURN, argument)])
        return bool(store.checked(reply))

    def visit(keys: list[bytes]) -> Flow[None]:
        for reply in (yield from store.evaluate_all(_KEEP, [(key, b"") for key in keys])):
            store.checked(reply)

    def scan_for_everyone() -> Flow[None]:
        yield from store.scan(PREFIX + b"*", visit)
        yield from take_turn(_REPEAT_AFTER, always=True)

    if (yield from store.count_keys()) <= _FEW_KEYS:
        yield from store.scan(PREFIX + b"*", visit)
    elif (yield from take_turn(RETRY_AFTER)):
        store.in_background(scan_for_everyone())
