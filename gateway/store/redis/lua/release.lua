-- ARGV: id, token; to withdraw a claim, also for how long to refuse it.
if ARGV[3] then call('SET', FIRST .. ':x' .. ARGV[2], '', 'PX', ARGV[3]) end
local r = owned()
if not r then return 0 end
remove(r)
return 1
