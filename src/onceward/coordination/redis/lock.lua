-- An argument is   ACTION OWNER LEASE                       in microseconds
-- A record is      1 OWNER RELEASED_BY TOKEN LEASE_UNTIL    a free lock's lease ended at 0

local function apply(index)
  local key = KEYS[index]
  local action, sender, lease = string.match(ARGV[index], '^(%a+) (%x+) (%d+)$')
  local owner, released_by, token, lease_until =
    string.match(redis.call('GET', key) or '1 - - 0 0', '^1 (%S+) (%S+) (%d+) (%d+)$')
  token, lease_until = tonumber(token), tonumber(lease_until)
  local is_held = lease_until > now

  if action == 'acquire' and not is_held then
    -- By the clock too, so that tokens still rise after Redis has forgotten the last one.
    owner, token, lease_until = sender, math.max(token + 1, now), now + lease
  elseif not (is_held and owner == sender) then
    return action == 'release' and released_by == sender and 1 or 0
  elseif action == 'release' then
    released_by, lease_until = sender, 0
  else
    lease_until = math.max(lease_until, now + lease)
  end

  local record = string.format('1 %s %s %d %d', owner, released_by, token, lease_until)
  local expires = math.max(lease_until, token, now) / 1000 + KEPT
  redis.call('SET', key, record, 'PXAT', string.format('%d', expires))
  return token
end
