-- sliding-counter. Stored: the header, and the units admitted in the window of the last write
-- and in the one before it.
local function sliding_counter()
  local STATE = '<BI6I5I6I6'

  local function recount(s, period)
    local share, rest = muldiv(s.previous, period - s.at % period, period)
    s.used = s.current + (rest > 0 and share + 1 or share)
  end

  local function load(raw, period)
    local written, block, current, previous = 0, 0, 0, 0
    if raw then
      local magic, stop
      magic, written, block, current, previous, stop = read(STATE, raw)
      assert(magic == MAGIC and stop > #raw, FOREIGN)
    end
    local at = now > written and now or written
    local start = at - at % period
    if start > written then
      current, previous = 0, start - period > written and 0 or current
    end
    local s = {
      at = at, blocked = written + block, used = 0, changed = false,
      current = current, previous = previous,
    }
    recount(s, period)
    return s
  end

  local function wait(s, period, target)
    local left = period - s.at % period
    if s.current <= target then return left - muldiv(target - s.current, period, s.previous) end
    return left + period - muldiv(target, period, s.current)
  end

  local function take(s, quota, units)
    local room = MAX_USED - s.current
    if units > room then units = room end
    s.current, s.used = s.current + units, s.used + units
    return s.at - s.at % quota.period, 0
  end

  local function refund(s, quota, units, mark)
    local start = s.at - s.at % quota.period
    if mark == start then
      s.current = math.max(s.current - units, 0)
    elseif mark == start - quota.period then
      s.previous = math.max(s.previous - units, 0)
    end
    recount(s, quota.period)
  end

  local function save(s, key, expiry, block)
    call('SET', key, pack(STATE, MAGIC, s.at, block, s.current, s.previous), 'PX', expiry)
  end

  -- Stepwise, because the reset depends on the count.
  return { load = load, wait = wait, take = take, refund = refund, save = save, stepwise = true }
end

