-- Takes off the expiry that version 0.5.0 gave to a running or unknown record, and returns the record.
-- The expiry is the seventh field of its first line: see keys/transition.lua.
local function keep_unsettled(key, record)
  local before, rest = string.match(record, '^(%[1,"%a+","%x+",%d+,%d+,%d+,)[1-9]%d*()')
  if before then
    record = before .. '0' .. string.sub(record, rest)
    redis.call('PERSIST', key)  -- a full Redis allows this, and then lets the script go on
    redis.call('SET', key, record)
  end
  return record
end
