-- OPERATOR_MAY of core/life.py.
-- ARGV: id, token, the state that the operator saw; to resolve also a new token, status, payload and ttl.
local r = read_own(ARGV[1])
if not r or r.token ~= ARGV[2] then return 0 end
local state = r.phase == COMPLETED and 'completed' or is_unknown(r) and 'unknown'
if state ~= ARGV[3] or (ARGV[4] and state == 'completed') then return 0 end
if ARGV[4] then
  r.token = ARGV[4]
  finish(r, ARGV[5], ARGV[6], math.max(ARGV[7], call('PTTL', r.name)))
else
  remove(r)
end
return 1
