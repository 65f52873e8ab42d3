-- fixed-window.
local function fixed_window()
  local at, start, ends, count

  local function open(raw, quota)
    local written, block = 0, 0
    count = 0
    if raw then
      local magic, stop
      magic, written, block, count, stop = read(WINDOW, raw)
      if magic ~= MAGIC or stop <= #raw then error(FOREIGN, 0) end
    end
    at = now > written and now or written
    start = at - at % quota.period
    ends = start + quota.period
    if start > written then count = 0 end
    return at, written + block, count, raw
  end

  local function wait()
    return ends - at
  end

  local function take(units)
    count = count + units
    if count > MAX_USED then count = MAX_USED end
    return count, start, 0
  end

  local function refund(units, mark)
    if mark == start or mark == LATEST then count = math.max(count - units, 0) end
    return count
  end

  local function dump(block)
    return pack(WINDOW, MAGIC, at, block, count), expiry(at, count > 0 and ends - at or 0, block)
  end

  return { open = open, wait = wait, take = take, refund = refund, dump = dump }
end

