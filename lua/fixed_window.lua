-- fixed-window. Stored: the header, and the units admitted in the window of the last write.
-- Each algorithm is built on first use, because Redis runs this whole text for every call.
local function fixed_window()
  local STATE = '<BI6I5I6'

  local function load(raw, period)
    local written, block, count = 0, 0, 0
    if raw then
      local magic, stop
      magic, written, block, count, stop = read(STATE, raw)
      assert(magic == MAGIC and stop > #raw, FOREIGN)
    end
    local at = now > written and now or written
    if at - at % period > written then count = 0 end
    return { at = at, blocked = written + block, used = count, changed = false }
  end

  local function wait(s, period)
    return period - s.at % period
  end

  local function take(s, quota, units)
    local used = s.used + units
    s.used = used < MAX_USED and used or MAX_USED
    return s.at - s.at % quota.period, 0
  end

  local function refund(s, quota, units, mark)
    if mark == s.at - s.at % quota.period then s.used = math.max(s.used - units, 0) end
  end

  local function save(s, key, expiry, block)
    call('SET', key, pack(STATE, MAGIC, s.at, block, s.used), 'PX', expiry)
  end

  return { load = load, wait = wait, take = take, refund = refund, save = save }
end

