-- Sets one field of the overrides, and stamps it with the time. After a loss of data, the later stamp wins.
--
-- KEYS[1]  The hash.
-- ARGV     The time, or a negative number to ask Redis. The stamp that the caller last saw in the field, or 0. The new
--          version of the hash, the field, and its value as a JSON object.

local now, known_stamp, version, field, value = tonumber(ARGV[1]), tonumber(ARGV[2]), ARGV[3], ARGV[4], ARGV[5]
if now < 0 then
  local time = redis.call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end
local stored = redis.call('HGET', KEYS[1], field) or ''
local stamp = math.max(now, known_stamp + 1, (stored:match('^{"at_ms":(%d+)') or 0) + 1)
local stamped = string.format('{"at_ms":%d,', stamp) .. value:sub(2)
redis.call('HSET', KEYS[1], field, stamped, 'version', version)
