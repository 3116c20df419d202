-- The two claims that nearly all are. They come before the helpers, because defining those costs as much as a replay.
if ARGV[2] and (ARGV[3] or '') == '' then
  local record = ARGV[2]
  local found = call('GETRANGE', FIRST, '0', '65535')
  -- A replay: it is completed, has the claim's id and fingerprint, and is small enough to have been read whole.
  if not ARGV[3] and #found >= HEADER_SIZE and #found < 65536 and
    string.sub(found, 1, 34) == '\4\3' .. string.sub(record, 3, 34) then
    return found
  end
  -- A new key.
  if found == '' and
    call('EXISTS', FIRST, FIRST .. ':callers', FIRST .. ':others', FIRST .. ':x' .. string.sub(record, 43, 54)) == 0 then
    local time = call('TIME')
    local now = time[1] * 1000 + math.floor(time[2] / 1000)
    local unknown_ttl, lease = struct.unpack('>dI', record, 71)
    record = string.sub(record, 1, 54) .. struct.pack('>dd', now, now + lease) .. string.sub(record, 71)
    call('SET', FIRST, record, 'PX', string.format('%d', lease + unknown_ttl + SLACK))
    call('ZADD', string.sub(FIRST, 1, -31) .. ':running4', string.format('%d', now + lease), FIRST)
    return 1
  end
end
