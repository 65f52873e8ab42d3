-- Decides the requests that are left, each in turn, and at the end writes the strings that changed.

local NEW_METER = {
  [SLIDING_WINDOW] = sliding_window,
  [SLIDING_LOG] = sliding_log,
  [SLIDING_COUNTER] = sliding_counter,
  [FIXED_WINDOW] = fixed_window,
  [TOKEN_BUCKET] = function() return bucket(false) end,
  [LEAKY_BUCKET] = function() return bucket(true) end,
  [BILLING_PERIOD] = billing_period,
  [SLOTS] = slots,
  [FAIR_BUCKET] = function() return fair(false) end,
  [FAIR_SLOTS] = function() return fair(true) end,
}

local quotas = {}
local function quota_at(offset)
  if not quotas[offset] then
    -- The last value is no field, but the offset after the record.
    local algorithm, position, limit, period, capacity, block, debt_cap, terms_at = read(QUOTA, batch, offset)
    quotas[offset] = {
      algorithm = algorithm, position = position, limit = limit, period = period, capacity = capacity, block = block,
      debt_cap = debt_cap > 0 and debt_cap, terms_at = terms_at,
    }
  end
  return quotas[offset]
end

-- A request has all its counters open at once, so each position in it has a part of its own, with a meter for each
-- algorithm. They are made on demand, because Redis runs this whole text for every call.
local parts = {}
local function part_for(quota)
  local part = parts[quota.position]
  if not part then
    part = { meters = {} }
    parts[quota.position] = part
  end
  local meter = part.meters[quota.algorithm]
  if not meter then
    local new = NEW_METER[quota.algorithm] or error('the script has no algorithm ' .. quota.algorithm, 0)
    meter = new()
    meter.row = meter.row or rate_row
    part.meters[quota.algorithm] = meter
  end
  part.meter = meter
  part.quota = quota
  return part
end

local function open_counter(part)
  local meter = part.meter
  local quota = part.quota
  local key = KEYS[part.index]
  local raw = raws[part.index]
  if not (raw or meter.is_list or no_key_is_foreign or call('EXISTS', key) == 0) then error(FOREIGN, 0) end
  local at, blocked_until, used, exists, reserved, capacity = meter.open(raw, quota, key, part.tag)
  if at - now > MAX_CLOCK_SKEW and meter.rewind and meter.rewind(at - now) then
    raws[part.index], lifetimes[part.index] = meter.dump(math.max(blocked_until - at, 0))
    return open_counter(part)
  end
  if quota.debt_cap and used > quota.debt_cap then used = quota.debt_cap end
  part.at = at
  part.blocked_until = blocked_until
  part.used = used
  part.exists = exists
  part.capacity = capacity or quota.capacity
  part.available = part.capacity - used - (reserved or 0)
  part.has_changed = false
  read_block_record(part)
end

-- How many of `wanted` equal requests the part has room for.
local function count_fitting(part, wanted)
  local cost = part.cost
  local available = part.available
  if wanted == 0 or available < cost or part.blocked_until > part.at or part.capacity == 0 then return 0 end
  local fitting = available < cost * wanted and (available - available % cost) / cost or wanted
  return part.meter.admits and part.meter.admits(cost, fitting, available) or fitting
end

local function add_row(row)
  row_count = row_count + 1
  rows[row_count] = row
end

-- Charges so many equal requests. They share one row, unless the meter has to take them step by step.
local function admit(part, count)
  local meter = part.meter
  local step = meter.is_stepwise and 1 or count
  local refund_tag = 0
  local delay = 0
  part.has_changed = part.cost > 0
  for _ = 1, count, step do
    if part.cost > 0 then part.used, refund_tag, delay = meter.take(part.cost * step) end
    add_row(meter.row(part, step, refund_tag, delay))
  end
end

-- Runs for every part of a denied request, also for one that fits. A part that does not fit can start a block, or put
-- a waiting request in line for slots.
local function deny(part)
  local meter = part.meter
  local cost = part.cost
  local could_fit = cost <= (meter.max_cost and meter.max_cost() or part.capacity)
  if part.blocked_until <= part.at and could_fit then
    if part.quota.block > 0 and part.capacity > 0 and part.used + cost > part.capacity then
      part.blocked_until = part.at + part.quota.block
      part.denied_cost = cost
      write_block_record(part)
      return true
    end
    if meter.claim then
      local has_room = part.available >= cost
      -- Slots that are left to others show as used.
      if not has_room then part.used = math.max(part.used, part.capacity - cost + 1) end
      if meter.claim(cost, has_room, part.available) then return true end
    end
  end
  return meter.is_repaired and meter.is_repaired()
end

local function read_only()
  return false
end

-- What each operation does to a part that is not admitted. Each returns whether the counter has changed.
local HANDLERS = { [CHARGE] = deny, [DENY] = deny, [PEEK] = read_only, [REPORT] = read_only }

HANDLERS[FORCE] = function(part)
  if part.meter.has_ended and part.meter.has_ended(part.tag) then return false end
  part.used = part.meter.take(part.cost)
  return true
end

-- A settlement lifts a block if it makes room for the request that started the block. An operator's block stays.
HANDLERS[REFUND] = function(part)
  if not part.exists then return false end
  local may_lift = part.is_settlement and part.blocked_until > part.at and part.available < part.denied_cost
  part.used = part.meter.refund(part.cost, part.tag)
  if not may_lift or part.denied_cost == 0 then return true end
  store(part)
  open_counter(part)
  if part.available < part.denied_cost then return false end
  part.blocked_until = part.operator_until
  part.denied_cost = 0
  write_block_record(part)
  return true
end

-- The meter took in the statement when it opened the counter.
HANDLERS[RESTATE] = function()
  return true
end

HANDLERS[BLOCK] = function(part)
  -- Nothing is known of an earlier block without a record, so no refund may lift it.
  if part.denied_cost == 0 then part.operator_until = part.blocked_until end
  part.operator_until = math.max(part.operator_until, part.at + part.cost)
  part.blocked_until = math.max(part.blocked_until, part.operator_until)
  write_block_record(part)
  return true
end

HANDLERS[UNBLOCK] = function(part)
  local was_blocked = part.blocked_until > part.at
  part.blocked_until = 0
  write_block_record(part)
  return was_blocked
end

HANDLERS[RESTART] = function(part)
  part.blocked_until = 0
  write_block_record(part)
  if not part.exists then return false end
  part.meter.restart()
  return true
end

HANDLERS[RESTORE] = function(part)
  return part.meter.restore(part.cost)
end

local OTHER_UNITS = 'the id was used with other units'
local ONCE_LIFETIME = '604800000'
local decide

-- Runs the part at `offset`, unless the id in this key has been seen.
local function decide_once(index, units, offset)
  local text = format('%d', units)
  local seen = raws[index]
  if seen and seen ~= text then error(OTHER_UNITS, 0) end
  local admitted, next_offset = decide(offset, nil, seen and read_only)
  if not seen then
    raws[index] = text
    lifetimes[index] = ONCE_LIFETIME
  end
  return admitted, next_offset
end

-- Decides the part at `offset`, and the parts after it in its request. On the way down, `max_admitted` shrinks to the
-- number of equal requests that every part has room for. On the way back, those are charged.
-- Returns that number, and the offset of the next request. A `handler` takes the place of the operation's own.
-- The last two arguments come from a part that names a block record.
function decide(offset, max_admitted, handler, record_index, is_settlement)
  local operation, is_last, index, quota_offset, count, cost, tag, next_offset = read(PART, batch, offset)
  if operation == ONCE then return decide_once(index, cost, next_offset) end
  if operation == WITH_BLOCK_RECORD then
    return decide(next_offset, max_admitted, handler, counter_count + index, cost > 0)
  end
  local part = part_for(quota_at(quota_offset))
  part.record_index = record_index
  part.is_settlement = is_settlement
  part.operation = operation
  part.index = index
  part.cost = cost
  part.tag = tag
  open_counter(part)

  local admitted = operation == CHARGE and count_fitting(part, max_admitted or count) or 0
  if is_last == 0 then admitted, next_offset = decide(next_offset, admitted) end
  if admitted > 0 then admit(part, admitted) end
  if admitted < count then
    handler = handler or HANDLERS[operation]
    part.has_changed = handler(part) or part.has_changed
    add_row(part.meter.row(part, 0))
  end
  if part.has_changed then store(part) end
  return admitted, next_offset
end

-- Where the rows of the request at hand start.
local first_row = 0
local function decide_all()
  while cursor < #batch do
    first_row = row_count + 1
    cursor = select(2, decide(cursor))
  end
end

local function skip_request()
  repeat
    local _, is_last, _, _, _, _, _, next_offset = read(PART, batch, cursor)
    cursor = next_offset
  until is_last == 1
end

local last_problem
while true do
  local ok, problem = pcall(decide_all)
  if ok then break end
  problem = type(problem) == 'table' and problem.err or tostring(problem)
  if is_writing then return redis.error_reply(problem) end
  -- Any error outside a write, such as a key that is not Weir's, fails only this request.
  if problem ~= OTHER_UNITS then last_problem = problem end
  row_count = first_row - 1
  add_row(pack(ROW, problem == OTHER_UNITS and -2 or -1, 0, 0, 0, 0))
  skip_request()
end

local answer = table.concat(rows, '', 1, row_count)
if write_receipt and next(lifetimes) then write_receipt(answer) end
for index = 1, #KEYS do
  local lifetime = lifetimes[index]
  if lifetime == FOREVER then
    call('SET', KEYS[index], raws[index])
  elseif lifetime == KEEP_EXPIRY then
    call('SET', KEYS[index], raws[index], KEEP_EXPIRY)
  elseif lifetime == DELETE then
    call('DEL', KEYS[index])
  elseif lifetime then
    call('SET', KEYS[index], raws[index], 'PX', lifetime)
  end
end
return last_problem and { answer, last_problem } or answer
