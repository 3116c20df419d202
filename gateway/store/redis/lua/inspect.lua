-- ARGV: 'load' and an id; 'find'; or 'one' for the record named FIRST.
-- Returns {now, {record, time to live} or the name of one that can't be read...}. Only 'load' includes the response.
local reply = {now()}

local function add(r)
  if not r then return end
  is_unknown(r)
  local last = ARGV[1] == 'load' and -1 or HEADER_SIZE + r.meta_size - 1
  reply[#reply + 1] = {call('GETRANGE', r.name, 0, last), call('PTTL', r.name)}
end

local function add_named(name)
  local readable, r = pcall(read, name)
  if readable then add(r) else reply[#reply + 1] = name end
end

if ARGV[1] == 'load' then add(read_own(ARGV[2])) else add_named(FIRST) end
if ARGV[1] == 'find' then
  local seen = {}
  for _, member in ipairs(call('ZRANGE', callers_set(FIRST), 0, -1)) do
    local id = string.sub(member, -16)
    if not seen[id] then add_named(FIRST .. ':' .. hex(id)) end
    seen[id] = true
  end
end
return reply
