-- ARGV: id, token; to withdraw a takeover, for how long to refuse it, or else ''; the response's status, or 0.
if ARGV[3] ~= '' then call('SET', FIRST .. ':x' .. ARGV[2], '', 'PX', ARGV[3]) end
local r = owned()
if not r then return 0 end
if ARGV[4] and ARGV[4] ~= '0' then r.status = tonumber(ARGV[4]) end
return move(r, LAPSED, now()) and 1 or redis.error_reply('ERR the state could not be written')
