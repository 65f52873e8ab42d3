-- Reads the batch, decides each request in turn, then writes the strings that changed.

local CHARGE, FORCE, REFUND = 0, 2, 3 -- and 1, which only peeks
local KEYS, batch = KEYS, ARGV[3]

local function new_meter(algorithm)
  if algorithm == 0 then return sliding_window() end
  if algorithm == 1 then return sliding_log() end
  if algorithm == 2 then return sliding_counter() end
  if algorithm == 3 then return fixed_window() end
  return bucket(algorithm == 5)
end

-- Meters are made on demand, as Redis runs this whole text for every call. All the counters of a
-- request are open at once, so each place in it has its own.
local quotas = {}
do
  local meters, offset = {}, 1
  while offset < #ARGV[2] do
    local algorithm, place, limit, period, capacity, block
    algorithm, place, limit, period, capacity, block, offset = read(QUOTA, ARGV[2], offset)
    local meter = meters[place * 8 + algorithm] or new_meter(algorithm)
    meters[place * 8 + algorithm] = meter
    quotas[#quotas + 1] = { meter = meter, limit = limit, period = period, capacity = capacity, block = block }
  end
end

-- Each key's string, and its expiry once that has changed.
local raws, expires = call('MGET', unpack(KEYS)), {}
local rows, row_count = {}, 0

-- MGET reports a key of another type as missing. One EXISTS usually clears the whole batch.
local all_missing
local function check_missing(key)
  if all_missing == nil then
    local unseen, count = {}, 0
    for i = 1, #KEYS do
      if not raws[i] then count, unseen[count + 1] = count + 1, KEYS[i] end
    end
    all_missing = call('EXISTS', unpack(unseen)) == 0
  end
  if not all_missing and call('EXISTS', key) > 0 then error(FOREIGN, 0) end
end

-- The row for requests that are not admitted.
local function report(quota, cost, at, blocked, used)
  local capacity = quota.capacity
  local block = blocked > at and blocked - now or 0
  local function wait_for(units)
    return math.max(block, used > capacity - units and at - now + quota.meter.wait(capacity - units) or 0)
  end
  local remaining = block > 0 and 0 or math.max(capacity - used, 0)
  local reset = remaining < capacity and wait_for(remaining + 1) or 0
  local retry = cost <= capacity and capacity > 0 and wait_for(cost) or -1
  return pack(ROW, 0, remaining, reset, retry, block)
end

-- Decides the part at `offset` and those after it in its request. On the way down, `most` shrinks to
-- the number of equal requests that every part has room for; on the way back they are charged.
-- Gives that number, and the offset of the next request.
local function decide(offset, most)
  local operation, last, index, which, count, cost, mark, after = read(PART, batch, offset)
  local quota, raw = quotas[which], raws[index]
  local meter, capacity = quota.meter, quota.capacity
  if not (raw or all_missing or meter.listed) then check_missing(KEYS[index]) end
  local at, blocked, used, exists = meter.open(raw, quota, KEYS[index])

  local available, fits, changed = capacity - used, most or count, false
  if operation ~= CHARGE or available < cost or blocked > at or capacity == 0 then
    fits = 0
  elseif available < cost * fits then
    fits = (available - available % cost) / cost
  end
  if last == 0 then fits, after = decide(after, fits) end

  if fits > 0 then
    local run, delay = meter.stepwise and 1 or fits, 0
    changed = cost > 0
    for _ = 1, fits, run do
      if changed then used, mark, delay = meter.take(cost * run) end
      row_count = row_count + 1
      rows[row_count] = pack(ROW, run, capacity - used, used > 0 and at - now + meter.wait(used - 1) or 0, delay, mark)
    end
  end
  if fits < count then
    if operation == FORCE then
      used, changed = meter.take(cost), true
    elseif operation == REFUND and exists then
      used, changed = meter.refund(cost, mark), true
    elseif operation == CHARGE and quota.block > 0 and blocked <= at and cost <= capacity and capacity > 0
      and used + cost > capacity then
      blocked, changed = at + quota.block, true
    end
    row_count = row_count + 1
    rows[row_count] = report(quota, cost, at, blocked, used)
  end
  if changed then raws[index], expires[index] = meter.dump(blocked > at and blocked - at or 0) end
  return fits, after
end

-- Where the request at hand starts, in the batch and in the rows.
local start, first_row, fault = 1, 0, nil
local function decide_all()
  while start < #batch do
    first_row = row_count + 1
    local _, after = decide(start)
    start = after
  end
end

while true do
  local ok, problem = pcall(decide_all)
  if ok then break end
  problem = type(problem) == 'table' and problem.err or tostring(problem)
  if writing then return redis.error_reply(problem) end
  -- One request's key is not ours: fail that request, and go on with the next.
  row_count, rows[first_row], fault = first_row, pack(ROW, -1, 0, 0, 0, 0), problem
  repeat
    local _, last, _, _, _, _, _, after = read(PART, batch, start)
    start = after
  until last == 1
end

for index = 1, #KEYS do
  if expires[index] then call('SET', KEYS[index], raws[index], 'PX', expires[index]) end
end

return { table.concat(rows, '', 1, row_count), fault }
