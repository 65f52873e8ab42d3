-- Reads the log of recent unblocks and resets, and can add to it.
--
-- KEYS[1]  The log. Each line is a time in ms, a space and an entry. The newest line is first, and the last may be cut.
-- ARGV     The time, or a negative number to ask Redis. The newest line that the caller has read, or ''. An entry to
--          add, or ''.
-- Result   { the time, the lines that were added since the caller's line and before this call }

local MAX_BYTES = 16384
local LIFETIME = '86400000'

local now, known_line, entry = tonumber(ARGV[1]), ARGV[2], ARGV[3]
local log = redis.call('MGET', KEYS[1])[1] or ''
local known_at = known_line ~= '' and log:find(known_line, 1, true)
local news = known_at and log:sub(1, known_at - 1) or log
if news == '' and entry == '' then return { 0, '' } end

if now < 0 then
  local time = redis.call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end
if entry ~= '' then
  local line = string.format('%d %s\n', now, entry)
  redis.call('SET', KEYS[1], (line .. log):sub(1, MAX_BYTES), 'PX', LIFETIME)
end
return { now, news }
