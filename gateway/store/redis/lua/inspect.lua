-- ARGV: 'load' and an id; 'find'; or 'one' for the record named FIRST.
-- Returns {now, an entry or the name of a record that can't be read...}. Only 'load' includes the response.
local reply = {now()}

local function add(r)
  if r and r.phase ~= PLACEHOLDER then reply[#reply + 1] = entry(lapse_if_due(r), ARGV[1] == 'load' and math.huge or 0) end
end

local function add_named(name)
  local readable, r = pcall(read, name)
  if readable then add(r) else reply[#reply + 1] = name end
end

if ARGV[1] == 'load' then add(with_id(ARGV[2])) else add_named(FIRST) end
if ARGV[1] == 'find' then
  local added = {}
  for _, member in ipairs(call('ZRANGE', set_of(FIRST), 0, -1)) do
    local name = name_of(FIRST, string.sub(member, -16))
    if not added[name] then add_named(name) end
    added[name] = true
  end
end
return reply
