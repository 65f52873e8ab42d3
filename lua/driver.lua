-- Decides the requests that are left, each in turn, and at the end writes the strings that changed.

-- Each algorithm's meter, by the algorithm's number.
local NEW_METER = {
  [0] = sliding_window,
  [1] = sliding_log,
  [2] = sliding_counter,
  [3] = fixed_window,
  [4] = function() return bucket(false) end,
  [5] = function() return bucket(true) end,
  [6] = billing_period,
  [7] = slots,
  [8] = function() return fair(false) end,
  [9] = function() return fair(true) end,
}

local quotas = {}
local function quota_at(offset)
  if not quotas[offset] then
    local algorithm, position, limit, period, capacity, block, most, after = read(QUOTA, batch, offset)
    quotas[offset] = {
      algorithm = algorithm, position = position, limit = limit, period = period, capacity = capacity, block = block,
      most = most > 0 and most, terms = algorithm == 6 and { read(TERMS, batch, after) },
    }
  end
  return quotas[offset]
end

-- A request has all its counters open at once, so each position in it has meters of its own. They
-- are made on demand, because Redis runs this whole text for every call.
local meters = {}
local function meter_for(quota)
  local at_position = meters[quota.position] or {}
  local meter = at_position[quota.algorithm]
  if not meter then
    local new = NEW_METER[quota.algorithm] or error('the script has no algorithm ' .. quota.algorithm, 0)
    meter = new()
    meters[quota.position], at_position[quota.algorithm] = at_position, meter
  end
  return meter
end

-- The row for requests that are not admitted. `before` is given for forced ones.
local function report(meter, capacity, cost, at, blocked, used, before)
  local block = blocked > at and blocked - now or 0
  local function wait_for(units)
    return math.max(block, used > capacity - units and at - now + meter.wait(capacity - units) or 0)
  end
  local remaining = block > 0 and 0 or math.max(capacity - used, 0)
  local reset = remaining < capacity and wait_for(remaining + 1) or 0
  local retry = before or cost <= capacity and capacity > 0 and wait_for(cost) or -1
  return pack(ROW, 0, used, reset, retry, block)
end

-- Decides the part at `offset` and those after it in its request. On the way down, `most` shrinks to
-- the number of equal requests that every part has room for; on the way back they are charged.
-- Gives that number, and the offset of the next request.
local function decide(offset, most)
  local operation, last, index, which, count, cost, mark, after = read(PART, batch, offset)
  local quota, raw = quota_at(which), raws[index]
  local meter = meter_for(quota)
  if not (raw or meter.listed or all_free or call('EXISTS', KEYS[index]) == 0) then error(FOREIGN, 0) end
  local at, blocked, used, exists, ahead, capacity = meter.open(raw, quota, KEYS[index], mark)
  capacity = capacity or quota.capacity

  if quota.most and used > quota.most then used = quota.most end
  local available, fits, changed = capacity - used - (ahead or 0), most or count, false
  if operation ~= CHARGE or available < cost or blocked > at or capacity == 0 then
    fits = 0
  elseif available < cost * fits then
    fits = (available - available % cost) / cost
  end
  if fits > 0 and meter.admits then fits = meter.admits(cost, fits, available) end
  if operation == DENY then operation = CHARGE end
  if last == 0 then fits, after = decide(after, fits) end

  if fits > 0 then
    local run, delay, its_mark = meter.stepwise and 1 or fits, 0, 0
    changed = cost > 0
    for _ = 1, fits, run do
      if changed then used, its_mark, delay = meter.take(cost * run) end
      row_count = row_count + 1
      rows[row_count] = meter.row and meter.row(run, 0)
        or pack(ROW, run, capacity - used, used > 0 and at - now + meter.wait(used - 1) or 0, delay, its_mark)
      if meter.share_row then rows[row_count] = rows[row_count] .. meter.share_row() end
    end
  end
  if fits < count then
    local before = operation == FORCE and used
    if before then
      -- Late units must not land in the window after their own.
      changed = quota.algorithm ~= 3 or mark == 0 or at < mark
      if changed then used = meter.take(math.min(cost * count, MAX_USED)) end
    elseif operation == BLOCK then
      blocked, changed = math.max(blocked, at + cost), true
    elseif operation == UNBLOCK and blocked > at then
      blocked, changed = 0, true
    elseif operation == RESTART and exists then
      meter.restart()
      blocked, changed = 0, true
    elseif operation == RESTATE then
      changed = true
    elseif operation == REFUND and exists then
      used, changed = meter.refund(cost, mark), true
    elseif operation == CHARGE and quota.block > 0 and blocked <= at and capacity > 0
      and cost <= (meter.capacity and meter.capacity() or capacity)
      and used + cost > capacity then
      blocked, changed = at + quota.block, true
    elseif operation == CHARGE and meter.claim and blocked <= at and cost <= capacity then
      changed = meter.claim(cost, available >= cost, available)
      -- What is left to others shows as used.
      if available < cost then used = math.max(used, capacity - cost + 1) end
    end
    changed = changed or operation == CHARGE and meter.is_repaired and meter.is_repaired()
    if changed and quota.most and not meter.row then
      -- The whole debt is stored, and the answer shows it as the next reader will see it.
      raws[index], lifetimes[index] = meter.dump(blocked > at and blocked - at or 0)
      used, changed = math.min((select(3, meter.open(raws[index], quota, KEYS[index], mark))), quota.most), false
    end
    row_count = row_count + 1
    rows[row_count] = meter.row and meter.row(0, blocked > at and blocked - now or 0, operation)
      or report(meter, capacity, cost, at, blocked, used, before)
    if meter.share_row then
      rows[row_count] = rows[row_count] .. meter.share_row(not before and cost, capacity - used)
    end
  end
  if changed then raws[index], lifetimes[index] = meter.dump(blocked > at and blocked - at or 0) end
  return fits, after
end

-- Where the rows of the request at hand start.
local first_row, last_problem = 0, nil
local function decide_all()
  while cursor < #batch do
    first_row = row_count + 1
    cursor = select(2, decide(cursor))
  end
end

while true do
  local ok, problem = pcall(decide_all)
  if ok then break end
  problem = type(problem) == 'table' and problem.err or tostring(problem)
  if writing then return redis.error_reply(problem) end
  -- One request's key is not ours: fail that request, and go on with the next.
  row_count, rows[first_row], last_problem = first_row, pack(ROW, -1, 0, 0, 0, 0), problem
  repeat
    local _, last, _, _, _, _, _, after = read(PART, batch, cursor)
    cursor = after
  until last == 1
end

for index = 1, #KEYS do
  local lifetime = lifetimes[index]
  if lifetime == FOREVER then
    call('SET', KEYS[index], raws[index])
  elseif lifetime == AS_IT_IS then
    call('SET', KEYS[index], raws[index], AS_IT_IS)
  elseif lifetime then
    call('SET', KEYS[index], raws[index], 'PX', lifetime)
  end
end
local answer = table.concat(rows, '', 1, row_count)
return last_problem and { answer, last_problem } or answer
