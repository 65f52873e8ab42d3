-- What the meters share.

-- An error while this is set is the server's, such as a full memory, and not one key's.
local is_writing = false

-- A state that was written further ahead of now than this shows that the clock has stepped back. A smaller lead can
-- come from an instance whose clock runs ahead, and following that back and forth would refill the quota each time.
-- A manual clock is always taken as it is.
local MAX_CLOCK_SKEW = min_expiry > 0 and math.huge or 30000

-- Keeps a state for half a second to a second after it is idle and unblocked. `at` is ahead of
-- `now` after the clock has stepped back.
local function expiry(at, idle, block)
  local time = at - now + (block > idle and block or idle) + 1000
  time = time - time % 500
  local text = expiries[time]
  if not text then
    text = format('%d', time < min_expiry and min_expiry or time)
    expiries[time] = text
  end
  return text
end

-- Quotient and remainder of a * b / c, for operands below 2^47. Exact while the quotient is
-- below 2^53; a larger one is only ever compared with far smaller bounds.
local function muldiv(a, b, c)
  local product = a * b
  if product < 2 ^ 53 then
    local rest = product % c
    return (product - rest) / c, rest
  end
  -- Long multiplication in base 32 keeps every step below 2^53.
  local small = a % c
  local quotient = 0
  local rest = 0
  for shift = 45, 0, -5 do
    local step = rest * 32 + small * (math.floor(b / 2 ^ shift) % 32)
    rest = step % c
    quotient = quotient * 32 + (step - rest) / c
  end
  return quotient + (a - small) / c * b, rest
end

-- Keeps the part's counter, to be written when the script ends.
local function store(part)
  raws[part.index], lifetimes[part.index] = part.meter.dump(math.max(part.blocked_until - part.at, 0))
  part.has_changed = false
end

local function block_left(part)
  return part.blocked_until > part.at and part.blocked_until - now or 0
end

-- How long until the part has room for so many units.
local function wait_for(part, units)
  local target = part.capacity - units
  local wait = part.used > target and part.at - now + part.meter.wait(target) or 0
  return math.max(block_left(part), wait)
end

-- The ROW for so many `admitted` requests, or for the rest if that is 0.
local function rate_row(part, admitted, refund_tag, delay)
  local meter = part.meter
  local capacity = part.capacity
  if admitted > 0 then
    local reset = part.used > 0 and part.at - now + meter.wait(part.used - 1) or 0
    return pack(ROW, admitted, capacity - part.used, reset, delay, refund_tag)
  end

  local debt_cap = part.quota.debt_cap
  if part.has_changed and debt_cap then
    -- The whole debt is stored, and the answer shows it as the next reader will see it.
    store(part)
    local _, _, used = meter.open(raws[part.index], part.quota, KEYS[part.index], part.tag)
    part.used = math.min(used, debt_cap)
  end
  local block = block_left(part)
  local remaining = block > 0 and 0 or math.max(capacity - part.used, 0)
  local reset = remaining < capacity and wait_for(part, remaining + 1) or 0
  if part.operation == FORCE then return pack(ROW, 0, part.used, reset, 0, block) end
  local could_fit = part.cost <= capacity and capacity > 0
  return pack(ROW, 0, part.used, reset, could_fit and wait_for(part, part.cost) or -1, block)
end

