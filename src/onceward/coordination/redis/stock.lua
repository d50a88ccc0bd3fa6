-- The table MOVES, from entries.py, is defined before this script.
--
-- An argument is EVENT QUANTITY LAPSE KEY, with LAPSE in microseconds and 0 for never.
-- A hash has the `count`, and for each key STATE QUANTITY LAPSES_AT.
-- A sorted set has the reservations that can lapse, by time.

-- This limit keeps many reservations that lapse together from blocking Redis.
local MAX_LAPSES = 500

local function read(stock, key)
  local state, quantity, lapses_at =
    string.match(redis.call('HGET', stock, key) or 'absent 0 0', '^(%a+) (%d+) (%d+)$')
  return state, tonumber(quantity), tonumber(lapses_at)
end

local function count(stock)
  return tonumber(redis.call('HGET', stock, 'count') or 0)
end

local function write(stock, due, key, move, quantity, could_lapse, lapses_at)
  -- HSET comes first: Redis refuses a script for lack of memory only at its first write.
  redis.call('HSET', stock, key, string.format('%s %d %d', move[1], quantity, lapses_at))
  if move[2] ~= 0 then
    redis.call('HINCRBY', stock, 'count', string.format('%d', move[2] * quantity))
  end
  if could_lapse then
    redis.call('ZREM', due, key)
  elseif lapses_at > 0 then
    redis.call('ZADD', due, string.format('%d', lapses_at), key)
  end
end

-- Returns whether more may be due.
local function let_lapse(stock, due)
  local keys = redis.call('ZRANGEBYSCORE', due, 0, string.format('%d', now), 'LIMIT', 0, MAX_LAPSES)
  for _, key in ipairs(keys) do
    local state, quantity = read(stock, key)
    if MOVES[state .. ' lapse'] then
      write(stock, due, key, MOVES[state .. ' lapse'], quantity, true, 0)
    else
      redis.call('ZREM', due, key)
    end
  end
  return #keys == MAX_LAPSES
end

local function apply(index)
  local stock, due = KEYS[index], KEYS[#ARGV + index]
  local event, wanted, lapse, key = string.match(ARGV[index], '^(%a+) (%d+) (%d+) (.*)$')
  if event == 'count' then
    return let_lapse(stock, due) and {'again', 0} or {'count', count(stock)}
  elseif event == 'list' then
    return redis.call('HSCAN', stock, key, 'MATCH', 'r*', 'COUNT', 1000)
  elseif event == 'delete' then
    return {'deleted', redis.call('UNLINK', stock, due)}
  end

  local state, quantity, lapses_at = read(stock, key)
  if lapses_at > 0 and lapses_at <= now then
    event = 'lapse'
  end
  local move = MOVES[state .. ' ' .. event]
  if not move then
    return {state, quantity}
  end
  if state == 'absent' then
    quantity = tonumber(wanted)
  end
  if move[2] < 0 and count(stock) < quantity then
    local more_are_due = let_lapse(stock, due)
    if count(stock) < quantity then
      return {more_are_due and 'again' or state, 0}
    end
  end
  local will_lapse = event == 'reserve' and lapse ~= '0'
  write(stock, due, key, move, quantity, lapses_at > 0, will_lapse and now + lapse or 0)
  return {move[1], quantity}
end
