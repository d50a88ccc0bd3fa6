-- Adds entries to the stream KEYS[1], and returns the mark of the relay that sends them.
--
-- ARGV has the relay's token, the mark that it expects and its new one, and then, for each entry, a
-- count and that many names and values. A producer has no token.
--
-- A mark is the last position of the relay's outbox that the stream has had. It is kept as the id
-- of a group that nobody reads, so Redis forgets it whenever it forgets the stream or its last
-- entries, and never because they are trimmed. That id is past every entry, and holds none back.
local stream, relay, expected, new = KEYS[1], ARGV[1], tonumber(ARGV[2]), ARGV[3]
local group, far = 'onceward-relay-' .. relay, '9000000000000000000-'
local FORGOTTEN, UNMARKED = -2, -1

local function failed(reply) return type(reply) == 'table' and reply.err end

local function find_mark()
  local groups = redis.pcall('XINFO', 'GROUPS', stream)
  if failed(groups) then -- for lack of a stream, or of the right to look
    return (groups.err:find('no such key') or groups.err:find('WRONGTYPE')) and 0 or UNMARKED
  end
  for _, flat in ipairs(groups) do
    local info = {}
    for at = 1, #flat, 2 do info[flat[at]] = flat[at + 1] end
    if info.name == group then return tonumber(info['last-delivered-id']:match('-(%d+)')) end
  end
  return 0
end

local mark = relay == '' and UNMARKED or find_mark()
if mark ~= UNMARKED and mark < expected then return FORGOTTEN end
-- Redis refuses a script only at its first write, so a batch goes in whole or not at all.
local at = 4
while at <= #ARGV do
  local last = at + tonumber(ARGV[at])
  redis.call('XADD', stream, '*', unpack(ARGV, at + 1, last))
  at = last + 1
end
if mark == UNMARKED or new == '0' then return mark end
local reply = redis.pcall('XGROUP', mark == 0 and 'CREATE' or 'SETID', stream, group, far .. new)
return failed(reply) and UNMARKED or tonumber(new)
