-- This is appended to a script that defines apply(index), and calls that for each key.

local replies = {}
for index = 1, #ARGV do
  -- One key's error, such as a full memory, must not hide what happened to the others.
  local fine, reply = pcall(apply, index)
  if not fine then
    reply = {'error', type(reply) == 'table' and reply.err or tostring(reply)}
  end
  replies[index] = reply
end
return replies
