-- FIRST is a counter, by which a gateway sees that Redis has gone back in time.
local count = call('INCR', FIRST)
call('EXPIRE', FIRST, 30 * 86400)
return count
