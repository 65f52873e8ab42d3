-- A billing period, with its credits and overage. Beyond the edges that came with the quota, windows of the same
-- length go on.
--
-- An instance of format 1 counts in a key of its own. While that key exists, its growth since the last migration
-- checkpoint is taken over, and the total is written back. A checkpoint has the number of the key's tag, the time and
-- the count that were last written to it, and the end of that count's window.
local function billing_period()
  local CHECKPOINT, CHECKPOINT_SIZE, DAY = '<BI6I6I6', 19, 86400000
  local past = history()
  local quota, at, start, ends, spent, kept, boundaries, checkpoints, old, is_repaired, used_before, spent_before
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
    -- The history is kept for one more window, because a period's end can be moved later and its invoice is written
    -- after it.
    kept = math.max(kept, ends + ends - start)
  end

  -- Keeps the checkpoints of other keys that can still exist, and returns the checkpoint of this quota's key.
  local function read_checkpoints(text)
    local seen_at, seen, seen_until
    checkpoints = ''
    for offset = 1, #text, CHECKPOINT_SIZE do
      local tag, time, count, its_end = read(CHECKPOINT, text, offset)
      if old and tag == quota.terms[7] then
        seen_at, seen, seen_until = time, count, its_end
      elseif at - time < 800 * DAY then
        checkpoints = checkpoints .. sub(text, offset, offset + CHECKPOINT_SIZE - 1)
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
    is_repaired = count ~= seen
  end

  local function open(raw, its_quota, _, details)
    local written, block, since_boundary, stop = 0, 0, 0, 1
    quota, spent, peak, kept, boundaries, is_repaired = its_quota, 0, 0, 0, { 0, 0, 0, 0 }, false
    if raw then
      local magic, checkpoint_count
      magic, written, block, checkpoint_count, spent, peak, kept, since_boundary,
        boundaries[1], boundaries[2], boundaries[3], boundaries[4] = read(BILLING, raw)
      stop = BILLING_SIZE + checkpoint_count * CHECKPOINT_SIZE + 1
      if magic ~= MAGIC or stop > #raw + 1 or (#raw + 1 - stop) % USAGE_SIZE ~= 0 then error(FOREIGN, 0) end
    end
    old, first, last, from, to, credits_back = read(MADE, batch, details)
    old = old > 0 and counters + old
    local old_raw, old_written, old_block, old_count = old and raws[old], 0, 0, nil
    if old_raw and #old_raw == struct.size(WINDOW) and old_raw:byte() == MAGIC then
      old_written, old_block, old_count = select(2, read(WINDOW, old_raw))
    end

    at = math.max(now, written, old_written)
    start, ends = window(at)
    past.open(raw and sub(raw, stop) or '', at, boundaries, since_boundary, start)
    local seen_at, seen, seen_until = read_checkpoints(raw and sub(raw, BILLING_SIZE + 1, stop - 1) or '')
    if old_count then take_over(old_written, old_count, seen_at, seen, seen_until) else old = false end

    local credits, min_spent = quota.terms[5], quota.terms[6]
    stored = spent
    if min_spent > peak then spent = min_spent end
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
    local text = pack(BILLING_ROW, admitted, used, ends - now, at, block, spent, used_before, spent_before)
    used_before, spent_before = used, spent
    return text
  end

  local function dump(block)
    local buckets, since_boundary = past.dump()
    if old then
      raws[old], lifetimes[old] = pack(WINDOW, MAGIC, at, block, past.used()), AS_IT_IS
      checkpoints = checkpoints .. pack(CHECKPOINT, quota.terms[7], at, past.used(), ends)
      -- Without its checkpoint, the old key would be taken over again.
      kept = math.max(kept, ends + ends - start)
    end
    local checkpoint_count = #checkpoints / CHECKPOINT_SIZE
    local header =
      pack(BILLING, MAGIC, at, block, checkpoint_count, stored, peak, kept, since_boundary, unpack(boundaries))
    return header .. checkpoints .. buckets, peak > 0 and FOREVER or expiry(at, math.max(kept - at, 0), block)
  end

  return {
    open = open, take = take, refund = refund, restart = past.restart, row = row, dump = dump,
    capacity = function() return quota.capacity + math.max(quota.terms[5] - spent, 0) end,
    is_repaired = function() return is_repaired end,
  }
end

