-- ARGV: id, token, status, payload, ttl.
local r = read_own(ARGV[1])
if not r or r.token ~= ARGV[2] then return 0 end
if r.phase ~= COMPLETED then finish(r, ARGV[3], ARGV[4], ARGV[5]) end
return 1
