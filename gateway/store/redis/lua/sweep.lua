-- For one bucket. Returns {unknown records, age of the oldest}.
-- Bounded, so that Redis is never held up: what is left over waits for the next sweep.
local count, age = 0, 0

local function look_at(set, names)
  for _, name in ipairs(names) do
    local readable, r = pcall(read, name)
    if readable and r and index_of(r) == set then lapse_if_due(r) else call('ZREM', set, name) end
  end
end

local function sweep(set, lapsed)
  if call('EXISTS', set) == 0 then return end
  -- If the clock has stepped back, the latest deadlines are too far ahead.
  look_at(set, call('ZREVRANGEBYSCORE', set, '+inf', '(' .. now(), 'LIMIT', 0, 32))
  if not lapsed then return look_at(set, call('ZRANGEBYSCORE', set, '-inf', now(), 'LIMIT', 0, 200)) end
  -- Expired records leave their names behind. The oldest go first; the sample finds shorter unknown_ttls.
  look_at(set, call('ZRANGE', set, 0, 31))
  look_at(set, call('ZRANDMEMBER', set, 32))
  local unknown = call('ZCOUNT', set, '-inf', now())
  if unknown > 0 then count, age = count + unknown, math.max(age, now() - call('ZRANGE', set, 0, 0, 'WITHSCORES')[2]) end
end

for _, set in ipairs({':running4', ':running3', ':running2', ':running'}) do sweep(BUCKET .. set) end
for _, set in ipairs({':lapsed4', ':lapsed3', ':lapsed'}) do sweep(BUCKET .. set, true) end
return {count, age}
