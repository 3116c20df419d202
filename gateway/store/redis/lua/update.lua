-- ARGV: id, token, an update of four or seven arguments; and to withdraw a claim, for how long to refuse it.
if ARGV[10] then call('SET', FIRST .. ':x' .. ARGV[2], '', 'PX', ARGV[10]) end
local r = with_id(ARGV[1])
if not r or r.token ~= ARGV[2] then return 0 end
if index_of(r) then return change(r) end
return ARGV[3] == 'complete' and 1 or 0
