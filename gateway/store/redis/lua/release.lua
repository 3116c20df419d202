-- ARGV: id, token, and for how long to refuse that token's claim (0: not at all).
if ARGV[3] ~= '0' then call('SET', FIRST .. ':x' .. ARGV[2], '', 'PX', ARGV[3]) end
local r = read_own(ARGV[1])
if not r or r.token ~= ARGV[2] or r.phase == COMPLETED then return 0 end
remove(r)
return 1
