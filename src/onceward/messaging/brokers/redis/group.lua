-- One consumer's calls on its group. KEYS are the stream and the group's lease.
local stream, group_lease = KEYS[1], KEYS[2]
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

-- The group's lease is its holder's token. Members that hold it together add a space and their list.
function actions.lease()
  return {redis.call('GET', group_lease) or '', unpack(redis.call('TIME'))}
end

function actions.replace()
  local old, new, milliseconds = ARGV[6], ARGV[7], ARGV[8]
  if (redis.call('GET', group_lease) or '') ~= old then return 0 end
  -- A write that a full Redis allows, after which it lets the script go on.
  redis.call('DEL', group_lease)
  if new ~= '' then redis.call('SET', group_lease, new, 'PX', milliseconds) end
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

local hashes = {}

-- The rule is in leased.py.
local function slot_of(entry, slots)
  local fields, key, is_empty = entry[2], '', false
  for at = 1, #fields, 2 do
    if fields[at] == 'partition_key' then key = fields[at + 1] end
    is_empty = is_empty or fields[at] == 'empty_key'
  end
  if is_empty then return 0 end
  if key == '' then
    local time, count = entry[1]:match('(%d+)-(%d+)')
    return (time:sub(-9) + count:sub(-9)) % slots
  end
  local rest = key:sub(1, -2)
  hashes[rest] = hashes[rest] or tonumber(redis.sha1hex(rest):sub(1, 7), 16)
  return (hashes[rest] + key:byte(-1)) % slots
end

-- Returns the id to wait after if there is nothing more, the last id that it looked at, and the
-- entries with a byte for the slot of each. `ours` has a byte for each slot.
function actions.take()
  local most, room, ours, span = tonumber(ARGV[6]), tonumber(ARGV[7]), ARGV[8], tonumber(ARGV[9])
  local from, generation = ordered and ARGV[10] or '-', ARGV[11] .. ' '
  if ordered and redis.call('GETRANGE', group_lease, 0, #generation - 1) ~= generation then
    return false
  end
  local is_shared, through, entries, slots = ours:find('\0', 1, true), '', {}, {}

  local function wanted() return room > 0 and math.min(most - #entries, span) or 0 end

  local function add(entry, slot)
    if not slot then
      slot = ordered and slot_of(entry, #ours) or 0
      -- By this name, the other members can pass the entry without reading it.
      if is_shared then redis.call('XCLAIM', stream, group, 'slot:' .. slot, 0, entry[1], 'JUSTID') end
    end
    if ours:byte(slot + 1) == 0 then return end
    entries[#entries + 1], slots[#slots + 1] = entry, string.char(slot)
    for _, part in ipairs(entry[2]) do room = room - #part end
  end

  local function add_pending(id, consumer)
    local slot = tonumber(consumer:match('^slot:(%d+)$'))
    if slot and ours:byte(slot + 1) == 0 then return end
    local entry = redis.call('XRANGE', stream, id, id)[1]
    if not entry then return redis.call('XACK', stream, group, id) end -- someone has deleted it
    if not ordered then redis.call('XCLAIM', stream, group, me, 0, id, 'JUSTID') end
    add(entry, slot)
  end

  repeat
    local few = math.min(span, 100)
    local left = ordered and redis.call('XPENDING', stream, group, from, '+', few)
      or redis.call('XPENDING', stream, group, 'IDLE', lease, from, '+', few)
    for _, pending in ipairs(left) do
      add_pending(pending[1], pending[2])
      through, from, span = pending[1], '(' .. pending[1], span - 1
      if wanted() == 0 then return {'', through, entries, table.concat(slots)} end
    end
  until #left < few

  while wanted() > 0 do
    local few = math.min(wanted(), 16)
    local read = redis.call('XREADGROUP', 'GROUP', group, me, 'COUNT', few, 'STREAMS', stream, '>')
    if not read then
      local newest = our_group()['last-delivered-id']
      return {newest, newest, entries, table.concat(slots)}
    end
    for _, entry in ipairs(read[1][2]) do
      add(entry)
      through, span = entry[1], span - 1
    end
  end
  return {'', through, entries, table.concat(slots)}
end

-- Returns how many of the entries were pending, and the oldest that still is.
function actions.ack()
  local count = 0
  for at = 6, #ARGV, 1000 do -- Lua's stack is small
    count = count + redis.call('XACK', stream, group, unpack(ARGV, at, math.min(at + 999, #ARGV)))
  end
  return {count, count > 0 and redis.call('XPENDING', stream, group)[2] or ''}
end

-- Returns whether the stream has this entry, and the oldest one that is pending.
function actions.find()
  local found = redis.call('XRANGE', stream, ARGV[6], ARGV[6])
  return {#found, redis.call('XPENDING', stream, group)[2] or ''}
end

-- Returns the `relay` field of the last entry that the group has finished with all before it.
function actions.last_finished()
  local oldest = redis.call('XPENDING', stream, group)[2]
  local last = oldest and '(' .. oldest or our_group()['last-delivered-id']
  local entry = redis.call('XREVRANGE', stream, last, '-', 'COUNT', 1)[1]
  for at = 1, entry and #entry[2] or 0, 2 do
    if entry[2][at] == 'relay' then return entry[2][at + 1] end
  end
  return ''
end

function actions.release()
  local held = redis.call('XPENDING', stream, group, '-', '+', 100000, me)
  for _, pending in ipairs(held) do
    redis.call('XCLAIM', stream, group, me, 0, pending[1], 'TIME', 1, 'JUSTID')
  end
  if not held[1] then redis.call('XGROUP', 'DELCONSUMER', stream, group, me) end
  return 1
end

function actions.has_entries()
  local unread = redis.call('XRANGE', stream, '(' .. our_group()['last-delivered-id'], '+', 'COUNT', 1)
  return #unread + #redis.call('XPENDING', stream, group, ARGV[6], '+', 1)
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
