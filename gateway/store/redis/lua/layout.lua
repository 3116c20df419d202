-- The start of every script. The states are those of core/life.py.
--
-- Nearly every key has one record, which is then its only Redis key:
--   FIRST               that record. Once the key has two, a placeholder that outlives them, at which 0.3.0 refuses the key.
--   FIRST:<id>          each of those records
--   FIRST:callers       a sorted set of them, as <endpoint><id scheme><id>
--   FIRST:others        beside that set, while it may hold older formats. In format 1, this is the set itself.
--   FIRST:x<token>      refuses a claim that has been withdrawn
--   BUCKET:running4     names of RUNNING records, scored by deadline
--   BUCKET:lapsed4      names of LAPSED records, likewise
--   BUCKET:beat         a counter, in one bucket of each primary
-- All of them share the hash tag of BUCKET, which is one of 256.
--
-- Older formats have running and lapsed sets of their own, since an older gateway drops the names that it can't read.
--
-- A record is one string: HEADER, then its description, then its response.
local HEADER, HEADER_SIZE = '>BBc16c16c8c12dddIHH', 86
local FORMAT = 4
local RUNNING, LAPSED, COMPLETED, RELEASED, PLACEHOLDER = 1, 2, 3, 5, 6
-- A RUNNING record outlasts unknown_ttl by this much, so that it can't expire during an outage.
local SLACK = 86400000

local FIRST = KEYS[1]
local call = redis.call
