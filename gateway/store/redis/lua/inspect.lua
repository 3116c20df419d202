-- ARGV: 'load' and an id; 'find'; or 'one' for the record named FIRST.
-- Returns {now, {record, time to live}...}. Only 'load' includes the response.
local found = {}
if ARGV[1] == 'load' then
  found[1] = read_own(ARGV[2])
else
  found[1] = read(FIRST)
end
if ARGV[1] == 'find' then
  local seen = {}
  for _, member in ipairs(call('ZRANGE', callers_set(FIRST), 0, -1)) do
    local id = string.sub(member, -16)
    if not seen[id] then found[#found + 1] = read(FIRST .. ':' .. hex(id)) end
    seen[id] = true
  end
end

local reply = {now()}
for _, r in ipairs(found) do
  is_unknown(r)
  local last = ARGV[1] == 'load' and -1 or HEADER_SIZE + r.meta_size - 1
  reply[#reply + 1] = {call('GETRANGE', r.name, 0, last), call('PTTL', r.name)}
end
return reply
