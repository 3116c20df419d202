-- ARGV: id, token.
local r = read_own(ARGV[1])
if not r or r.token ~= ARGV[2] or r.phase == COMPLETED then return 0 end
return move(r, LAPSED, now()) and 1 or redis.error_reply('ERR the state could not be written')
