-- ARGV: id, the revision that was seen, an update.
local r = with_id(ARGV[1])
if not r or state_of(lapse_if_due(r)) == 'in_flight' or revision(r) ~= ARGV[2] then return 0 end
return change(r)
