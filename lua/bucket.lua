-- token-bucket and leaky-bucket. The level is kept as the time it needs to drain:
-- `drain` + `fraction` / `rate` ms, where `rate` is the limit at the last admission.
local function bucket(leaky)
  local MAX_DRAIN = 36525 * 86400000 -- 100 years
  local at, limit, period, drain, fraction, rate, used

  local function recount()
    if drain < 0 then
      drain, fraction, used = 0, 0, 0
      return 0
    end
    if drain >= MAX_DRAIN then drain, fraction = MAX_DRAIN, 0 end
    local whole, rest = muldiv(drain, rate, period)
    rest = rest + fraction + period - 1
    used = whole + (rest - rest % period) / period
    return used
  end

  local function open(raw, quota)
    limit, period = quota.limit, quota.period
    if not raw then
      at, drain, fraction, rate, used = now, 0, 0, math.max(limit, 1), 0
      return now, 0, 0, false
    end
    local magic, written, block, stop
    magic, written, block, drain, fraction, rate, stop = read(BUCKET, raw)
    if magic ~= MAGIC or stop <= #raw or fraction >= rate then error(FOREIGN, 0) end
    -- Debt is capped as of the last write. As of now, it would stay at the cap until all had drained.
    if quota.most then
      local whole, rest = muldiv(quota.most, period, rate)
      if drain > whole or drain == whole and fraction > rest then drain, fraction = whole, rest end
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
      drain, rate = whole + (rest - fraction) / limit, limit
    end
    local delay = leaky and (fraction > 0 and drain + 1 or drain) or 0
    local whole, rest = muldiv(units, period, limit)
    drain, fraction, used = drain + whole, fraction + rest, used + units
    if fraction >= limit then drain, fraction = drain + 1, fraction - limit end
    return drain < MAX_DRAIN and used or recount(), at, delay
  end

  local function refund(units, mark)
    local whole, rest = muldiv(units, period, rate)
    whole = whole - math.max(at - mark, 0)
    -- Later requests are already spaced behind a leaky bucket's charge.
    if leaky or whole < 0 then return used end
    drain, fraction = drain - whole, fraction - rest
    if fraction < 0 then drain, fraction = drain - 1, fraction + rate end
    return recount()
  end

  local function dump(block)
    return pack(BUCKET, MAGIC, at, block, drain, fraction, rate), expiry(at, drain, block)
  end

  -- The leaky bucket is stepwise, because every request has its own delay.
  return { open = open, wait = wait, take = take, refund = refund, dump = dump, stepwise = leaky }
end

