-- The arithmetic of sliding-window and sliding-log. Totals make every question a binary search.
--
-- `stored(from, to)` gives a string that holds those entries, and their offset in it. If it `rounds`, a
-- large limit's admission times are rounded up, so that a period has about STEPS entries.
local function log(stored, rounds)
  local at, quota, origin, base, used, oldest, newest
  -- Entries `first` to `last` are live. Those up to `kept` are still as stored, the rest in `tail`.
  local first, kept, last, tail

  -- When entry `i` ends, and the units in the live entries up to it.
  local function entry(i)
    local ends, total
    if i > kept then
      ends, total = read(ENTRY, tail, (i - kept - 1) * ENTRY_SIZE + 1)
    else
      ends, total = read(ENTRY, stored(i, i))
    end
    return origin + (ends - origin) % 2 ^ 40, (total - base) % 2 ^ 48
  end

  -- The first live entry that reaches both bounds. Gallops, as it is usually near the front.
  local function search(min_ends, min_total)
    local low = first
    local high = last + 1
    local stride = 1
    while low < high do
      local probe = math.min(low + stride - 1, math.floor((low + high) / 2))
      local ends, total = entry(probe)
      if ends >= min_ends and total >= min_total then
        high = probe
      else
        low = probe + 1
        stride = stride * 2
      end
    end
    return low
  end

  -- `head` starts with the header and the first entry, and `foot` ends with the last entry.
  local function open(head, its_quota, foot, count)
    quota = its_quota
    first = 1
    kept = count
    last = count
    tail = ''
    if not head then
      at = now
      origin = now
      base = 0
      used = 0
      newest = 0
      return now, 0, 0, false
    end
    local magic, written, block
    magic, written, block, base, oldest = read(count > 0 and LOG_HEAD or LOG_HEADER, head)
    if magic ~= MAGIC then error(FOREIGN, 0) end
    at = now > written and now or written
    origin = written
    newest = 0
    if count > 0 then
      local ends, total = read(ENTRY, foot, #foot - ENTRY_SIZE + 1)
      oldest = written + (oldest - written) % 2 ^ 40
      newest = written + (ends - written) % 2 ^ 40
      used = (total - base) % 2 ^ 48
    end
    if newest <= at then
      first = count + 1
      used = 0
      origin = at
    elseif oldest <= at then
      first = search(at + 1, 0)
      local _, expired = entry(first - 1)
      base = (base + expired) % 2 ^ 48
      used = used - expired
      oldest = entry(first)
    end
    return at, written + block, used, true
  end

  local function wait(target)
    if target == used - 1 then return oldest - at end
    return entry(search(0, used - target)) - at
  end

  local function take(units)
    local period = quota.period
    local ends = at + period
    -- Forced charges know no limit, so a log in debt is bounded as a large one is.
    if rounds and quota.limit > STEPS or used > quota.limit then
      ends = ends + -at % ((period + -period % STEPS) / STEPS)
    end
    if units > MAX_USED - used then units = MAX_USED - used end
    if used == 0 then
      last = last + 1
      oldest = ends
      newest = ends
    elseif ends > newest and units > 0 then
      last = last + 1
      newest = ends
    elseif last > kept then
      tail = sub(tail, 1, -ENTRY_SIZE - 1)
    else
      kept = kept - 1
    end
    used = used + units
    tail = tail .. pack(ENTRY, newest, base + used)
    return used, newest, 0
  end

  -- Takes units off the end.
  local function shorten(units)
    if units >= used then
      kept = first - 1
      last = first - 1
      used = 0
    else
      used = used - units
      last = search(0, used)
      newest = entry(last)
      kept = last - 1
      tail = pack(ENTRY, newest, base + used)
    end
    return used
  end

  local function refund(units, refund_tag)
    if refund_tag == LATEST then return shorten(units) end
    local from = search(refund_tag, 0)
    if from > last or entry(from) ~= refund_tag then return used end
    local held = select(2, entry(from)) - (from > first and select(2, entry(from - 1)) or 0)
    units = math.min(units, held)

    -- Every later total falls too. A refund comes straight after `open`, so the tail is empty.
    local bytes, offset = stored(from, last)
    local entries = {}
    for i = units == held and 1 or 0, last - from do
      local ends, total = read(ENTRY, bytes, offset + i * ENTRY_SIZE)
      entries[#entries + 1] = pack(ENTRY, ends, (total - units) % 2 ^ 48)
    end
    kept = from - 1
    last = from - 1 + #entries
    tail = table.concat(entries)
    used = used - units
    if used > 0 then
      oldest = entry(first)
      newest = entry(last)
    end
    return used
  end

  -- Every entry ends that much earlier. This comes straight after `open`, so the tail is empty.
  local function rewind(step)
    local entries = {}
    if used > 0 then
      local bytes, offset = stored(first, last)
      for i = 0, last - first do
        local ends, total = read(ENTRY, bytes, offset + i * ENTRY_SIZE)
        entries[i + 1] = pack(ENTRY, (ends - step) % 2 ^ 40, total)
      end
    end
    kept = first - 1
    tail = table.concat(entries)
    newest = newest - step
    at = now
    return true
  end

  -- The new header and expiry, which stored entries stay, and the entries that follow them.
  local function changes(block)
    return pack(LOG_HEADER, MAGIC, at, block, base), expiry(at, used > 0 and newest - at or 0, block), first, kept, tail
  end

  return open, wait, take, refund, rewind, changes
end

