-- Makes sure that one instance at a time announces a threshold, and that none does once it has been announced.
--
-- KEYS[1]  The event's claim: 'done', or its owner, a space, and when the claim ends.
-- KEYS[2]  The outbox, in which other instances find the events whose owners may have died. Each event is a line end,
--          its id, a space, and its JSON. When that is full, only an event's owner retries it.
-- ARGV     The time, or a negative number to ask Redis. The caller's id, the event's id and its JSON. For how many ms
--          to claim the event, or 0 to mark it as done. For how many ms to remember it.
-- Result   0 if it is done, 1 if the caller has the claim, and 2 if another instance has.

local MAX_BYTES = 65536
local OUTBOX_LIFETIME = '604800000'

local now, caller, id, event = tonumber(ARGV[1]), ARGV[2], ARGV[3], ARGV[4]
local claim_time, lifetime = tonumber(ARGV[5]), ARGV[6]
local values = redis.call('MGET', KEYS[1], KEYS[2])
local claim, outbox = values[1] or '', values[2] or ''
local line_at = outbox:find('\n' .. id .. ' ', 1, true)

if claim == 'done' or claim_time == 0 then
  if claim ~= 'done' then redis.call('SET', KEYS[1], 'done', 'PX', lifetime) end
  if line_at then
    local rest = outbox:sub(1, line_at - 1) .. outbox:sub(outbox:find('\n', line_at + 1, true) or #outbox + 1)
    if rest == '' then redis.call('DEL', KEYS[2]) else redis.call('SET', KEYS[2], rest, 'PX', OUTBOX_LIFETIME) end
  end
  return 0
end

if now < 0 then
  local time = redis.call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end
local owner, ends = claim:match('^(%S+) (%d+)$')
if owner and owner ~= caller and now < tonumber(ends) then return 2 end

redis.call('SET', KEYS[1], string.format('%s %d', caller, now + claim_time), 'PX', lifetime)
if not line_at and #outbox < MAX_BYTES then
  redis.call('SET', KEYS[2], outbox .. '\n' .. id .. ' ' .. event, 'PX', OUTBOX_LIFETIME)
end
return 1
