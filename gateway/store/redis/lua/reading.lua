-- Reading a record.

local BUCKET = string.match(FIRST, '^.*}')

local clock
local function now()
  if not clock then
    local time = call('TIME')
    clock = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  return clock
end

local function name_of(first, id)
  return first .. ':' .. string.format(string.rep('%02x', 16), string.byte(id, 1, 16))
end

local function parse(name, data)
  local version = string.byte(data)
  if #data < HEADER_SIZE or version < 1 or version > FORMAT then
    error({err = 'UNREADABLE a record is damaged, or from a newer Oncegate'})
  end
  local _, phase, id, fingerprint, id_scheme, token, created, deadline, unknown_ttl, lease, status, meta_size =
    struct.unpack(HEADER, data)
  return {
    name = name, version = version, phase = phase, id = id, fingerprint = fingerprint, id_scheme = id_scheme, token = token,
    created = created, deadline = deadline, unknown_ttl = unknown_ttl, lease = lease, status = status,
    meta_size = meta_size,
  }
end

local function header(r)
  return struct.pack(HEADER, r.version, r.phase, r.id, r.fingerprint, r.id_scheme, r.token, r.created, r.deadline,
    r.unknown_ttl, r.lease, r.status, r.meta_size)
end

local function read(name)
  local data = call('GETRANGE', name, 0, HEADER_SIZE - 1)
  if data ~= '' or call('EXISTS', name) > 0 then return parse(name, data) end
  return nil
end

local function with_id(id)
  local first = read(FIRST)
  if first and first.id == id then return first end
  return read(name_of(FIRST, id))
end

local function meta_of(r)
  return call('GETRANGE', r.name, HEADER_SIZE, HEADER_SIZE + r.meta_size - 1)
end

local function state_of(r)
  if r.phase == COMPLETED then return 'completed' elseif r.phase == RELEASED then return 'released' end
  return r.phase == LAPSED and r.deadline <= now() and 'unknown' or 'in_flight'
end

-- `Record.revision` of core/records.py.
local function revision(r)
  local state = state_of(r)
  return r.id .. r.token .. string.format('%s %d ', state, state == 'in_flight' and 0 or r.deadline) .. meta_of(r)
end

-- What `_record` in store.py reads. The response comes too, if it has at most `largest` bytes.
local function entry(r, largest)
  local start = HEADER_SIZE + r.meta_size
  local whole = largest > 0 and call('STRLEN', r.name) - start <= largest
  return {call('GETRANGE', r.name, 0, whole and -1 or start - 1), call('PEXPIRETIME', r.name)}
end

-- The set that lists a record while it is RUNNING or LAPSED.
local function index_of(r)
  if r.phase == RUNNING then return BUCKET .. ({':running', ':running2', ':running3', ':running4'})[r.version] end
  if r.phase == LAPSED then return BUCKET .. ({':lapsed', ':lapsed', ':lapsed3', ':lapsed4'})[r.version] end
end

-- The set of a key's records, apart from the one named `first`.
local function set_of(first)
  return first .. (call('TYPE', first .. ':others').ok == 'zset' and ':others' or ':callers')
end

-- As that set has it. Format 4 comes after all the older ones.
local AFTER_OLDER = string.rep('\255', 8)
local function endpoint_of(r)
  if r.version == FORMAT then return AFTER_OLDER .. string.sub(r.fingerprint, 1, 8) end
  return r.version == 1 and r.fingerprint or string.sub(r.fingerprint, 1, 8) .. '\0\0\0\0\0\0\0\0'
end
