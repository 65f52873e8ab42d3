-- fixed-window.
local function fixed_window()
  local at, start, ends, count

  local function open(raw, quota)
    local written = 0
    local block = 0
    count = 0
    if raw then
      local magic, next_offset
      magic, written, block, count, next_offset = read(WINDOW, raw)
      if magic ~= MAGIC or next_offset <= #raw then error(FOREIGN, 0) end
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

  local function refund(units, refund_tag)
    if refund_tag == start or refund_tag == LATEST then count = math.max(count - units, 0) end
    return count
  end

  -- Pending usage that comes late must not land in the window after its own.
  local function has_ended(window_end)
    return window_end > 0 and at >= window_end
  end

  local function dump(block)
    return pack(WINDOW, MAGIC, at, block, count), expiry(at, count > 0 and ends - at or 0, block)
  end

  -- After a step of less than a period, the clock soon reaches the stored window again, and must find its count.
  local function rewind(step)
    local period = ends - start
    if step <= period then return false end
    at = now
    start = now - now % period
    ends = start + period
    return true
  end

  return { open = open, wait = wait, take = take, refund = refund, has_ended = has_ended, dump = dump, rewind = rewind }
end

