-- sliding-counter.
local function sliding_counter()
  local at, start, period, current, previous

  local function used()
    if previous == 0 then return current end
    return current + previous - muldiv(previous, at - start, period)
  end

  local function open(raw, quota)
    local written, block = 0, 0
    period, current, previous = quota.period, 0, 0
    if raw then
      local magic, stop
      magic, written, block, current, previous, stop = read(TWO_WINDOWS, raw)
      if magic ~= MAGIC or stop <= #raw then error(FOREIGN, 0) end
      if quota.most then current, previous = math.min(current, quota.most), math.min(previous, quota.most) end
    end
    at = now > written and now or written
    start = at - at % period
    if start > written then
      current, previous = 0, start - period > written and 0 or current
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

  local function refund(units, mark)
    if mark == start or mark == LATEST then
      current = math.max(current - units, 0)
    elseif mark == start - period then
      previous = math.max(previous - units, 0)
    end
    return used()
  end

  local function dump(block)
    local idle = start + (current > 0 and 2 or 1) * period - at
    return pack(TWO_WINDOWS, MAGIC, at, block, current, previous), expiry(at, idle, block)
  end

  -- Stepwise, because the reset depends on the count.
  return { open = open, wait = wait, take = take, refund = refund, dump = dump, stepwise = true }
end

