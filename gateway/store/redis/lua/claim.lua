-- The table VERDICTS of core/life.py.
-- ARGV: the new record without its times; flags (t: take the key, s: stated caller); the token to take over, or ''.
-- Returns a Verdict, or {verdict, the record that decided it, 1 if that lacks its response for being large}.
-- No allow-oom flag: on a full Redis this still reads, and fails at its first write.
local CLAIMED, BUSY, DONE, UNKNOWN, MISMATCH, OTHER_COMPLETED, OTHER_UNKNOWN, WITHDRAWN = 0, 1, 2, 3, 4, 5, 6, 7
local INLINE = 65536

local new, flags = parse(FIRST, ARGV[1]), ARGV[2]
local stated = string.find(flags, 's')
local others = FIRST .. ':others'

local function guard(first)
  if first and first.fingerprint == new.fingerprint and not (stated and first.rule == new.rule) then
    return first
  end
  -- Two ranges, so as not to walk the independent callers under the same rule.
  local print, top = new.fingerprint, string.rep('\255', 25)
  local ranges = {{'[' .. print, '(' .. print .. new.rule}, {'[' .. print .. new.rule .. (stated and top or ''), '[' .. print .. top}}
  for _, range in ipairs(ranges) do
    local offset = 0
    repeat
      local members = call('ZRANGEBYLEX', others, range[1], range[2], 'LIMIT', offset, 64)
      for _, member in ipairs(members) do
        local other = read(FIRST .. ':' .. hex(string.sub(member, -16)))
        if other and other.fingerprint == print then return other end
      end
      offset = offset + 64
    until #members < 64
  end
end

local function with_record(verdict, r)
  local start = HEADER_SIZE + r.meta_size
  if call('STRLEN', r.name) - start > INLINE then return {verdict, call('GETRANGE', r.name, 0, start - 1), 1} end
  return {verdict, call('GET', r.name)}
end

local mark = FIRST .. ':x' .. new.token
local own
local present = call('EXISTS', FIRST, others, mark)
if present > 0 then
  local first
  own, first = read_own(new.id)
  if present > (first and 1 or 0) and call('EXISTS', mark) > 0 then return WITHDRAWN end
  if own then
    if own.fingerprint ~= new.fingerprint then return MISMATCH end
    if own.phase == COMPLETED then return with_record(DONE, own) end
    if not is_unknown(own) then return own.token == new.token and CLAIMED or BUSY end
    if own.token ~= ARGV[3] then return with_record(UNKNOWN, own) end
    new.name = own.name
  else
    local other = guard(first)
    if other and other.phase == COMPLETED then return OTHER_COMPLETED end
    if other then return is_unknown(other) and OTHER_UNKNOWN or BUSY end
    if first then new.name = FIRST .. ':' .. hex(new.id) end
  end
end

if string.find(flags, 't') then
  new.created, new.deadline = own and own.created or now(), now() + new.lease
  local ttl = new.lease + new.unknown_ttl + SLACK
  call('SET', new.name, header(new) .. string.sub(ARGV[1], HEADER_SIZE + 1), 'PX', ttl)
  call('ZADD', RUNNING_SET, new.deadline, new.name)
  if own then unlist(own) end
  if new.name ~= FIRST then
    call('ZADD', others, 0, new.fingerprint .. new.rule .. new.id)
    tend_others(new.name, ttl)
  end
end
return CLAIMED
