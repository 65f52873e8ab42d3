-- token-bucket and leaky-bucket. The level is kept as the time it needs to drain:
-- `drain` + `fraction` / `rate` ms, where `rate` is the limit at the last admission.
local function bucket(leaky)
  local MAX_DRAIN = 36525 * 86400000 -- 100 years
  local at, limit, period, drain, fraction, rate, used

  local function recount()
    if drain < 0 then
      drain = 0
      fraction = 0
      used = 0
      return 0
    end
    if drain >= MAX_DRAIN then
      drain = MAX_DRAIN
      fraction = 0
    end
    local whole, rest = muldiv(drain, rate, period)
    rest = rest + fraction + period - 1
    used = whole + (rest - rest % period) / period
    return used
  end

  local function open(raw, quota)
    limit = quota.limit
    period = quota.period
    if not raw then
      at = now
      drain = 0
      fraction = 0
      rate = math.max(limit, 1)
      used = 0
      return now, 0, 0, false
    end
    local magic, written, block, next_offset
    magic, written, block, drain, fraction, rate, next_offset = read(BUCKET, raw)
    if magic ~= MAGIC or next_offset <= #raw or fraction >= rate then error(FOREIGN, 0) end
    -- Debt is capped as of the last write. As of now, it would stay at the cap until all had drained.
    if quota.debt_cap then
      local whole, rest = muldiv(quota.debt_cap, period, rate)
      if drain > whole or drain == whole and fraction > rest then
        drain = whole
        fraction = rest
      end
    end
    at = now > written and now or written
    drain = drain - (at - written)
    return at, written + block, recount(), true
  end

  local function wait(target)
    local stays, rest = muldiv(target, period, rate)
    return fraction > rest and drain - stays + 1 or drain - stays
  end

  local function take(units)
    if rate ~= limit then
      local whole, rest = muldiv(drain, rate, limit)
      rest = rest + fraction
      fraction = rest % limit
      drain = whole + (rest - fraction) / limit
      rate = limit
    end
    local delay = leaky and (fraction > 0 and drain + 1 or drain) or 0
    local whole, rest = muldiv(units, period, limit)
    drain = drain + whole
    fraction = fraction + rest
    used = used + units
    if fraction >= limit then
      drain = drain + 1
      fraction = fraction - limit
    end
    return drain < MAX_DRAIN and used or recount(), at, delay
  end

  local function refund(units, refund_tag)
    local whole, rest = muldiv(units, period, rate)
    whole = whole - math.max(at - refund_tag, 0)
    -- Later requests are already spaced behind a leaky bucket's charge.
    if leaky or whole < 0 then return used end
    drain = drain - whole
    fraction = fraction - rest
    if fraction < 0 then
      drain = drain - 1
      fraction = fraction + rate
    end
    return recount()
  end

  local function dump(block)
    return pack(BUCKET, MAGIC, at, block, drain, fraction, rate), expiry(at, drain, block)
  end

  local function rewind()
    at = now
    return true
  end

  -- The leaky bucket is stepwise, because every request has its own delay.
  return { open = open, wait = wait, take = take, refund = refund, dump = dump, rewind = rewind, is_stepwise = leaky }
end

