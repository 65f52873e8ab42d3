-- sliding-counter.
local function sliding_counter()
  local at, start, period, current, previous

  local function used()
    if previous == 0 then return current end
    return current + previous - muldiv(previous, at - start, period)
  end

  local function open(raw, quota)
    local written = 0
    local block = 0
    period = quota.period
    current = 0
    previous = 0
    if raw then
      local magic, next_offset
      magic, written, block, current, previous, next_offset = read(TWO_WINDOWS, raw)
      if magic ~= MAGIC or next_offset <= #raw then error(FOREIGN, 0) end
      if quota.debt_cap then
        current = math.min(current, quota.debt_cap)
        previous = math.min(previous, quota.debt_cap)
      end
    end
    at = now > written and now or written
    start = at - at % period
    if start > written then
      previous = start - period > written and 0 or current
      current = 0
    end
    return at, written + block, used(), raw
  end

  local function wait(target)
    local left = start + period - at
    if current <= target then return left - muldiv(target - current, period, previous) end
    return left + period - muldiv(target, period, current)
  end

  local function take(units)
    current = current + units
    if current > MAX_USED then current = MAX_USED end
    return used(), start, 0
  end

  local function refund(units, refund_tag)
    if refund_tag == start or refund_tag == LATEST then
      current = math.max(current - units, 0)
    elseif refund_tag == start - period then
      previous = math.max(previous - units, 0)
    end
    return used()
  end

  local function dump(block)
    local idle = start + (current > 0 and 2 or 1) * period - at
    return pack(TWO_WINDOWS, MAGIC, at, block, current, previous), expiry(at, idle, block)
  end

  -- As in a fixed window, a step of less than a period is waited out.
  local function rewind(step)
    if step <= period then return false end
    at = now
    start = now - now % period
    return true
  end

  -- Stepwise, because the reset depends on the count.
  return { open = open, wait = wait, take = take, refund = refund, dump = dump, rewind = rewind, is_stepwise = true }
end

