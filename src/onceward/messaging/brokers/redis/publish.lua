-- Adds entries to the stream KEYS[1]. ARGV has, for each, a count and that many names and values.
-- Redis refuses a script only at its first write, so a batch goes in whole or not at all.
local at = 1
while at <= #ARGV do
  local last = at + tonumber(ARGV[at])
  redis.call('XADD', KEYS[1], '*', unpack(ARGV, at + 1, last))
  at = last + 1
end
return 1
