-- The usual admission under the two usual algorithms, without a meter's calls, which would cost
-- Redis a fifth more. A shortcut gives exactly what the meter would: the string to store, how long
-- until that is idle, remaining, reset and mark. On anything unusual it gives nothing, and the
-- meter decides.

local function admit_to_window(raw, quota, units)
  local limit, period = quota.limit, quota.period
  local ends = now + period
  if limit > STEPS then ends = ends + -now % ((period + -period % STEPS) / STEPS) end
  local base, total, oldest, kept = 0, 0, ends, ''
  if raw then
    local from, to = LOG_HEADER_SIZE + 1, #raw
    if to < from or (to - LOG_HEADER_SIZE) % ENTRY_SIZE ~= 0 then return end
    local magic, written, block, newest
    magic, written, block, base, oldest = read(LOG_HEAD, raw)
    if magic ~= MAGIC or written + block > now then return end
    newest, total = read(ENTRY, raw, to - ENTRY_SIZE + 1)
    oldest, newest = written + (oldest - written) % 2 ^ 40, written + (newest - written) % 2 ^ 40
    if newest <= now then
      base, oldest = total, ends
    else
      while oldest <= now do
        base, from = select(2, read(ENTRY, raw, from))
        oldest = written + (read(ENTRY, raw, from) - written) % 2 ^ 40
      end
      if newest >= ends then ends, to = newest, to - ENTRY_SIZE end
      kept = sub(raw, from, to)
    end
  end
  local used = (total - base) % 2 ^ 48 + units
  if used > limit then return end
  return pack(WHOLE_LOG, MAGIC, now, 0, base, kept, ends, base + used), ends - now, limit - used, oldest - now, ends
end

local function admit_to_bucket(raw, quota, units)
  local limit, period = quota.limit, quota.period
  local level = units * period -- in units times the period
  if raw then
    if #raw ~= BUCKET_SIZE then return end
    local magic, written, block, drain, fraction, rate = read(BUCKET, raw)
    if magic ~= MAGIC or fraction >= rate or rate ~= limit or written + block > now then return end
    drain = written + drain - now
    if drain >= 0 then level = level + drain * limit + fraction end
  end
  if level > quota.capacity * period or level > 2 ^ 52 then return end
  local fraction, short = level % limit, -level % period
  local drain, top = (level - fraction) / limit, period - short
  return pack(BUCKET, MAGIC, now, 0, drain, fraction, limit), drain,
    quota.capacity - (level + short) / period, (top + -top % limit) / limit, now
end

-- Charges the part at `offset` and those after it in its request, if shortcuts admit them all, and
-- then gives the offset of the next request.
local function admit(offset)
  local operation, last, index, which, count, cost, _, after = read(PART, batch, offset)
  local quota, raw = quotas[which], raws[index]
  local shortcut = quota.algorithm == 0 and admit_to_window or quota.algorithm == 4 and admit_to_bucket
  if not (shortcut and operation == CHARGE and cost > 0 and not quota.most and (raw or is_free(KEYS[index]))) then return end
  local state, idle, remaining, reset, mark = shortcut(raw, quota, cost * count)
  if state and last == 0 then after = admit(after) end
  if not (state and after) then return end
  row_count = row_count + 1
  rows[row_count] = pack(ROW, count, remaining, reset, 0, mark)
  raws[index], lifetimes[index] = state, expiry(now, idle, 0)
  return after
end

-- Most batches end here, which spares Redis making the functions that follow.
repeat
  local after = admit(cursor)
  cursor = after or cursor
  if cursor > #batch then return finish() end
until not after

