-- Removes the record named FIRST, if it can't be read.
if pcall(read, FIRST) then return 0 end
return call('DEL', FIRST)
