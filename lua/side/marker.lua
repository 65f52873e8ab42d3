-- Checks the marker by which instances notice that Redis has lost data.
--
-- KEYS[1]  The marker, as `epoch:number`. Epochs have a fixed number of digits, so they compare as text.
-- ARGV     The epoch and the number that the caller last saw, or '' and 0. Then a later epoch to use if data was lost,
--          and 1 to raise the number or 0 to leave it.
-- Result   The marker afterwards. Its epoch is later than the caller's if, and only if, data was lost.

local known_epoch, known_number, new_epoch, raise = ARGV[1], tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4])
local stored = redis.call('MGET', KEYS[1])[1] or ''
local epoch, digits = stored:match('^(%d+):(%d+)$')
local number = tonumber(digits or 0)
if not epoch or epoch < known_epoch or epoch == known_epoch and number < known_number then
  epoch = new_epoch
  number = 0
end
local marker = string.format('%s:%d', epoch, number + raise)
if marker ~= stored then redis.call('SET', KEYS[1], marker) end
return marker
