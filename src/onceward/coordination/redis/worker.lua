-- An argument is WORKER NOT_BEFORE SPAN, in milliseconds.
-- A hash has the end of each worker's latest window, and in `opens` the start of the first.

local function apply(index)
  local key, millis = KEYS[index], math.floor(now / 1000)
  local worker, not_before, span = string.match(ARGV[index], '^(%d+) (%d+) (%d+)$')
  -- If Redis has just forgotten this hash, windows that it gave out are open for one more span.
  redis.call('HSETNX', key, 'opens', string.format('%d', millis + 1 + span))
  local opens, taken_until = unpack(redis.call('HMGET', key, 'opens', worker))
  local start = math.max(millis + 1, tonumber(not_before), tonumber(opens))
  if tonumber(taken_until or 0) > start then
    return 0
  end
  redis.call('HSET', key, worker, string.format('%d', start + span))
  return {millis, start, start + span}
end
