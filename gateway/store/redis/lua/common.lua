-- Shared by every script. The states are those of core/life.py.
--
-- Nearly every key has one record, which is then its only Redis key:
--   FIRST               a record
--   FIRST:<id>          another caller's record of the same key
--   FIRST:callers       those others, as <guard><rule><id> in a sorted set: the caller guard
--   FIRST:others        beside that set, a string: 'old' if the set may hold records of format 1
--   FIRST:x<token>      the mark of a withdrawn claim
--   BUCKET:running2     names of RUNNING records, scored by deadline
--   BUCKET:lapsed       names of LAPSED records, likewise
--   BUCKET:beat         a counter, in one bucket of each primary
-- All of them share the hash tag of BUCKET, which is one of 256.
--
-- Format 1 kept the set at FIRST:others. A gateway of that format fails on the string, and so answers 503 to a key
-- with a record that it would not have looked at. Its RUNNING records are in BUCKET:running, from which its sweep
-- removes every name that it can't read.
--
-- A record is one string: HEADER, then its description, then its response.
local HEADER, HEADER_SIZE = '>BBc16c16c8c12dddIHH', 86
local RUNNING, LAPSED, COMPLETED = 1, 2, 3
-- A RUNNING record outlasts unknown_ttl by this much, so that it can't expire during an outage.
local SLACK = 86400000

local FIRST = KEYS[1]
local call = redis.call

local clock
local function now()
  if not clock then
    local time = call('TIME')
    clock = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  return clock
end

local function running_set(version)
  return version == 1 and string.sub(KEYS[2], 1, -2) or KEYS[2]
end

local function lapsed_set()
  return string.sub(KEYS[2], 1, -9) .. 'lapsed'
end

local function hex(bytes)
  return string.format(string.rep('%02x', #bytes), string.byte(bytes, 1, -1))
end

local function parse(name, data)
  local version = string.byte(data)
  if #data < HEADER_SIZE or (version ~= 2 and version ~= 1) then
    error({err = 'UNREADABLE a record is damaged, or from a newer Oncegate'})
  end
  local _, phase, id, fingerprint, rule, token, created, deadline, unknown_ttl, lease, status, meta_size =
    struct.unpack(HEADER, data)
  return {
    name = name, version = version, phase = phase, id = id, fingerprint = fingerprint, rule = rule, token = token,
    created = created, deadline = deadline, unknown_ttl = unknown_ttl, lease = lease, status = status,
    meta_size = meta_size,
  }
end

local function header(r)
  return struct.pack(HEADER, r.version, r.phase, r.id, r.fingerprint, r.rule, r.token, r.created, r.deadline,
    r.unknown_ttl, r.lease, r.status, r.meta_size)
end

local function read(name)
  local data = call('GETRANGE', name, 0, HEADER_SIZE - 1)
  if data ~= '' or call('EXISTS', name) > 0 then return parse(name, data) end
  return nil
end

local function read_own(id)
  local first = read(FIRST)
  if first and first.id == id then return first, first end
  return read(FIRST .. ':' .. hex(id)), first
end

-- The set of the other callers' records of the key whose first record is named `first`.
local function callers_set(first)
  return first .. (call('TYPE', first .. ':others').ok == 'zset' and ':others' or ':callers')
end

-- What is equal for records that keep other callers out: GUARD_SIZE of core/life.py.
local function guard_of(r)
  return r.version == 1 and r.fingerprint or string.sub(r.fingerprint, 1, 8) .. '\0\0\0\0\0\0\0\0'
end
