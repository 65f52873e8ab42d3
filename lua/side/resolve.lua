-- Finds out whether a call ran, after its reply was lost.
--
-- KEYS[1]  The call's receipt, which holds a call's number, a time, and then its rows. See `prelude.lua`.
-- ARGV     The call's number, and a receipt's lifetime in ms.
-- Result   The call's rows, or an empty string if it changed nothing. From then on it can no longer run.

local number = tonumber(ARGV[1])
local receipt = redis.call('MGET', KEYS[1])[1]
if receipt and #receipt >= 8 then
  local stored_number = struct.unpack('<d', receipt)
  if stored_number == number then return receipt:sub(17) end
  -- Only a late copy of this very script finds a higher number, and nobody waits for its result.
  if stored_number > number then return '' end
end
-- The call may still be on its way. A receipt without rows makes it void.
redis.call('SET', KEYS[1], struct.pack('<d', number), 'PX', ARGV[2])
return ''
