-- Changing a record.

-- Keeps a key's set, and what belongs with it, alive as long as its records are. It drops members that have gone.
local function prune_set(first, version, ttl)
  local set = set_of(first)
  -- Of a large set only a sample, which still drops members faster than they come.
  local small = call('ZCARD', set) <= 16
  local longest = small and 0 or math.max(ttl, call('PTTL', set))
  for _, member in ipairs(call('ZRANDMEMBER', set, small and 16 or 3)) do
    local left = call('PTTL', name_of(first, string.sub(member, -16)))
    if left == -2 then call('ZREM', set, member) end
    longest = math.max(longest, left)
  end
  call('PEXPIRE', set, longest + 1000)
  if version < FORMAT then call('PEXPIRE', first .. ':others', longest + 1000) end
  if string.byte(call('GETRANGE', first, 1, 1)) == PLACEHOLDER then call('PEXPIRE', first, longest + 1000) end
end

-- Enters a record in its sets or, with no `ttl`, takes it out of them.
local function index(r, ttl)
  local unfinished, first = index_of(r), string.match(r.name, '^.*}%x+')
  if unfinished then
    if ttl then call('ZADD', unfinished, r.deadline, r.name) else call('ZREM', unfinished, r.name) end
  end
  if r.name ~= first then
    local set, member = set_of(first), endpoint_of(r) .. r.id_scheme .. r.id
    if ttl then call('ZADD', set, 0, member) else call('ZREM', set, member) end
    local flag = ttl and r.version < FORMAT and call('TYPE', first .. ':others').ok
    if flag == 'none' or flag == 'hash' then call('HSET', first .. ':others', 'older', 1) end
    prune_set(first, r.version, ttl or 0)
  end
end

local function remove(r)
  call('DEL', r.name)
  index(r, nil)
end

-- Makes a record RUNNING or LAPSED. False if Redis is full and the script may not grow it.
local function set_deadline(r, phase, deadline)
  local before = index_of(r)
  r.phase, r.deadline = phase, deadline
  if type(redis.pcall('SETRANGE', r.name, 0, header(r))) == 'table' then return false end
  local ttl = deadline - now() + r.unknown_ttl + (phase == RUNNING and SLACK or 0)
  call('PEXPIRE', r.name, ttl)
  call('ZREM', before, r.name)
  index(r, ttl)
  return true
end

-- `has_just_lapsed` of core/life.py.
local function lapse_if_due(r)
  if index_of(r) and ((r.phase == RUNNING and r.deadline <= now()) or r.deadline > now() + 2 * r.lease) then
    set_deadline(r, LAPSED, now() + math.floor(r.lease / 2))
  end
  return r
end

-- Carries out the `Update` of core/records.py that is in ARGV from its third on. Returns 1, or an error.
local function change(r)
  local what, status, payload, ttl = ARGV[3], tonumber(ARGV[4]), ARGV[5], tonumber(ARGV[6])
  local keep_until, token, meta = tonumber(ARGV[7] or 0), ARGV[8] or '', ARGV[9] or ''
  if status > 0 or what == 'complete' then r.status = status end
  if what == 'renew' or what == 'abandon' then
    local phase, deadline = RUNNING, now() + r.lease
    if what == 'abandon' then phase, deadline = LAPSED, now() end
    return set_deadline(r, phase, deadline) and 1 or redis.error_reply('ERR the state could not be written')
  end
  ttl = what == 'erase' and call('PTTL', r.name) or math.max(ttl, keep_until - now())
  if what == 'release' and ttl <= 0 then
    remove(r)
    return 1
  end
  if meta == '' then meta = meta_of(r) end
  index(r, nil)
  if what == 'complete' then r.phase, r.deadline = COMPLETED, now() end
  if what == 'release' then r.version, r.phase, r.deadline = FORMAT, RELEASED, now() end
  r.token, r.meta_size = token ~= '' and token or r.token, #meta
  -- SET and not APPEND, which would allocate twice the size.
  call('SET', r.name, header(r) .. meta .. payload, 'PX', math.max(ttl, 1))
  index(r, ttl)
  return 1
end
