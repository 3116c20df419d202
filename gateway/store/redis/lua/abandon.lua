-- ARGV: id, token; to withdraw a takeover, also for how long to refuse it.
if ARGV[3] then call('SET', FIRST .. ':x' .. ARGV[2], '', 'PX', ARGV[3]) end
local r = owned()
if not r then return 0 end
return move(r, LAPSED, now()) and 1 or redis.error_reply('ERR the state could not be written')
