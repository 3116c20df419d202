-- ARGV: id, token, the state that the operator saw, the new description, the new response.
local r = read_own(ARGV[1])
if not r or r.token ~= ARGV[2] then return 0 end
if (r.phase == COMPLETED and 'completed' or is_unknown(r) and 'unknown') ~= ARGV[3] then return 0 end
r.meta_size = #ARGV[4]
call('SET', r.name, header(r) .. ARGV[4] .. ARGV[5], 'KEEPTTL')
return 1
