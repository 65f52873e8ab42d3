-- A billing period, with its credits and overage. Before and after the edges that came with the quota, windows of the
-- same length go on.
--
-- State format 1 kept the count under another name. The first write moves that count into the history, and deletes
-- the old key. Format 2 left the old key in place, with a migration checkpoint that says how much of it was moved.
-- That has the number of the old key's tag, the time and the count that were last seen in it, and their window's end.
local function billing_period()
  local usage = history()
  local restored = restorations()
  -- The history of credits, if the part names its key. `any_credits` keeps it for the next part that does.
  local credits, any_credits
  -- Buckets are dropped when they are this old.
  local keep
  local quota, terms, written, at, window_start, window_end, kept_until, boundaries, checkpoints
  -- The index of the key of format 1, if that exists.
  local old_key
  local credits_spent
  -- The credits that are stored as spent, before the total that the application saved is applied.
  local stored_credits_spent
  -- The high-water mark of spent credits. If the saved total is above it, Redis has lost data.
  local credits_peak
  -- How much of the capacity that `open` returned is taken.
  local taken
  -- The balance that the previous row showed.
  local used_before, credits_spent_before
  -- The part's MADE record, and the offset after it.
  local made_first, made_last, made_window_start, made_window_end, after_made

  local function terms_of(its_quota)
    if not its_quota.terms then
      local first, second, third, fourth, bought, min_spent, old_tag = read(TERMS, batch, its_quota.terms_at)
      local edges = { first, second, third, fourth }
      its_quota.terms = { edges = edges, credits = bought, min_spent = min_spent, old_tag = old_tag }
    end
    return its_quota.terms
  end

  local function window(time)
    local edges = terms.edges
    local index = time < edges[2] and 1 or time < edges[3] and 2 or 3
    local length = edges[index + 1] - edges[index]
    local start = time - (time - edges[index]) % length
    return math.max(start, 0), start + length
  end

  local function credits_left()
    return math.max(terms.credits - credits_spent, 0)
  end

  local function used_in(from, to)
    local units = from == window_start and usage.used() or usage.sum(from, to)
    return math.min(units + restored.sum(from, to), MAX_USED)
  end

  local function keep_history()
    -- The history is kept for at least one more window, because a period's end can be moved later and its invoice is
    -- written after it.
    kept_until = math.max(kept_until, window_end + window_end - window_start, at - at % DAY + DAYS_KEPT)
  end

  local function add(first, last, units, from, to)
    usage.add(first, last, units, from, to, keep)
    keep_history()
  end

  -- Keeps the checkpoints of the other old keys that can still exist, and returns the checkpoint of `old_key`.
  local function read_checkpoints(text)
    local own
    checkpoints = ''
    for offset = 1, #text, CHECKPOINT_SIZE do
      local tag, time, count, ends = read(CHECKPOINT, text, offset)
      if old_key and tag == terms.old_tag then
        own = { time = time, count = count, window_end = ends }
      elseif at - time < 800 * DAY then
        checkpoints = checkpoints .. sub(text, offset, offset + CHECKPOINT_SIZE - 1)
      end
    end
    return own
  end

  -- Moves what the old key has counted since its checkpoint into the history.
  local function migrate(old_written, count, checkpoint)
    local from, to = window(old_written)
    -- A count starts afresh in each window. After a change of plan, it may still be of the checkpoint's window.
    if not checkpoint
      or checkpoint.time < from and (old_written >= checkpoint.window_end or count < checkpoint.count) then
      -- The cycle before a `between` is only a guess, and as a month or a year it can have been three days shorter.
      local is_guess = terms.old_tag == 0 and from < window_start
      checkpoint = { time = is_guess and from + 3 * DAY or from, count = 0 }
    end
    if count > checkpoint.count then
      add(math.min(checkpoint.time, old_written), old_written, count - checkpoint.count, from, to)
    elseif count < checkpoint.count then
      usage.remove(old_written, checkpoint.count - count, from, to)
    end
  end

  -- Returns when the old key was written, its block and its count. A key that is missing has no count.
  local function read_old_key()
    local raw = old_key and raws[old_key]
    if not (raw and #raw == struct.size(WINDOW) and raw:byte() == MAGIC) then return 0, 0, nil end
    local _, old_written, block, count = read(WINDOW, raw)
    return old_written, block, count
  end

  local function open(raw, its_quota, _, details)
    local block = 0
    local since_boundary = 0
    local buckets_at = 1
    written = 0
    quota = its_quota
    terms = terms_of(quota)
    keep = math.max(400 * DAY, 2 * quota.period)
    stored_credits_spent = 0
    credits_peak = 0
    kept_until = 0
    boundaries = { 0, 0, 0, 0 }
    if raw then
      local magic, checkpoint_count
      magic, written, block, checkpoint_count, stored_credits_spent, credits_peak, kept_until, since_boundary,
        boundaries[1], boundaries[2], boundaries[3], boundaries[4] = read(BILLING, raw)
      buckets_at = BILLING_SIZE + checkpoint_count * CHECKPOINT_SIZE + 1
      local buckets_size = #raw + 1 - buckets_at
      if magic ~= MAGIC or buckets_size < 0 or buckets_size % USAGE_SIZE ~= 0 then error(FOREIGN, 0) end
    end
    local old_place, credits_place
    old_place, credits_place, made_first, made_last, made_window_start, made_window_end, after_made =
      read(MADE, batch, details)
    old_key = old_place > 0 and counter_count + old_place
    local old_written, old_block, old_count = read_old_key()

    at = math.max(now, written, old_written)
    window_start, window_end = window(at)
    usage.open(raw and sub(raw, buckets_at) or '', at, boundaries, since_boundary, window_start)
    local records = raw and sub(raw, BILLING_SIZE + 1, buckets_at - 1) or ''
    local checkpoint = read_checkpoints(restored.open(records, at - keep))
    if old_count then migrate(old_written, old_count, checkpoint) else old_key = false end
    credits = credits_place > 0 and (any_credits or credit_history())
    if credits then
      any_credits = credits
      credits.open(counter_count + credits_place, at, boundaries, window_start, stored_credits_spent, written)
    end

    credits_spent = terms.min_spent > credits_peak and terms.min_spent or stored_credits_spent
    used_before = used_in(window_start, window_end)
    credits_spent_before = credits_spent
    -- Credits can be spent even by a key in debt.
    taken = credits_left() > 0 and math.min(used_before, quota.capacity) or used_before
    local blocked_until = math.max(written + block, old_written + old_block)
    return at, blocked_until, taken, raw or old_key, 0, quota.capacity + credits_left()
  end

  -- When the part's first and last units were used, and the start and the end of their window.
  local function made()
    if made_first < 0 then return at, at, window_start, window_end end
    local last = math.min(made_last, at)
    if made_first < window_start then return made_first, last, made_window_start, made_window_end end
    return math.min(made_first, at), last, window_start, window_end
  end

  local function set_credits_spent(spent)
    credits_peak = math.max(credits_peak, credits_spent, spent)
    credits_spent = spent
    stored_credits_spent = spent
  end

  local function take(units)
    local first, last, from, to = made()
    local used = used_in(from, to)
    local beyond_limit = math.max(units - math.max(quota.limit - used, 0), 0)
    local from_credits = math.min(beyond_limit, credits_left())
    set_credits_spent(credits_spent + from_credits)
    if from_credits > 0 then credits.add(first, last, from_credits, from, to, keep) end
    add(first, last, math.min(units - from_credits, MAX_USED - used), from, to)
    taken = taken + units
    return taken
  end

  -- `History::give_back` in `billing.rs` explains the steps.
  local function refund(units)
    local _, time, from, to = made()
    local credits_back = credits and credits.remove_at(time, units) or 0
    local left = units - credits_back
    -- Units that Redis has lost are in no bucket, and must not come off the usage of later requests.
    if restored.sum(from, to) > 0 and usage.sum_started_by(from, time) == 0 then
      left = restored.remove(time, left, to)
    end
    left = left - usage.remove(time, left, from, to)
    if credits then
      credits_back = credits_back + credits.remove(time, left, from, to)
      local room = quota.limit - used_in(from, to)
      if room > 0 then
        credits_back = credits_back + credits.move(math.min(units - credits_back, room), usage, from, to, keep)
      else
        credits_back = credits_back - usage.move(math.min(credits_back, -room), credits, from, to, keep)
      end
    end
    set_credits_spent(math.max(credits_spent - credits_back, 0))
  end

  -- Takes in the `units` that an instance last knew of. Of all the instances' counts, the newest wins.
  local function restore(units)
    local counted_at, _, from = made()
    local known_credits, whole_ms_ago, is_from_before, is_eviction = read(LOSS, batch, after_made)
    local loss = restored.first_after(counted_at)
    if not loss then
      local survived = usage.sum_started_by(from, counted_at) + restored.sum(from, counted_at + 1)
      -- A key that was written between the count and the loss knows better than the instance. So does one that has
      -- escaped an eviction, as a key is evicted whole.
      local is_intact = written >= counted_at and written < now - whole_ms_ago or is_eviction == 1 and survived > 0
      if is_intact or units <= survived and known_credits <= credits_peak then return false end
      loss = restored.add(math.max(at, counted_at + 1), survived, credits_spent)
    end
    local missing = math.max(units - loss.survived, 0)
    local missing_credits = math.max(known_credits - loss.survived_credits, 0)
    -- A count that may be from after the loss must not undo what another instance has restored.
    local is_lower = missing < loss.units or missing_credits < loss.credits
    if counted_at < loss.counted_at or is_lower and (is_from_before == 0 or counted_at == loss.counted_at) then
      return false
    end
    set_credits_spent(math.max(credits_spent + missing_credits - loss.credits, 0))
    loss.counted_at = counted_at
    loss.units = missing
    loss.credits = missing_credits
    keep_history()
    return true
  end

  local function restart()
    usage.restart()
    credits.restart()
    restored.restart()
  end

  local function report_row()
    local buckets = usage.text() .. credits.text()
    local restored_units = restored.sum(made_window_start, made_window_end, true)
    return pack(REPORT_ROW, #usage.text(), #credits.text(), restored_units, credits.undated, credits.undated_until)
      .. buckets .. string.rep(' ', -#buckets % 8)
  end

  local function row(part, admitted)
    local used = used_in(window_start, window_end)
    local text = pack(BILLING_ROW, admitted, used, window_end - now, at, block_left(part), credits_spent, used_before,
      credits_spent_before)
    used_before = used
    credits_spent_before = credits_spent
    return part.operation == REPORT and text .. report_row() or text
  end

  local function dump(block)
    local buckets, since_boundary = usage.dump()
    if old_key then
      raws[old_key] = false
      lifetimes[old_key] = DELETE
    end
    if credits and credits_peak > 0 then credits.store(stored_credits_spent) end
    local records = checkpoints .. restored.dump()
    local header = pack(BILLING, MAGIC, at, block, #records / CHECKPOINT_SIZE, stored_credits_spent, credits_peak,
      kept_until, since_boundary, unpack(boundaries))
    local lifetime = credits_peak > 0 and FOREVER or expiry(at, math.max(kept_until - at, 0), block)
    return header .. records .. buckets, lifetime
  end

  return {
    open = open, take = take, refund = refund, restore = restore, restart = restart, row = row, dump = dump,
    max_cost = function() return quota.capacity + credits_left() end,
    is_repaired = function() return old_key end,
  }
end

