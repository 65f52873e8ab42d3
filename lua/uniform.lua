-- The usual batch of a busy service: one request for each key, all with the same cost under one sliding window. What
-- is the same for every key is worked out once. It gives exactly what `shortcut.lua` would, and leaves the rest of the
-- batch to that as soon as a request is not simply admitted.

-- The keys up to this index have been written already.
local written_count = 0
if is_uniform == 1 then
  local _, _, _, quota_offset, _, cost = read(PART, batch, cursor)
  local _, _, limit, period = read(QUOTA, batch, quota_offset)
  local ends = now + period
  if limit > STEPS then ends = ends + -now % ((period + -period % STEPS) / STEPS) end
  local time = ends - now + 1000 - (ends - now) % 500
  local lifetime = format('%d', time < min_expiry and min_expiry or time)
  local new_log = pack(WHOLE_LOG, MAGIC, now, 0, 0, '', ends, cost)
  local new_row = pack(ROW, 1, limit - cost, ends - now, 0, ends)

  for index = 1, cost <= limit and counter_count or 0 do
    local raw = raws[index]
    if raw then
      local from = LOG_HEADER_SIZE + 1
      local to = #raw
      if to < from or (to - LOG_HEADER_SIZE) % ENTRY_SIZE ~= 0 then break end
      local magic, written, block, base, oldest, total = read(LOG_START, raw)
      if magic ~= MAGIC or written + block > now then break end
      oldest = written + (oldest - written) % 2 ^ 40
      local newest = oldest
      if to > LOG_HEADER_SIZE + ENTRY_SIZE then
        newest, total = read(ENTRY, raw, to - ENTRY_SIZE + 1)
        newest = written + (newest - written) % 2 ^ 40
      end
      if newest <= now then
        base = total
        oldest = ends
        from = to + 1
      end
      while oldest <= now do
        _, base, from = read(ENTRY, raw, from)
        oldest = written + (read(ENTRY, raw, from) - written) % 2 ^ 40
      end
      local used = (total - base) % 2 ^ 48 + cost
      if used > limit then break end
      if newest >= ends then
        local kept = sub(raw, from, to - ENTRY_SIZE)
        call('SET', KEYS[index], pack(WHOLE_LOG, MAGIC, now, 0, base, kept, newest, base + used), KEEP_EXPIRY)
      else
        newest = ends
        local kept = sub(raw, from)
        call('SET', KEYS[index], pack(WHOLE_LOG, MAGIC, now, 0, base, kept, ends, base + used), 'PX', lifetime)
      end
      rows[index] = pack(ROW, 1, limit - used, oldest - now, 0, newest)
    else
      -- MGET reports a key of another type as missing, and NX leaves such a key alone.
      if not call('SET', KEYS[index], new_log, 'PX', lifetime, 'NX') then break end
      rows[index] = new_row
    end
    written_count = index
  end
  if written_count == counter_count then return table.concat(rows) end
  row_count = written_count
  cursor = cursor + written_count * PART_SIZE
end

