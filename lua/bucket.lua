-- token-bucket and leaky-bucket. The level is kept as the time it needs to drain:
-- `drain` + `fraction` / `rate` ms, where `rate` is the limit at the last admission.
-- Stored: the header, drain, fraction, rate.
local function bucket(leaky)
  local STATE = '<BI6I5I6I5I5'
  local MAX_DRAIN = 36525 * 86400000 -- 100 years

  local function set(s, period, drain, fraction)
    if drain < 0 then
      drain, fraction = 0, 0
    elseif drain >= MAX_DRAIN then
      drain, fraction = MAX_DRAIN, 0
    end
    local whole, rest = muldiv(drain, s.rate, period)
    rest = rest + fraction + period - 1
    s.drain, s.fraction, s.used = drain, fraction, whole + (rest - rest % period) / period
  end

  local function load(raw, period)
    local written, block, drain, fraction, rate = 0, 0, 0, 0, 1
    if raw then
      local magic, stop
      magic, written, block, drain, fraction, rate, stop = read(STATE, raw)
      assert(magic == MAGIC and stop > #raw and fraction < rate, FOREIGN)
    end
    local at = now > written and now or written
    local s = {
      at = at, blocked = written + block, used = 0, changed = false,
      drain = 0, fraction = 0, rate = rate,
    }
    drain = drain - (at - written)
    if drain >= 0 then set(s, period, drain, fraction) end
    return s
  end

  local function wait(s, period, target)
    local drain, fraction = s.drain, 0
    if target > 0 then
      local stays
      stays, fraction = muldiv(target, period, s.rate)
      drain = drain - stays
    end
    return s.fraction > fraction and drain + 1 or drain
  end

  local function take(s, quota, units)
    local rate, drain, fraction = quota.limit, s.drain, s.fraction
    if rate ~= s.rate then
      local whole, rest = muldiv(drain, s.rate, rate)
      rest = rest + fraction
      fraction = rest % rate
      drain, s.rate = whole + (rest - fraction) / rate, rate
    end
    local delay = leaky and (fraction > 0 and drain + 1 or drain) or 0
    local whole, rest = muldiv(units, quota.period, rate)
    drain, fraction = drain + whole, fraction + rest
    if fraction >= rate then drain, fraction = drain + 1, fraction - rate end
    set(s, quota.period, drain, fraction)
    return s.at, delay
  end

  local function refund(s, quota, units, mark)
    local whole, rest = muldiv(units, quota.period, s.rate)
    whole = whole - math.max(s.at - mark, 0)
    if leaky or whole < 0 then return end
    local drain, fraction = s.drain - whole, s.fraction - rest
    if fraction < 0 then drain, fraction = drain - 1, fraction + s.rate end
    set(s, quota.period, drain, fraction)
  end

  local function save(s, key, expiry, block)
    call('SET', key, pack(STATE, MAGIC, s.at, block, s.drain, s.fraction, s.rate), 'PX', expiry)
  end

  -- The leaky bucket is stepwise, because every request has its own delay.
  return { load = load, wait = wait, take = take, refund = refund, save = save, stepwise = leaky }
end

