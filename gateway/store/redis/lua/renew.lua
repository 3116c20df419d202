-- ARGV: id, token.
local r = read_own(ARGV[1])
if not r or r.token ~= ARGV[2] or r.phase == COMPLETED then return 0 end
return move(r, RUNNING, now() + r.lease) and 1 or redis.error_reply('ERR the lease could not be written')
