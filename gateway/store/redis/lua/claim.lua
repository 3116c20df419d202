-- `read` and `claim` of store/contract.py.
-- ARGV: the searches. For a claim, the new record without its deadline. If it expects records, their revisions, and the
-- ids of those that it replaces.
-- Returns 1 if it is granted; or {now, an entry for each record}; or from claim_usual.lua a completed record alone.
-- No allow-oom flag: on a full Redis this still reads, and fails at its first write.
local INLINE, MOST_READ, NO_ID_SCHEME, TOP = 65536, 32, string.rep('\0', 8), string.rep('\255', 41)
local found, names = {}, {}

local function add(r)
  if r and not names[r.name] then found[#found + 1], names[r.name] = lapse_if_due(r), true end
end

-- Adds up to `most` records of a range of a set, and drops the members that have gone.
local function add_range(set, from, to, most)
  repeat
    local members = call('ZRANGEBYLEX', set, from, to, 'LIMIT', 0, most)
    for _, member in ipairs(members) do
      local r = read(name_of(FIRST, string.sub(member, -16)))
      if not r then
        redis.pcall('ZREM', set, member)
      elseif r.phase ~= RELEASED then
        add(r)
        most = most - 1
      end
      from = '(' .. member
    end
  until #members == 0 or most == 0
end

local first, set = read(FIRST), set_of(FIRST)
if first and first.version < FORMAT then add(first) end
for at = 1, #ARGV[1], 41 do
  local version, id, fingerprint, id_scheme = struct.unpack('>Bc16c16c8', ARGV[1], at)
  local endpoint = endpoint_of({version = version, fingerprint = fingerprint})
  if first and first.phase ~= PLACEHOLDER then
    local in_its_id_scheme = id_scheme ~= NO_ID_SCHEME and first.id_scheme == id_scheme
    if first.id == id or (endpoint_of(first) == endpoint and not in_its_id_scheme) then add(first) end
  end
  add(read(name_of(FIRST, id)))
  if call('EXISTS', set) > 0 then  -- two ranges, so as not to walk its own id scheme
    add_range(set, '[' .. endpoint, '(' .. endpoint .. id_scheme, MOST_READ + 1)
    local past_its_own = id_scheme .. (id_scheme ~= NO_ID_SCHEME and TOP or '')
    add_range(set, '[' .. endpoint .. past_its_own, '[' .. endpoint .. TOP, MOST_READ + 1)
  end
end
if call('EXISTS', FIRST .. ':others') > 0 then
  add_range(set, '-', '(' .. AFTER_OLDER, 1)
  -- 0.3.0 reads FIRST on its way to any record, so it could not finish these once that had the new format.
  if not first or first.version < FORMAT then
    for _, name in ipairs(call('ZRANGE', BUCKET .. ':running3', 0, -1)) do
      if string.sub(name, 1, #FIRST) == FIRST then add(read(name)) end
    end
  end
end

local revisions = {}
for place, r in ipairs(found) do revisions[place] = ARGV[3] and revision(r) or '?' end
local new = ARGV[2] and parse(FIRST, ARGV[2])
if not new or table.concat(revisions) ~= (ARGV[3] or '') or call('EXISTS', FIRST .. ':x' .. new.token) > 0 then
  local reply = {now()}
  for place, r in ipairs(found) do reply[place + 1] = entry(r, #found == 1 and INLINE or 0) end
  return reply
end

for at = 1, #(ARGV[4] or ''), 16 do
  local replaced = with_id(string.sub(ARGV[4], at, at + 15))
  if replaced then remove(replaced) end
end
first = read(FIRST)
if first then new.name = name_of(FIRST, new.id) end
new.created, new.deadline = new.created > 0 and new.created or now(), now() + new.lease
local ttl = new.lease + new.unknown_ttl + SLACK
call('SET', new.name, header(new) .. string.sub(ARGV[2], HEADER_SIZE + 1), 'PX', ttl)
if first and first.phase ~= PLACEHOLDER then
  index(first, nil)
  first.name = name_of(FIRST, first.id)
  call('RENAME', FIRST, first.name)
  call('SET', FIRST, string.char(FORMAT, PLACEHOLDER) .. string.rep('\0', HEADER_SIZE - 2))
  index(first, call('PTTL', first.name))
end
index(new, ttl)
return 1
