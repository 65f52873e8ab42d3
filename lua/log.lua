-- The arithmetic of sliding-window and sliding-log.
--
-- A log is LOG_HEADER (the header, and the running total before the first entry) and entries:
-- when each ends, modulo 2^40, and the running total through it, modulo 2^48. Totals make
-- every question a binary search. No entry is empty.
--
-- Entries `first` to `last` are live. Those up to `kept` are still as stored, and
-- `stored(s, from, to)` gives a string and their offset in it. The others are in `tail`.
local LOG_HEADER, ENTRY, ENTRY_SIZE = '<BI6I5I6', '<I5I6', 11

local function log(stored)
  -- When entry `i` ends, and the units in the live entries up to it.
  local function entry(s, i)
    local ends, total
    if i > s.kept then
      ends, total = read(ENTRY, s.tail, (i - s.kept - 1) * ENTRY_SIZE + 1)
    else
      ends, total = read(ENTRY, stored(s, i, i))
    end
    return s.origin + (ends - s.origin) % 2 ^ 40, (total - s.base) % 2 ^ 48
  end

  -- The first live entry that reaches both bounds. Gallops, as it is usually near the front.
  local function search(s, least_ends, least_total)
    local low, high, stride = s.first, s.last + 1, 1
    while low < high do
      local probe = math.min(low + stride - 1, math.floor((low + high) / 2))
      local ends, total = entry(s, probe)
      if ends >= least_ends and total >= least_total then
        high = probe
      else
        low, stride = probe + 1, stride * 2
      end
    end
    return low
  end

  local function open(source, count, written, block, base)
    local at = now > written and now or written
    local s = {
      at = at, blocked = written + block, used = 0, changed = false,
      source = source, origin = written, base = base,
      first = 1, kept = count, last = count, tail = '', oldest = 0, newest = 0,
    }
    if count > 0 then s.newest, s.used = entry(s, count) end
    if s.newest <= at then
      s.first, s.used, s.origin = count + 1, 0, at
      return s
    end
    s.oldest = count > 1 and entry(s, 1) or s.newest
    if s.oldest <= at then
      local first = search(s, at + 1, 0)
      local _, expired = entry(s, first - 1)
      s.first, s.base, s.used = first, (base + expired) % 2 ^ 48, s.used - expired
      s.oldest = entry(s, first)
    end
    return s
  end

  local function wait(s, _, target)
    if target == 0 then return s.newest - s.at end
    if target == s.used - 1 then return s.oldest - s.at end
    return entry(s, search(s, 0, s.used - target)) - s.at
  end

  local function append(s, ends, units)
    local used = s.used
    if units > MAX_USED - used then units = MAX_USED - used end
    if units <= 0 then return s.newest end
    if used == 0 or ends > s.newest then
      s.last, s.newest = s.last + 1, ends
      if used == 0 then s.oldest = ends end
    elseif s.last > s.kept then
      s.tail = sub(s.tail, 1, -ENTRY_SIZE - 1)
    else
      s.kept = s.kept - 1
    end
    s.used = used + units
    s.tail = s.tail .. pack(ENTRY, s.newest, s.base + used + units)
    return s.newest
  end

  -- Lowers the totals from entry `from` on, and leaves that entry out if `emptied`.
  local function rewrite(s, from, units, emptied)
    if from <= s.kept then
      local bytes, offset = stored(s, from, s.kept)
      s.tail = sub(bytes, offset, offset + (s.kept - from + 1) * ENTRY_SIZE - 1) .. s.tail
      s.kept = from - 1
    end
    local entries = { sub(s.tail, 1, (from - s.kept - 1) * ENTRY_SIZE) }
    for i = emptied and from + 1 or from, s.last do
      local ends, total = entry(s, i)
      entries[#entries + 1] = pack(ENTRY, ends, s.base + total - units)
    end
    s.tail, s.last = table.concat(entries), emptied and s.last - 1 or s.last
  end

  local function refund(s, _, units, mark)
    local i = search(s, mark, 0)
    if i > s.last then return end
    local ends, held = entry(s, i)
    if ends ~= mark then return end
    if i > s.first then held = held - select(2, entry(s, i - 1)) end
    units = math.min(units, held)
    rewrite(s, i, units, units == held)
    s.used = s.used - units
    if s.used > 0 then s.oldest, s.newest = entry(s, s.first), entry(s, s.last) end
  end

  return open, wait, append, refund
end

