-- A billing period, with its credits and overage. Beyond the edges that came with the quota, windows of the same
-- length go on.
--
-- An instance of format 1 counts in a key of its own. While that exists, its growth since the last look is taken over,
-- and the total is written back. A look is the number of the key's tag, its time and count as we left them, and
-- the end of that count's window.
local function bill()
  local LOOK, LOOK_SIZE, DAY = '<BI6I6I6', 19, 86400000
  local past = history()
  local quota, at, start, ends, spent, kept, pins, looks, old, is_mended, used_before, spent_before
  -- The units of the capacity that `open` gave which are gone.
  local taken
  -- The credits spent before the quota's least is applied, and the most that ever were.
  local stored, peak
  -- What the part at hand says of its units, as in a MADE record.
  local first, last, from, to, credits_back

  local function window(time)
    local edges = quota.terms
    local index = time < edges[2] and 1 or time < edges[3] and 2 or 3
    local length = edges[index + 1] - edges[index]
    local its_start = time - (time - edges[index]) % length
    return math.max(its_start, 0), its_start + length
  end

  local function add(its_first, its_last, units, its_start, its_end)
    past.add(its_first, its_last, units, its_start, its_end, math.max(400 * DAY, 2 * quota.period))
    -- A bill's end can be moved later, and its invoice is written after it.
    kept = math.max(kept, ends + ends - start)
  end

  -- Keeps the looks at other keys that can still exist, and gives the one at ours.
  local function read_looks(text)
    local seen_at, seen, seen_until
    looks = ''
    for offset = 1, #text, LOOK_SIZE do
      local tag, time, count, its_end = read(LOOK, text, offset)
      if old and tag == quota.terms[7] then
        seen_at, seen, seen_until = time, count, its_end
      elseif at - time < 800 * DAY then
        looks = looks .. sub(text, offset, offset + LOOK_SIZE - 1)
      end
    end
    return seen_at, seen, seen_until
  end

  local function take_over(written, count, seen_at, seen, seen_until)
    local its_start, its_end = window(written)
    -- A count starts afresh in each window. After a change of plan, the old instance may still be in the window that
    -- was seen.
    if not seen or seen_at < its_start and (written >= seen_until or count < seen) then
      seen_at, seen = its_start, 0
      -- The cycle before a `between` is only a guess, and as a month or a year it can have been three days shorter.
      if quota.terms[7] == 0 and its_start < start then seen_at = its_start + 3 * DAY end
    end
    if count > seen then
      add(math.min(seen_at, written), written, count - seen, its_start, its_end)
    elseif count < seen then
      past.remove(written, seen - count, its_start, its_end)
    end
    is_mended = count ~= seen
  end

  local function open(raw, its_quota, _, details)
    local written, block, since_pin, stop = 0, 0, 0, 1
    quota, spent, peak, kept, pins, is_mended = its_quota, 0, 0, 0, { 0, 0, 0, 0 }, false
    if raw then
      local magic, look_count
      magic, written, block, look_count, spent, peak, kept, since_pin, pins[1], pins[2], pins[3], pins[4] =
        read(BILL, raw)
      stop = BILL_SIZE + look_count * LOOK_SIZE + 1
      if magic ~= MAGIC or stop > #raw + 1 or (#raw + 1 - stop) % SPELL_SIZE ~= 0 then error(FOREIGN, 0) end
    end
    old, first, last, from, to, credits_back = read(MADE, batch, details)
    old = old > 0 and counters + old
    local old_raw, old_written, old_block, old_count = old and raws[old], 0, 0, nil
    if old_raw and #old_raw == struct.size(WINDOW) and old_raw:byte() == MAGIC then
      old_written, old_block, old_count = select(2, read(WINDOW, old_raw))
    end

    at = math.max(now, written, old_written)
    start, ends = window(at)
    past.open(raw and sub(raw, stop) or '', at, pins, since_pin, start)
    local seen_at, seen, seen_until = read_looks(raw and sub(raw, BILL_SIZE + 1, stop - 1) or '')
    if old_count then take_over(old_written, old_count, seen_at, seen, seen_until) else old = false end

    local credits, least_spent = quota.terms[5], quota.terms[6]
    stored = spent
    if least_spent > peak then spent = least_spent end
    used_before, spent_before = past.used(), spent
    -- Credits can be spent even by a key in debt.
    local left = math.max(credits - spent, 0)
    taken = left > 0 and math.min(used_before, quota.capacity) or used_before
    return at, math.max(written + block, old_written + old_block), taken, raw or old, 0, quota.capacity + left
  end

  -- When the part's first and last units were used, and their window.
  local function made()
    if first < 0 then return at, at, start, ends end
    if first < start then return first, math.min(last, at), from, to end
    return math.min(first, at), math.min(last, at), start, ends
  end

  local function take(units)
    local its_first, its_last, its_start, its_end = made()
    local had = its_start == start and past.used() or past.sum(its_start, its_end)
    local beyond = math.max(units - math.max(quota.limit - had, 0), 0)
    local paid = math.min(beyond, math.max(quota.terms[5] - spent, 0))
    spent = spent + paid
    stored, peak = spent, math.max(peak, spent)
    add(its_first, its_last, math.min(units - paid, MAX_USED - had), its_start, its_end)
    taken = taken + units
    return taken
  end

  local function refund(units)
    local _, time, its_start, its_end = made()
    spent, peak = math.max(spent - credits_back, 0), math.max(peak, spent)
    stored = spent
    past.remove(time, units - credits_back, its_start, its_end)
  end

  local function row(admitted, block, operation)
    local used = operation == SPENT and past.sum(from, to, true) or past.used()
    local text = pack(BILL_ROW, admitted, used, ends - now, at, block, spent, used_before, spent_before)
    used_before, spent_before = used, spent
    return text
  end

  local function dump(block)
    local spells, since_pin = past.dump()
    if old then
      raws[old], lifetimes[old] = pack(WINDOW, MAGIC, at, block, past.used()), AS_IT_IS
      looks = looks .. pack(LOOK, quota.terms[7], at, past.used(), ends)
      -- Without its look, the old key would be taken over again.
      kept = math.max(kept, ends + ends - start)
    end
    local header = pack(BILL, MAGIC, at, block, #looks / LOOK_SIZE, stored, peak, kept, since_pin, unpack(pins))
    return header .. looks .. spells, peak > 0 and FOREVER or expiry(at, math.max(kept - at, 0), block)
  end

  return {
    open = open, take = take, refund = refund, restart = past.restart, row = row, dump = dump,
    capacity = function() return quota.capacity + math.max(quota.terms[5] - spent, 0) end,
    is_mended = function() return is_mended end,
  }
end

