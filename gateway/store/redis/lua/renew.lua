-- ARGV: id, token.
local r = owned()
if not r then return 0 end
return move(r, RUNNING, now() + r.lease) and 1 or redis.error_reply('ERR the lease could not be written')
