-- Reads the batch, decides each request in turn, then writes what changed.

local CHARGE, FORCE, REFUND = 0, 2, 3 -- and 1, which only peeks
local KEYS = KEYS

local function build(algorithm)
  if algorithm == 0 then return sliding_window() end
  if algorithm == 1 then return sliding_log() end
  if algorithm == 2 then return sliding_counter() end
  if algorithm == 3 then return fixed_window() end
  return bucket(algorithm == 5)
end

local quotas = {}
do
  local offset = 1
  while offset < #ARGV[2] do
    local algorithm, limit, period, capacity, block
    algorithm, limit, period, capacity, block, offset = read(QUOTA, ARGV[2], offset)
    local quota = build(algorithm)
    quota.limit, quota.period, quota.capacity, quota.block = limit, period, capacity, block
    quotas[#quotas + 1] = quota
  end
end

local raws = call('MGET', unpack(KEYS))

-- MGET reports a key of another type as missing. One EXISTS usually clears the whole batch.
local all_missing
local function is_missing(key)
  if all_missing == nil then
    local unseen = {}
    for i = 1, #KEYS do
      if not raws[i] then unseen[#unseen + 1] = KEYS[i] end
    end
    all_missing = call('EXISTS', unpack(unseen)) == 0
  end
  return all_missing or call('EXISTS', key) == 0
end

local states = {}
local function load(index, quota)
  local raw, key = raws[index], KEYS[index]
  if not raw and not quota.listed then assert(is_missing(key), FOREIGN) end
  local s = quota.load(raw, quota.period, key)
  states[index] = s
  return s
end

-- The parts of the request at hand. The tables are reused, to spare the garbage collector.
local part_key, part_quota, part_cost = {}, {}, {}

-- Admits as many of `count` equal requests as every limit has room for, and denies the rest.
local function charge(parts, count)
  local fits, stepwise = count, false
  for i = 1, parts do
    local index, quota = part_key[i], part_quota[i]
    fits = room(states[index] or load(index, quota), quota, part_cost[i], fits)
    stepwise = stepwise or quota.stepwise
  end
  local run = (stepwise or fits == 0) and 1 or fits
  for _ = 1, fits, run do
    for i = 1, parts do admit(states[part_key[i]], part_quota[i], part_cost[i], run) end
  end
  if fits < count then
    for i = 1, parts do deny(states[part_key[i]], part_quota[i], part_cost[i]) end
  end
end

local function adjust(parts, operation, mark)
  for i = 1, parts do
    local index, quota, units = part_key[i], part_quota[i], part_cost[i]
    local s = states[index] or load(index, quota)
    if operation == FORCE then
      quota.take(s, quota, units)
      s.changed = quota
    elseif operation == REFUND and (s.changed or raws[index] or quota.listed and s.source) then
      quota.refund(s, quota, units, mark)
      s.changed = quota
    end
    peek(s, quota, units)
  end
end

local fault
do
  local batch, offset, parts, pcall = ARGV[3], 1, 0, pcall
  while offset < #batch do
    local operation, last, index, quota, count, cost, mark
    operation, last, index, quota, count, cost, mark, offset = read(PART, batch, offset)
    parts = parts + 1
    part_key[parts], part_quota[parts], part_cost[parts] = index, quotas[quota], cost
    if last == 1 then
      local before, ok, problem = row_count
      if operation == CHARGE then
        ok, problem = pcall(charge, parts, count)
      else
        ok, problem = pcall(adjust, parts, operation, mark)
      end
      if not ok then
        row_count, fault = before + 1, type(problem) == 'table' and problem.err or tostring(problem)
        rows[row_count] = pack(ROW, -1, 0, 0, 0, 0)
      end
      parts = 0
    end
  end
end

local expiries = {} -- formatting is slow, and most keys of a batch share an expiry
for index = 1, #KEYS do
  local s = states[index]
  local quota = s and s.changed
  if quota then
    local expiry = idle_in(s, quota) + 1000
    if expiry < least_expiry then expiry = least_expiry end
    local text = expiries[expiry]
    if not text then
      text = format('%d', expiry)
      expiries[expiry] = text
    end
    quota.save(s, KEYS[index], text, s.blocked > s.at and s.blocked - s.at or 0)
  end
end

return { table.concat(rows, '', 1, row_count), fault }
