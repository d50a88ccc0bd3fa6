-- One consumer's calls on its group. KEYS are the stream and the group's lease.
local stream, leader = KEYS[1], KEYS[2]
local group, me, lease, ordered = ARGV[2], ARGV[3], tonumber(ARGV[4]), ARGV[5] == '1'
local actions = {}

local function infos(...)
  local all = redis.call('XINFO', ...)
  for n, flat in ipairs(all) do
    all[n] = {}
    for at = 1, #flat, 2 do all[n][flat[at]] = flat[at + 1] end
  end
  return all
end

local function our_group()
  for _, info in ipairs(infos('GROUPS', stream)) do
    if info.name == group then return info end
  end
  error('NOGROUP the group has been deleted')
end

-- As text, since Lua's numbers cannot hold 64 bits.
local function sortable(id)
  local time, count = id:match('(%d+)-(%d+)')
  return ('0'):rep(20 - #time) .. time .. ('0'):rep(20 - #count) .. count
end

function actions.join()
  -- Looking first, because a full Redis refuses CREATE, and only consumers can empty it.
  if not pcall(our_group) then redis.call('XGROUP', 'CREATE', stream, group, '0', 'MKSTREAM') end
  return 1
end

function actions.lead()
  local holder = redis.call('GET', leader)
  if holder and holder ~= me then return 0 end
  -- A write that a full Redis allows, after which it lets the script go on.
  redis.call('DEL', leader)
  redis.call('SET', leader, me, 'PX', lease)
  return 1
end

function actions.keep()
  local kept = 0
  for at = 6, #ARGV do
    if redis.call('XPENDING', stream, group, ARGV[at], ARGV[at], 1, me)[1] then
      redis.call('XCLAIM', stream, group, me, 0, ARGV[at], 'JUSTID')
      kept = kept + 1
    end
  end
  return kept
end

-- Returns the id to wait after if there is nothing more, and the entries.
function actions.take()
  local most, from, room, entries = tonumber(ARGV[6]), ARGV[7], tonumber(ARGV[8]), {}
  local function add(entry)
    entries[#entries + 1] = entry
    for _, part in ipairs(entry[2]) do room = room - #part end
  end
  if ordered and redis.call('GET', leader) ~= me then return false end
  local left = ordered and redis.call('XPENDING', stream, group, from, '+', most)
    or redis.call('XPENDING', stream, group, 'IDLE', lease, '-', '+', most)
  for _, pending in ipairs(left) do
    if room <= 0 then break end
    local id = pending[1]
    local entry = redis.call('XRANGE', stream, id, id)[1]
    if entry then
      redis.call('XCLAIM', stream, group, me, 0, id, 'JUSTID')
      add(entry)
    else -- someone has deleted it
      redis.call('XACK', stream, group, id)
    end
  end
  while not left[1] and #entries < most and room > 0 do
    local few = math.min(most - #entries, 16)
    local read = redis.call('XREADGROUP', 'GROUP', group, me, 'COUNT', few, 'STREAMS', stream, '>')
    if not read then
      return {entries[1] and entries[#entries][1] or our_group()['last-delivered-id'], entries}
    end
    for _, entry in ipairs(read[1][2]) do add(entry) end
  end
  return {'', entries}
end

-- Returns how many of the entries were pending, and the oldest that still is.
function actions.ack()
  local count = redis.call('XACK', stream, group, unpack(ARGV, 6))
  return {count, count > 0 and redis.call('XPENDING', stream, group)[2] or ''}
end

-- Returns whether the stream has this entry, and the oldest one that is pending.
function actions.find()
  local found = redis.call('XRANGE', stream, ARGV[6], ARGV[6])
  return {#found, redis.call('XPENDING', stream, group)[2] or ''}
end

function actions.release()
  if redis.call('GET', leader) == me then redis.call('DEL', leader) end
  local held = redis.call('XPENDING', stream, group, '-', '+', 100000, me)
  for _, pending in ipairs(held) do
    redis.call('XCLAIM', stream, group, me, 0, pending[1], 'TIME', 1, 'JUSTID')
  end
  if not held[1] then redis.call('XGROUP', 'DELCONSUMER', stream, group, me) end
  return 1
end

function actions.drained()
  local info = our_group()
  local later = redis.call('XRANGE', stream, '(' .. info['last-delivered-id'], '+', 'COUNT', 1)
  return (info.pending == 0 and not later[1]) and 1 or 0
end

-- Returns 1 if there may be more to trim.
function actions.trim()
  for _, consumer in ipairs(infos('CONSUMERS', stream, group)) do
    if consumer.pending == 0 and consumer.idle > lease then
      redis.call('XGROUP', 'DELCONSUMER', stream, group, consumer.name)
    end
  end
  local now = redis.call('TIME')
  local kept = ('%d-0'):format(math.max(now[1] * 1000 + math.floor(now[2] / 1000) - ARGV[6], 0))
  for _, info in ipairs(infos('GROUPS', stream)) do
    local unread = redis.call('XRANGE', stream, '(' .. info['last-delivered-id'], '+', 'COUNT', 1)[1]
    for _, needed in ipairs({
      unread and unread[1] or kept,
      redis.call('XPENDING', stream, info.name)[2] or kept,
    }) do
      if sortable(needed) < sortable(kept) then kept = needed end
    end
  end
  -- Only the approximate form takes a limit. It leaves less than one node for the exact form.
  if redis.call('XTRIM', stream, 'MINID', '~', kept) > 0 then return 1 end
  redis.call('XTRIM', stream, 'MINID', kept)
  return 0
end

return actions[ARGV[1]]()
