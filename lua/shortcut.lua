-- The usual admission under the usual algorithms, and the usual settlement of a billing period. It gives exactly what
-- their meters would, and stops at the first request that is anything else, which leaves the rest to the driver.
--
-- It is one loop with no functions, because Redis runs this whole text for every call, and making
-- the meters would double the cost of a lone request.
do
  local offset = cursor
  local quota_at, algorithm, limit, period, capacity, debt_cap
  local start, period_end, credits, min_spent
  -- The request's earlier parts, which count only if its last is admitted too.
  local staged
  while offset < #batch do
    local operation, is_last, index, quota_offset, count, cost, details, _
    operation, is_last, index, quota_offset, count, cost, details, offset = read(PART, batch, offset)
    if operation == WITH_BLOCK_RECORD then
      local record = raws[counter_count + index]
      if record then
        if #record < BLOCK_RECORD_SIZE then break end
        local _, written, block = read(BLOCK_RECORD, record)
        if written + block > now then break end
      end
      operation, is_last, index, quota_offset, count, cost, details, offset = read(PART, batch, offset)
    end
    if quota_offset ~= quota_at then
      local terms_at
      quota_at = quota_offset
      algorithm, _, limit, period, capacity, _, debt_cap, terms_at = read(QUOTA, batch, quota_offset)
      if algorithm == BILLING_PERIOD then
        _, start, period_end, _, credits, min_spent = read(TERMS, batch, terms_at)
      end
    end
    local raw = raws[index]
    local units = cost * count
    local is_usual = operation == CHARGE or algorithm == BILLING_PERIOD and (operation == FORCE or operation == REFUND)
    if not (is_usual and units > 0 or operation == RESTATE) then break end
    if not (raw or no_key_is_foreign) then break end

    local state, idle, row, lifetime
    if algorithm == SLIDING_WINDOW then
      local ends = now + period
      if limit > STEPS then ends = ends + -now % ((period + -period % STEPS) / STEPS) end
      local base = 0
      local total = 0
      local oldest = ends
      local kept = ''
      if raw then
        local from = LOG_HEADER_SIZE + 1
        local to = #raw
        if to < from or (to - LOG_HEADER_SIZE) % ENTRY_SIZE ~= 0 then break end
        local magic, written, block, newest
        magic, written, block, base, oldest = read(LOG_HEAD, raw)
        if magic ~= MAGIC or written + block > now then break end
        newest, total = read(ENTRY, raw, to - ENTRY_SIZE + 1)
        oldest = written + (oldest - written) % 2 ^ 40
        newest = written + (newest - written) % 2 ^ 40
        if newest <= now then
          base = total
          oldest = ends
        else
          while oldest <= now do
            _, base, from = read(ENTRY, raw, from)
            oldest = written + (read(ENTRY, raw, from) - written) % 2 ^ 40
          end
          -- Setting an expiry is slow, and a log whose last entry grows has the right one.
          if newest >= ends then
            ends = newest
            to = to - ENTRY_SIZE
            lifetime = KEEP_EXPIRY
          end
          if to > from then kept = sub(raw, from, to) end
        end
      end
      local used = (total - base) % 2 ^ 48 + units
      if used > limit then break end
      state = pack(WHOLE_LOG, MAGIC, now, 0, base, kept, ends, base + used)
      idle = ends - now
      row = pack(ROW, count, limit - used, oldest - now, 0, ends)
    elseif algorithm == TOKEN_BUCKET or algorithm == FAIR_BUCKET then
      local level = units * period -- in units times the period
      if raw then
        if #raw ~= BUCKET_SIZE then break end
        local magic, written, block, drain, fraction, rate = read(BUCKET, raw)
        if magic ~= MAGIC or fraction >= rate or rate ~= limit or written + block > now then break end
        if debt_cap > 0 and drain * limit + fraction > debt_cap * period then break end
        drain = written + drain - now
        if drain >= 0 then level = level + drain * limit + fraction end
      end
      if level > capacity * period or level > 2 ^ 52 then break end
      local fraction = level % limit
      local to_next_unit = -level % period
      local top = period - to_next_unit
      idle = (level - fraction) / limit
      state = pack(BUCKET, MAGIC, now, 0, idle, fraction, limit)
      local left = capacity - (level + to_next_unit) / period
      row = pack(ROW, count, left, (top + -top % limit) / limit, 0, now)
      if algorithm == FAIR_BUCKET then
        local tenant, weight = read(TENANT, batch, details)
        local its_raw = raws[tenant]
        local refill = capacity * period / limit
        local recent = 0
        if its_raw then
          if #its_raw ~= RECENT_SIZE then break end
          local magic, written, block, had = read(RECENT, its_raw)
          if magic ~= MAGIC or written + block > now or not (had >= 0 and had <= MAX_USED) then break end
          if now - written < refill then recent = had * (1 - (now - written) / refill) end
        elseif not no_key_is_foreign then
          break
        end
        local before_last = recent + (units - cost)
        if before_last > 0 and before_last > weight * 2 * (left + cost - capacity / 4) then break end
        -- The subtraction is exact only in this order, and Lua 5.4 refuses to format a fraction.
        local time = refill - refill % 500 + 1000
        local expiry = expiries and expiries[time] or format('%d', time < min_expiry and min_expiry or time)
        its_raw = pack(RECENT, MAGIC, now, 0, recent + units)
        row = row .. pack(SHARE_ROW, recent + units, refill, 0)
        if is_lone then
          call('SET', KEYS[tenant], its_raw, 'PX', expiry)
        else
          expiries[time] = expiry
          staged = { tenant, its_raw, expiry, '', staged }
        end
      end
    elseif algorithm == SLOTS then -- only if no other instance holds any
      local id, sequence, released, held, highest = read(STATEMENT, batch, details)
      if raw then
        if #raw ~= SLOTS_HEADER_SIZE + HOLDING_SIZE then break end
        local magic, written, block, owner, known, seen, had = read(ONE_HOLDING, raw)
        if magic ~= MAGIC or written + block > now or owner ~= id or known >= sequence then break end
        had = had - (released - seen + 2 ^ 47) % 2 ^ 48 + 2 ^ 47
        if had > held then held = had < highest and had or highest end
      end
      if operation == CHARGE then
        held = held + units
        if held > limit then break end
        row = pack(ROW, 1, limit - held, 0, 0, 0)
      else
        row = pack(ROW, 0, held, 0, 0, 0)
      end
      state = pack(ONE_HOLDING, MAGIC, now, 0, id, sequence, released, held, now + period)
      idle = period
      if held > 0 then idle = idle + SLOTS_KEPT end
    elseif algorithm == BILLING_PERIOD then -- only with no key of format 1, and no need of credits
      local old_place, credits_place, made_first, made_last = read(MADE, batch, details)
      if debt_cap > 0 or old_place > 0 and raws[counter_count + old_place] then break end
      -- A new key is kept until the time 0, so the code below gives it an expiry.
      raw = raw or pack(BILLING, MAGIC, now, 0, 0, 0, 0, 0, 0, start, 0, 0, 0)
      if #raw < BILLING_SIZE then break end
      local magic, written, block, checkpoints, spent, peak, kept, had, boundary, second, third, fourth =
        read(BILLING, raw)
      local size = #raw - BILLING_SIZE - checkpoints * CHECKPOINT_SIZE
      if magic ~= MAGIC or size < 0 or size % USAGE_SIZE ~= 0 or written + block > now or peak < min_spent
        or boundary ~= start or now < start or now >= period_end then
        break
      end
      -- Credits that are missing from their history must be noted there while this key still says when they were spent.
      local credits_raw = credits_place > 0 and raws[counter_count + credits_place]
      if credits_place > 0 and peak > 0 then
        if not credits_raw or #credits_raw < CREDITS_SIZE then break end
        local _, _, _, in_history = read(CREDITS, credits_raw)
        if in_history ~= spent then break end
      end
      local restored = 0
      for checkpoint_at = BILLING_SIZE + 1, #raw - size, CHECKPOINT_SIZE do
        local tag, counted_at, missing = read(CHECKPOINT, raw, checkpoint_at)
        if tag == RESTORED and counted_at >= start then restored = restored + missing end
      end

      -- The last usage bucket, and where the bytes before it end. Without one, `first` is before every window.
      local to = #raw - USAGE_SIZE
      local first, length, sum = -1, 0, 0
      if size > 0 then
        first, length, sum = read(USAGE, raw, to + 1)
        first = written - (written - first) % 2 ^ 40
      end
      lifetime = KEEP_EXPIRY
      if operation == REFUND then
        -- The units must have been used in that bucket, which must be a usual one of this window.
        if first < start or made_first < first or made_last > first + length or length >= MINUTE then break end
        -- Some must be left in it, and no reset, restoration or credit may have a part in the count.
        if sum <= units or sum >= RESET or restored > 0 or had >= MAX_USED or credits_raw then break end
        -- From here on, a refund is a charge of less than nothing.
        units = -units
      else
        local used = had + restored + units
        -- Units that have a time of their own may belong in an earlier bucket.
        if made_first >= 0 or used > (spent < credits and limit or capacity) or used > MAX_USED then break end
        if first < now - now % MINUTE or first < start then
          if size >= MAX_BUCKETS * USAGE_SIZE then break end
          first = now
          sum = 0
          to = #raw
        elseif sum >= RESET or second > first or third > first or fourth > first then
          break
        end
        length = now - first
        local min_kept = now - now % DAY + DAYS_KEPT
        if min_kept < period_end + period_end - start then min_kept = period_end + period_end - start end
        if kept < min_kept then
          kept = min_kept
          -- A key that has spent credits never expires.
          if peak == 0 then lifetime = nil end
        end
      end
      idle = kept - now
      -- `pack` would copy the buckets byte by byte.
      state = pack(BILLING, MAGIC, now, 0, checkpoints, spent, peak, kept, had + units, boundary, second, third, fourth)
        .. sub(raw, BILLING_SIZE + 1, to) .. pack(USAGE, first, length, sum + units)
      local admitted = operation == CHARGE and count or 0
      local used_before = had + restored
      row = pack(BILLING_ROW, admitted, used_before + units, period_end - now, now, 0, spent, used_before, spent)
    else
      break
    end

    if not lifetime then
      local time = idle + 1000 - idle % 500
      lifetime = expiries and expiries[time] or format('%d', time < min_expiry and min_expiry or time)
      if expiries then expiries[time] = lifetime end
    end
    if is_lone then
      if write_receipt then write_receipt(row) end
      if lifetime == KEEP_EXPIRY then
        call('SET', KEYS[1], state, lifetime)
      else
        call('SET', KEYS[1], state, 'PX', lifetime)
      end
      return row
    end
    if lifetime == KEEP_EXPIRY then lifetime = lifetimes[index] or lifetime end
    if is_last == 0 then
      staged = { index, state, lifetime, row, staged }
    else
      raws[index] = state
      lifetimes[index] = lifetime
      while staged do
        raws[staged[1]] = staged[2]
        lifetimes[staged[1]] = staged[3]
        row = row .. staged[4]
        staged = staged[5]
      end
      row_count = row_count + 1
      cursor = offset
      rows[row_count] = row
    end
  end
end

if cursor > #batch then
  local answer = table.concat(rows)
  if write_receipt then write_receipt(answer) end
  for index = written_count + 1, counter_count do
    local key = KEYS[index]
    local raw = raws[index]
    local lifetime = lifetimes[index]
    if lifetime == KEEP_EXPIRY then call('SET', key, raw, lifetime) else call('SET', key, raw, 'PX', lifetime) end
  end
  return answer
end
if is_lone then
  lifetimes = {}
  expiries = {}
end

