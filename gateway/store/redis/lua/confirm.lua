-- ARGV: the id in hex, token. Writes a claim's record as it is, for a WAIT to follow.
for _, name in ipairs({FIRST, FIRST .. ':' .. ARGV[1]}) do
  if call('GETRANGE', name, '42', '53') == ARGV[2] then
    call('SETRANGE', name, '0', string.char(FORMAT))
    return 1
  end
end
return 0
