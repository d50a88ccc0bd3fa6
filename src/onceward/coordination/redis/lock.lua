-- An argument is   ACTION OWNER LEASE TOKEN                 in microseconds
-- A record is      1 OWNER FIRST_TOKEN TOKEN LEASE_UNTIL    a free lock's lease ended at 0

local function apply(index)
  local key = KEYS[index]
  local action, sender, lease, senders_token = string.match(ARGV[index], '^(%a+) (%x+) (%d+) (%d+)$')
  local owner, first, token, lease_until =
    string.match(redis.call('GET', key) or '1 - 0 0 0', '^1 (%S+) (%d+) (%d+) (%d+)$')
  first, token, lease_until = tonumber(first), tonumber(token), tonumber(lease_until)
  local is_held = lease_until > now

  if action == 'acquire' and not is_held then
    -- The clock is a lower bound, so that tokens still increase after Redis forgets the last one.
    owner, token, lease_until = sender, math.max(token + 1, now), now + lease
    first = first > 0 and first or token
  elseif not (is_held and owner == sender) then
    senders_token = tonumber(senders_token)
    return action == 'release' and first <= senders_token and senders_token <= token and OVER or 0
  elseif action == 'release' then
    lease_until = 0
  else
    lease_until = math.max(lease_until, now + lease)
  end

  local record = string.format('1 %s %d %d %d', owner, first, token, lease_until)
  local expires = math.max(lease_until, token, now) / 1000 + KEPT
  redis.call('SET', key, record, 'PXAT', string.format('%d', expires))
  return token
end
