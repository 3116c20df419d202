-- For one bucket. Returns {unknown records, age of the oldest}.
-- Bounded, so that Redis is never held up: what is left over waits for the next sweep.
for _, running in ipairs({running_set(2), running_set(1)}) do
  for _, name in ipairs(call('ZRANGEBYSCORE', running, '-inf', now(), 'LIMIT', 0, 200)) do
    local readable, r = pcall(read, name)
    local listed_here = readable and r and r.phase == RUNNING and running_set(r.version) == running
    if listed_here then is_unknown(r) else call('ZREM', running, name) end
  end
end

-- If the clock has stepped back, the latest deadlines are too far ahead.
for _, set in ipairs({running_set(2), lapsed_set()}) do
  for _, name in ipairs(call('ZREVRANGEBYSCORE', set, '+inf', '(' .. now(), 'LIMIT', 0, 32)) do
    local readable, r = pcall(read, name)
    if readable and r then is_unknown(r) else call('ZREM', set, name) end
  end
end

-- Expired records leave their names behind. The oldest go first; the sample finds shorter unknown_ttls.
local lapsed = lapsed_set()
if call('EXISTS', lapsed) == 0 then return {0, 0} end
for _, names in ipairs({call('ZRANGE', lapsed, 0, 31), call('ZRANDMEMBER', lapsed, 32)}) do
  for _, name in ipairs(names) do
    if call('GETRANGE', name, 1, 1) ~= string.char(LAPSED) then call('ZREM', lapsed, name) end
  end
end

local count = call('ZCOUNT', lapsed, '-inf', now())
return {count, count > 0 and now() - call('ZRANGE', lapsed, 0, 0, 'WITHSCORES')[2] or 0}
