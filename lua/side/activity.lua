-- Adds one instance's report to the fleet's activity. A report that is sent twice counts once.
--
-- KEYS[1]  The instances, with the latest to report first. A line is `<id> <report's number> <time> <status>`.
-- KEYS[2…] One bucket of each ring. A bucket is its start, a line for each limit, an empty line, and a line for
--          each key. Those lines are `<refused> <allowed> <refused in shadow> <name>`.
-- ARGV     The time in ms, or a negative number to ask Redis. What the caller takes that time to be. The instance's
--          id, the report's number, the instance's status, the lines for limits, and the lines for keys. Then each
--          bucket's start and lifetime.
-- Result   { 1 if the report is stored or 0 if the caller must correct its time, the time }

local MAX_CLOCK_ERROR = 5000
-- With these sizes, a bucket fits an allocation of 32 KiB.
local MAX_LIMIT_BYTES, MAX_KEY_BYTES, MAX_LINES = 12000, 20000, 200
local MAX_INSTANCE_BYTES = 64000
local INSTANCES_LIFETIME = '86400000'

local now, callers_now, id, number, status = tonumber(ARGV[1]), tonumber(ARGV[2]), ARGV[3], ARGV[4], ARGV[5]
if now < 0 then
  local time = redis.call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end
-- The caller chose the buckets by its own time, and the wrong ones would push good data out.
if math.abs(now - callers_now) > MAX_CLOCK_ERROR then return { 0, now } end

local function comes_first(one, other)
  if one.refused ~= other.refused then return one.refused > other.refused end
  if one.allowed ~= other.allowed then return one.allowed > other.allowed end
  return one.name < other.name
end

-- Adds up the lines of each name, and keeps those that were refused most.
local function merge(old, new, max_bytes)
  if new == '' then return old end
  local by_name, rows = {}, {}
  for refused, allowed, shadow, name in (old .. new):gmatch('(%d+) (%d+) (%d+) ([^\n]+)\n') do
    local row = by_name[name]
    if not row then
      row = { name = name, refused = 0, allowed = 0, shadow = 0 }
      by_name[name] = row
      rows[#rows + 1] = row
    end
    row.refused = row.refused + tonumber(refused)
    row.allowed = row.allowed + tonumber(allowed)
    row.shadow = row.shadow + tonumber(shadow)
  end
  table.sort(rows, comes_first)
  local lines, bytes = {}, 0
  for index = 1, math.min(#rows, MAX_LINES) do
    local row = rows[index]
    local line = string.format('%d %d %d %s\n', row.refused, row.allowed, row.shadow, row.name)
    bytes = bytes + #line
    if bytes > max_bytes then break end
    lines[index] = line
  end
  return table.concat(lines)
end

local instances = '\n' .. (redis.call('MGET', KEYS[1])[1] or '')
if instances:find('\n' .. id .. ' ' .. number .. ' ', 1, true) then return { 1, now } end
local line_at = instances:find('\n' .. id .. ' ', 1, true)
if line_at then
  local next_at = instances:find('\n', line_at + 1, true) or #instances + 1
  instances = instances:sub(1, line_at - 1) .. instances:sub(next_at)
end
local line = id .. ' ' .. number .. ' ' .. string.format('%d', now) .. ' ' .. status
redis.call('SET', KEYS[1], (line .. instances):sub(1, MAX_INSTANCE_BYTES), 'PX', INSTANCES_LIFETIME)

for index = 2, #KEYS do
  local start, lifetime = ARGV[4 + 2 * index], ARGV[5 + 2 * index]
  local stored = redis.call('MGET', KEYS[index])[1] or ''
  local limits, keys = '', ''
  local limits_end = stored:find('\n\n', 1, true)
  if limits_end and stored:sub(1, #start + 1) == start .. '\n' then
    limits = stored:sub(#start + 2, limits_end)
    keys = stored:sub(limits_end + 2)
  end
  limits = merge(limits, ARGV[6], MAX_LIMIT_BYTES)
  keys = merge(keys, ARGV[7], MAX_KEY_BYTES)
  redis.call('SET', KEYS[index], start .. '\n' .. limits .. '\n' .. keys, 'PX', lifetime)
end
return { 1, now }
