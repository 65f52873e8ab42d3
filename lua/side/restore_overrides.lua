-- Puts back fields of the overrides that Redis has lost. Another instance may have put a field back already, and an
-- operator may have changed it since, so a field is only set if it is missing or has an earlier stamp.
--
-- KEYS[1]  The hash.
-- ARGV     The new version of the hash, and then each field with its value.

local function stamp(value)
  return tonumber(value:match('^{"at_ms":(%d+)') or '')
end

local has_changed = false
for index = 2, #ARGV, 2 do
  local field, value = ARGV[index], ARGV[index + 1]
  local stored = redis.call('HGET', KEYS[1], field)
  if not stored or (stamp(stored) or math.huge) < (stamp(value) or 0) then
    redis.call('HSET', KEYS[1], field, value)
    has_changed = true
  end
end
if has_changed then redis.call('HSET', KEYS[1], 'version', ARGV[1]) end
