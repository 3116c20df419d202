-- The completion of a running record that is its key's only one, before the helpers are defined.
if ARGV[3] == 'complete' then
  local found = call('GETRANGE', FIRST, '0', '65620')  -- the header, and the largest description
  if #found >= HEADER_SIZE and string.sub(found, 1, 18) == '\4\1' .. ARGV[1] and string.sub(found, 43, 54) == ARGV[2] then
    local time = call('TIME')
    local before_deadline, _, ttl_and_lease, _, meta_size = struct.unpack('>c60dc12HH', found, 3)
    local start = struct.pack('>BBc60dc12HH', FORMAT, COMPLETED, before_deadline, time[1] * 1000 + math.floor(time[2] / 1000),
      ttl_and_lease, ARGV[4], meta_size)
    call('SET', FIRST, start .. string.sub(found, HEADER_SIZE + 1, HEADER_SIZE + meta_size) .. ARGV[5], 'PX', ARGV[6])
    call('ZREM', string.sub(FIRST, 1, -31) .. ':running4', FIRST)
    return 1
  end
end
