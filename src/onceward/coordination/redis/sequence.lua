-- A record is the last number. The clock keeps numbers rising after Redis has forgotten it.

local function apply(index)
  local number = math.max((redis.call('GET', KEYS[index]) or 0) + 1, now)
  redis.call('SET', KEYS[index], string.format('%d', number))
  return number
end
