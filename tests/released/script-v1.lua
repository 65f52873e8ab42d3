-- Decides a batch of requests, in order, at one instant.
--
-- KEYS     every counter that the batch touches, once each
-- ARGV[1]  HEADER: the time in ms (negative: ask Redis), the least expiry to set, and the offset of
--          the first PART
--          QUOTA records: algorithm, position in its request, limit, period, capacity, block time,
--          and the most units that count as used (0: all do)
--          Four EDGES follow the quota of a window that follows a bill. For slots, the period is their timeout.
--          STATEMENT records of slots, as `holding.rs` describes them
--          PART records, one per limit of a request: operation, 1 if this is the request's last
--          part, index in KEYS, offset of the quota, how many equal requests, cost, mark
--          For slots, the mark is the offset of the statement, or 0.
--
-- Result   ROW records or, if a request failed, { ROW records, the last error }
--          Each request has rows for its last part, then for the one before, and so on:
--            admitted  n > 0, remaining, reset, delay, mark     as the last of n requests saw them
--            the rest  0, used, reset, retry, block left       retry: 0 fits, -1 never can
--            forced    0, used, reset, used before, block left
--          or a single row that starts with -1, if one of its keys is not ours.
--
-- An algorithm makes a meter: these functions, around the state of the counter that it opened
-- last. That state is in upvalues, as a table for each key would double Redis's work. Times are ms.
--   open(raw, quota, key, mark)
--                         -> the counter's time, when its block ends, units used, whether it exists
--   wait(target)          -> how long until the units used, now above `target`, are down to it
--   take(units)           -> units used, the mark that a refund needs, the delay
--   refund(units, mark)   -> units used
--   dump(block left)      -> the string to store, if it is one, and its expiry

local HEADER, QUOTA, PART, ROW = '<ddI4', '<BBddddd', '<BBHI4Hdd', '<ddddd'
local PART_SIZE = 26
local EDGES, STATEMENT = '<dddd', '<ddddd'
local CHARGE, FORCE, REFUND, RESTATE, BLOCK = 0, 2, 3, 4, 5 -- and 1, which only peeks

-- Every stored state opens with MAGIC, the time of its last write, and the block left then.
local MAGIC = 0xF7
-- Then: the units admitted in the window of that write, and in the one before it.
local WINDOW, TWO_WINDOWS = '<BI6I5I6', '<BI6I5I6I6'
-- Or: the time to drain, a further fraction of a ms over the rate, and the rate.
local BUCKET, BUCKET_SIZE = '<BI6I5I6I5I5', 28
-- Or: the running total before a log's first entry, and the entries: when each ends, modulo 2^40,
-- and the running total through it, modulo 2^48. No entry is empty.
local LOG_HEADER, LOG_HEADER_SIZE, ENTRY, ENTRY_SIZE = '<BI6I5I6', 18, '<I5I6', 11
-- A log's header and when its first entry ends; its header, any entries, and its last entry.
local LOG_HEAD, WHOLE_LOG = '<BI6I5I6I5', '<BI6I5I6c0I5I6'

-- Or: a share of slots for each instance: its id, its latest sequence number, all that it has released,
-- what it holds, and when that expires.
local SLOTS_HEADER, SLOTS_HEADER_SIZE, SHARE, SHARE_SIZE = '<BI6I5', 12, '<I6I6I6I6I6', 30
local ONE_SHARE = '<BI6I5I6I6I6I6I6'

-- The mark for a refund of whatever was charged last.
local LATEST = 2 ^ 53

local FOREIGN = 'the key holds something other than a limiter state'

-- Above a limit of this many, sliding-window rounds times up to this many steps in a period.
local STEPS = 64

-- Debt saturates here, which leaves room in six bytes and in `muldiv`.
local MAX_USED = 1e14

local call, pack, read = redis.call, struct.pack, struct.unpack
local format, sub = string.format, string.sub

local KEYS, batch = KEYS, ARGV[1]
-- `cursor` is where the request at hand starts.
local now, least_expiry, cursor = read(HEADER, batch)
if now < 0 then
  local time = call('TIME')
  local micros = time[2] + 0
  now = time[1] * 1000 + (micros - micros % 1000) / 1000
end

-- Each key's string.
local raws = call('MGET', unpack(KEYS))

-- MGET reports a key of another type as missing. One EXISTS usually clears the whole batch.
local strings = 0
for index = 1, #KEYS do
  if raws[index] then strings = strings + 1 end
end
local all_free = strings == #KEYS or call('EXISTS', unpack(KEYS)) == strings

-- The rows so far, each changed key's expiry, and expiries as text: formatting is slow, so they are
-- rounded until most keys of a batch share one. A lone part usually needs none of these tables.
local is_lone, row_count, rows, lifetimes, expiries = #batch - cursor < PART_SIZE, 0, nil, nil, nil
if not is_lone then rows, lifetimes, expiries = {}, {}, {} end

-- The usual admission under the usual algorithms. It gives exactly what their meters would, and
-- stops at the first request that is anything else, which leaves the rest to the driver.
--
-- It is one loop with no functions, because Redis runs this whole text for every call, and making
-- the meters would double the cost of a lone request.
do
  local offset, quota_at, algorithm, limit, period, capacity, most = cursor, nil, nil, nil, nil, nil, nil
  -- The request's earlier parts, which count only if its last is admitted too.
  local staged
  while offset < #batch do
    local operation, last, index, which, count, cost, mark, _
    operation, last, index, which, count, cost, mark, offset = read(PART, batch, offset)
    if which ~= quota_at then
      quota_at, algorithm, _, limit, period, capacity, _, most = which, read(QUOTA, batch, which)
    end
    local raw, units = raws[index], cost * count
    if (operation ~= CHARGE or units == 0) and operation ~= RESTATE then break end
    if most > 0 or not (raw or all_free) then break end

    local state, idle, row
    if algorithm == 0 then -- sliding-window
      local ends = now + period
      if limit > STEPS then ends = ends + -now % ((period + -period % STEPS) / STEPS) end
      local base, total, oldest, kept = 0, 0, ends, ''
      if raw then
        local from, to = LOG_HEADER_SIZE + 1, #raw
        if to < from or (to - LOG_HEADER_SIZE) % ENTRY_SIZE ~= 0 then break end
        local magic, written, block, newest
        magic, written, block, base, oldest = read(LOG_HEAD, raw)
        if magic ~= MAGIC or written + block > now then break end
        newest, total = read(ENTRY, raw, to - ENTRY_SIZE + 1)
        oldest, newest = written + (oldest - written) % 2 ^ 40, written + (newest - written) % 2 ^ 40
        if newest <= now then
          base, oldest = total, ends
        else
          while oldest <= now do
            _, base, from = read(ENTRY, raw, from)
            oldest = written + (read(ENTRY, raw, from) - written) % 2 ^ 40
          end
          if newest >= ends then ends, to = newest, to - ENTRY_SIZE end
          if to > from then kept = sub(raw, from, to) end
        end
      end
      local used = (total - base) % 2 ^ 48 + units
      if used > limit then break end
      state, idle = pack(WHOLE_LOG, MAGIC, now, 0, base, kept, ends, base + used), ends - now
      row = pack(ROW, count, limit - used, oldest - now, 0, ends)
    elseif algorithm == 4 then -- token-bucket
      local level = units * period -- in units times the period
      if raw then
        if #raw ~= BUCKET_SIZE then break end
        local magic, written, block, drain, fraction, rate = read(BUCKET, raw)
        if magic ~= MAGIC or fraction >= rate or rate ~= limit or written + block > now then break end
        drain = written + drain - now
        if drain >= 0 then level = level + drain * limit + fraction end
      end
      if level > capacity * period or level > 2 ^ 52 then break end
      local fraction, short = level % limit, -level % period
      local top = period - short
      idle = (level - fraction) / limit
      state = pack(BUCKET, MAGIC, now, 0, idle, fraction, limit)
      row = pack(ROW, count, capacity - (level + short) / period, (top + -top % limit) / limit, 0, now)
    elseif algorithm == 7 then -- slots, of which no other instance has any
      local id, sequence, released, held, highest = read(STATEMENT, batch, mark)
      if raw then
        if #raw ~= SLOTS_HEADER_SIZE + SHARE_SIZE then break end
        local magic, written, block, owner, known, seen, had, expires = read(ONE_SHARE, raw)
        if magic ~= MAGIC or written + block > now or owner ~= id or known >= sequence or expires <= now then break end
        if released > seen then had = had - (released - seen) end
        if had > held then held = had < highest and had or highest end
      end
      if operation == CHARGE then
        held = held + units
        if held > limit then break end
        row = pack(ROW, 1, limit - held, 0, 0, 0)
      else
        row = pack(ROW, 0, held, 0, 0, 0)
      end
      state, idle = pack(ONE_SHARE, MAGIC, now, 0, id, sequence, released, held, now + period), period
    else
      break
    end

    local time = idle + 1000 - idle % 500
    local lifetime = expiries and expiries[time] or format('%d', time < least_expiry and least_expiry or time)
    if is_lone then
      call('SET', KEYS[1], state, 'PX', lifetime)
      return row
    end
    expiries[time] = lifetime
    if last == 0 then
      staged = { index, state, lifetime, row, staged }
    else
      raws[index], lifetimes[index] = state, lifetime
      while staged do
        raws[staged[1]], lifetimes[staged[1]], row = staged[2], staged[3], row .. staged[4]
        staged = staged[5]
      end
      row_count, cursor = row_count + 1, offset
      rows[row_count] = row
    end
  end
end

if cursor > #batch then
  for index = 1, #KEYS do call('SET', KEYS[index], raws[index], 'PX', lifetimes[index]) end
  return table.concat(rows)
end
if is_lone then rows, lifetimes, expiries = {}, {}, {} end

-- What the meters share.

-- An error while this is set is the server's, such as a full memory, and not one key's.
local writing = false

-- Keeps a state for half a second to a second after it is idle and unblocked. `at` is ahead of
-- `now` after the clock has stepped back.
local function expiry(at, idle, block)
  local time = at - now + (block > idle and block or idle) + 1000
  time = time - time % 500
  local text = expiries[time]
  if not text then
    text = format('%d', time < least_expiry and least_expiry or time)
    expiries[time] = text
  end
  return text
end

-- Quotient and remainder of a * b / c, for operands below 2^47. Exact while the quotient is
-- below 2^53; a larger one is only ever compared with far smaller bounds.
local function muldiv(a, b, c)
  local product = a * b
  if product < 2 ^ 53 then
    local rest = product % c
    return (product - rest) / c, rest
  end
  -- Long multiplication in base 32 keeps every step below 2^53.
  local small, quotient, rest = a % c, 0, 0
  for shift = 45, 0, -5 do
    local step = rest * 32 + small * (math.floor(b / 2 ^ shift) % 32)
    rest = step % c
    quotient = quotient * 32 + (step - rest) / c
  end
  return quotient + (a - small) / c * b, rest
end

-- fixed-window, and the windows that follow a bill. Beyond the edges that came with the quota,
-- windows of the same length go on.
local function fixed_window()
  local at, start, ends, spare, count

  local function open(raw, quota)
    local written, block = 0, 0
    count = 0
    if raw then
      local magic, stop
      magic, written, block, count, stop = read(WINDOW, raw)
      if magic ~= MAGIC or stop <= #raw then error(FOREIGN, 0) end
    end
    at = now > written and now or written
    local edges, edge, length = quota.edges, 0, quota.period
    if edges then
      local index = at < edges[2] and 1 or at < edges[3] and 2 or 3
      edge, length = edges[index], edges[index + 1] - edges[index]
    end
    start = at - (at - edge) % length
    -- A bill's end can be moved later, and then its count is needed again.
    ends, spare = start + length, edges and length or 0
    if start < 0 then start = 0 end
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
    return pack(WINDOW, MAGIC, at, block, count), expiry(at, count > 0 and ends + spare - at or 0, block)
  end

  return { open = open, wait = wait, take = take, refund = refund, dump = dump }
end

-- sliding-counter.
local function sliding_counter()
  local at, start, period, current, previous

  local function used()
    if previous == 0 then return current end
    return current + previous - muldiv(previous, at - start, period)
  end

  local function open(raw, quota)
    local written, block = 0, 0
    period, current, previous = quota.period, 0, 0
    if raw then
      local magic, stop
      magic, written, block, current, previous, stop = read(TWO_WINDOWS, raw)
      if magic ~= MAGIC or stop <= #raw then error(FOREIGN, 0) end
      if quota.most then current, previous = math.min(current, quota.most), math.min(previous, quota.most) end
    end
    at = now > written and now or written
    start = at - at % period
    if start > written then
      current, previous = 0, start - period > written and 0 or current
    end
    return at, written + block, used(), raw
  end

  local function wait(target)
    local left = start + period - at
    if current <= target then return left - muldiv(target - current, period, previous) end
    return left + period - muldiv(target, period, current)
  end

  local function take(units)
    current = current + units
    if current > MAX_USED then current = MAX_USED end
    return used(), start, 0
  end

  local function refund(units, mark)
    if mark == start or mark == LATEST then
      current = math.max(current - units, 0)
    elseif mark == start - period then
      previous = math.max(previous - units, 0)
    end
    return used()
  end

  local function dump(block)
    local idle = start + (current > 0 and 2 or 1) * period - at
    return pack(TWO_WINDOWS, MAGIC, at, block, current, previous), expiry(at, idle, block)
  end

  -- Stepwise, because the reset depends on the count.
  return { open = open, wait = wait, take = take, refund = refund, dump = dump, stepwise = true }
end

-- token-bucket and leaky-bucket. The level is kept as the time it needs to drain:
-- `drain` + `fraction` / `rate` ms, where `rate` is the limit at the last admission.
local function bucket(leaky)
  local MAX_DRAIN = 36525 * 86400000 -- 100 years
  local at, limit, period, drain, fraction, rate, used

  local function recount()
    if drain < 0 then
      drain, fraction, used = 0, 0, 0
      return 0
    end
    if drain >= MAX_DRAIN then drain, fraction = MAX_DRAIN, 0 end
    local whole, rest = muldiv(drain, rate, period)
    rest = rest + fraction + period - 1
    used = whole + (rest - rest % period) / period
    return used
  end

  local function open(raw, quota)
    limit, period = quota.limit, quota.period
    if not raw then
      at, drain, fraction, rate, used = now, 0, 0, math.max(limit, 1), 0
      return now, 0, 0, false
    end
    local magic, written, block, stop
    magic, written, block, drain, fraction, rate, stop = read(BUCKET, raw)
    if magic ~= MAGIC or stop <= #raw or fraction >= rate then error(FOREIGN, 0) end
    -- Debt is capped as of the last write. As of now, it would stay at the cap until all had drained.
    if quota.most then
      local whole, rest = muldiv(quota.most, period, rate)
      if drain > whole or drain == whole and fraction > rest then drain, fraction = whole, rest end
    end
    at = now > written and now or written
    drain = drain - (at - written)
    return at, written + block, recount(), true
  end

  local function wait(target)
    local stays, rest = muldiv(target, period, rate)
    return fraction > rest and drain - stays + 1 or drain - stays
  end

  local function take(units)
    if rate ~= limit then
      local whole, rest = muldiv(drain, rate, limit)
      rest = rest + fraction
      fraction = rest % limit
      drain, rate = whole + (rest - fraction) / limit, limit
    end
    local delay = leaky and (fraction > 0 and drain + 1 or drain) or 0
    local whole, rest = muldiv(units, period, limit)
    drain, fraction, used = drain + whole, fraction + rest, used + units
    if fraction >= limit then drain, fraction = drain + 1, fraction - limit end
    return drain < MAX_DRAIN and used or recount(), at, delay
  end

  local function refund(units, mark)
    local whole, rest = muldiv(units, period, rate)
    whole = whole - math.max(at - mark, 0)
    -- Later requests are already spaced behind a leaky bucket's charge.
    if leaky or whole < 0 then return used end
    drain, fraction = drain - whole, fraction - rest
    if fraction < 0 then drain, fraction = drain - 1, fraction + rate end
    return recount()
  end

  local function dump(block)
    return pack(BUCKET, MAGIC, at, block, drain, fraction, rate), expiry(at, drain, block)
  end

  -- The leaky bucket is stepwise, because every request has its own delay.
  return { open = open, wait = wait, take = take, refund = refund, dump = dump, stepwise = leaky }
end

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
  local function search(least_ends, least_total)
    local low, high, stride = first, last + 1, 1
    while low < high do
      local probe = math.min(low + stride - 1, math.floor((low + high) / 2))
      local ends, total = entry(probe)
      if ends >= least_ends and total >= least_total then
        high = probe
      else
        low, stride = probe + 1, stride * 2
      end
    end
    return low
  end

  -- `head` starts with the header and the first entry, and `foot` ends with the last entry.
  local function open(head, its_quota, foot, count)
    quota, first, kept, last, tail = its_quota, 1, count, count, ''
    if not head then
      at, origin, base, used, newest = now, now, 0, 0, 0
      return now, 0, 0, false
    end
    local magic, written, block
    magic, written, block, base, oldest = read(count > 0 and LOG_HEAD or LOG_HEADER, head)
    if magic ~= MAGIC then error(FOREIGN, 0) end
    at, origin, newest = now > written and now or written, written, 0
    if count > 0 then
      local ends, total = read(ENTRY, foot, #foot - ENTRY_SIZE + 1)
      oldest, newest = written + (oldest - written) % 2 ^ 40, written + (ends - written) % 2 ^ 40
      used = (total - base) % 2 ^ 48
    end
    if newest <= at then
      first, used, origin = count + 1, 0, at
    elseif oldest <= at then
      first = search(at + 1, 0)
      local _, expired = entry(first - 1)
      base, used = (base + expired) % 2 ^ 48, used - expired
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
      last, oldest, newest = last + 1, ends, ends
    elseif ends > newest and units > 0 then
      last, newest = last + 1, ends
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
      kept, last, used = first - 1, first - 1, 0
    else
      used = used - units
      last = search(0, used)
      newest = entry(last)
      kept, tail = last - 1, pack(ENTRY, newest, base + used)
    end
    return used
  end

  local function refund(units, mark)
    if mark == LATEST then return shorten(units) end
    local from = search(mark, 0)
    if from > last or entry(from) ~= mark then return used end
    local held = select(2, entry(from)) - (from > first and select(2, entry(from - 1)) or 0)
    units = math.min(units, held)

    -- Every later total falls too. A refund comes straight after `open`, so the tail is empty.
    local bytes, offset = stored(from, last)
    local entries = {}
    for i = units == held and 1 or 0, last - from do
      local ends, total = read(ENTRY, bytes, offset + i * ENTRY_SIZE)
      entries[#entries + 1] = pack(ENTRY, ends, (total - units) % 2 ^ 48)
    end
    kept, last, tail, used = from - 1, from - 1 + #entries, table.concat(entries), used - units
    if used > 0 then oldest, newest = entry(first), entry(last) end
    return used
  end

  -- The new header and expiry, which stored entries stay, and the entries that follow them.
  local function changes(block)
    return pack(LOG_HEADER, MAGIC, at, block, base), expiry(at, used > 0 and newest - at or 0, block), first, kept, tail
  end

  return open, wait, take, refund, changes
end

-- sliding-window: a log short enough for one string, the header followed by the entries.
local function sliding_window()
  local bytes
  local open_log, wait, take, refund, changes = log(function(from)
    return bytes, LOG_HEADER_SIZE + (from - 1) * ENTRY_SIZE + 1
  end, true)

  local function open(raw, quota)
    bytes = raw
    local count = raw and (#raw - LOG_HEADER_SIZE) / ENTRY_SIZE or 0
    if count % 1 ~= 0 then error(FOREIGN, 0) end
    return open_log(raw, quota, raw, count)
  end

  local function dump(block)
    local header, expires, first, kept, tail = changes(block)
    if first > kept then return header .. tail, expires end
    local from, to = LOG_HEADER_SIZE + (first - 1) * ENTRY_SIZE + 1, LOG_HEADER_SIZE + kept * ENTRY_SIZE
    return header .. sub(bytes, from, to) .. tail, expires
  end

  return { open = open, wait = wait, take = take, refund = refund, dump = dump }
end

-- sliding-log: too long to rewrite for every decision, so it lives in a list, which is changed in
-- place. Element 0 is the header, and every other element is one entry.
local function sliding_log()
  local PUSH_BYTES = 1000 * ENTRY_SIZE -- `unpack` fails at 8,000 values
  local key, length

  local function elements(from, to, size)
    local bytes = table.concat(call('LRANGE', key, format('%d', from), format('%d', to)))
    if #bytes ~= size then error(FOREIGN, 0) end
    return bytes, 1
  end

  local open_log, wait, take, refund, changes = log(function(from, to)
    return elements(from, to, (to - from + 1) * ENTRY_SIZE)
  end, false)

  local function open(_, quota, its_key)
    key, length = its_key, call('LLEN', its_key)
    if length == 0 then return open_log(false, quota, false, 0) end
    local head = elements(0, 1, LOG_HEADER_SIZE + (length > 1 and ENTRY_SIZE or 0))
    return open_log(head, quota, length > 2 and elements(-1, -1, ENTRY_SIZE) or head, length - 1)
  end

  -- The header goes first: Redis checks its memory only at a script's first write, and LTRIM
  -- would pass that check.
  local function dump(block)
    local header, expires, first, kept, tail = changes(block)
    writing = true
    if length == 0 then
      call('RPUSH', key, header)
    else
      local start = format('%d', first - 1)
      call('LSET', key, start, header)
      if first > 1 or kept < length - 1 then call('LTRIM', key, start, format('%d', kept)) end
    end
    call('PEXPIRE', key, expires)
    for start = 1, #tail, PUSH_BYTES do
      local entries = {}
      for offset = start, math.min(start + PUSH_BYTES - 1, #tail), ENTRY_SIZE do
        entries[#entries + 1] = sub(tail, offset, offset + ENTRY_SIZE - 1)
      end
      call('RPUSH', key, unpack(entries))
    end
    writing = false
  end

  return { open = open, wait = wait, take = take, refund = refund, dump = dump, listed = true }
end

-- Requests in flight. Each instance has a share, which it keeps right and alive with its statements.
local function slots()
  local RETRY = 1000
  local at, timeout, id, sequence, released, held
  -- The other instances' live shares as they are stored, their sum, and when the last expires.
  local shares, others, latest

  local function open(raw, quota, _, statement)
    local written, block, new_sequence, new_released, least, most = 0, 0, nil, nil, nil, nil
    timeout, id, sequence, released, held, shares, others, latest = quota.period, nil, -1, nil, 0, {}, 0, 0
    if statement > 0 then id, new_sequence, new_released, least, most = read(STATEMENT, batch, statement) end
    if raw then
      if #raw % SHARE_SIZE ~= SLOTS_HEADER_SIZE then error(FOREIGN, 0) end
      local magic
      magic, written, block = read(SLOTS_HEADER, raw)
      if magic ~= MAGIC then error(FOREIGN, 0) end
    end
    at = now > written and now or written

    for offset = SLOTS_HEADER_SIZE + 1, raw and #raw or 0, SHARE_SIZE do
      local owner, its_sequence, its_released, its_held, expires = read(SHARE, raw, offset)
      if expires > at and owner == id then
        sequence, released, held = its_sequence, its_released, its_held
      elseif expires > at then
        shares[#shares + 1] = sub(raw, offset, offset + SHARE_SIZE - 1)
        others, latest = others + its_held, math.max(latest, expires)
      end
    end
    if id and new_sequence > sequence then
      held = held - math.max(new_released - (released or new_released), 0)
      sequence, released, held = new_sequence, new_released, math.min(math.max(held, least), most)
    end
    return at, written + block, others + held, raw
  end

  local function wait()
    return RETRY
  end

  local function take(units)
    held = held + units
    return others + held, 0, 0
  end

  -- A share of zero stays until it expires, so that an older statement cannot bring its slots back.
  local function dump(block)
    if id then
      shares[#shares + 1] = pack(SHARE, id, sequence, released, held, at + timeout)
      latest = math.max(latest, at + timeout)
    end
    return pack(SLOTS_HEADER, MAGIC, at, block) .. table.concat(shares), expiry(at, latest - at, block)
  end

  return { open = open, wait = wait, take = take, dump = dump }
end

-- Decides the requests that are left, each in turn, and at the end writes the strings that changed.

-- Each algorithm's meter, by the algorithm's number.
local NEW_METER = {
  [0] = sliding_window,
  [1] = sliding_log,
  [2] = sliding_counter,
  [3] = fixed_window,
  [4] = function() return bucket(false) end,
  [5] = function() return bucket(true) end,
  [6] = fixed_window,
  [7] = slots,
}

local quotas = {}
local function quota_at(offset)
  if not quotas[offset] then
    local algorithm, position, limit, period, capacity, block, most, after = read(QUOTA, batch, offset)
    quotas[offset] = {
      algorithm = algorithm, position = position, limit = limit, period = period, capacity = capacity, block = block,
      most = most > 0 and most, edges = algorithm == 6 and { read(EDGES, batch, after) },
    }
  end
  return quotas[offset]
end

-- A request has all its counters open at once, so each position in it has meters of its own. They
-- are made on demand, because Redis runs this whole text for every call.
local meters = {}
local function meter_for(quota)
  local at_position = meters[quota.position] or {}
  local meter = at_position[quota.algorithm]
  if not meter then
    local new = NEW_METER[quota.algorithm] or error('the script has no algorithm ' .. quota.algorithm, 0)
    meter = new()
    meters[quota.position], at_position[quota.algorithm] = at_position, meter
  end
  return meter
end

-- The row for requests that are not admitted. `before` is given for forced ones.
local function report(meter, capacity, cost, at, blocked, used, before)
  local block = blocked > at and blocked - now or 0
  local function wait_for(units)
    return math.max(block, used > capacity - units and at - now + meter.wait(capacity - units) or 0)
  end
  local remaining = block > 0 and 0 or math.max(capacity - used, 0)
  local reset = remaining < capacity and wait_for(remaining + 1) or 0
  local retry = before or cost <= capacity and capacity > 0 and wait_for(cost) or -1
  return pack(ROW, 0, used, reset, retry, block)
end

-- Decides the part at `offset` and those after it in its request. On the way down, `most` shrinks to
-- the number of equal requests that every part has room for; on the way back they are charged.
-- Gives that number, and the offset of the next request.
local function decide(offset, most)
  local operation, last, index, which, count, cost, mark, after = read(PART, batch, offset)
  local quota, raw = quota_at(which), raws[index]
  local meter, capacity = meter_for(quota), quota.capacity
  if not (raw or meter.listed or all_free or call('EXISTS', KEYS[index]) == 0) then error(FOREIGN, 0) end
  local at, blocked, used, exists = meter.open(raw, quota, KEYS[index], mark)

  if quota.most and used > quota.most then used = quota.most end
  local available, fits, changed = capacity - used, most or count, false
  if operation ~= CHARGE or available < cost or blocked > at or capacity == 0 then
    fits = 0
  elseif available < cost * fits then
    fits = (available - available % cost) / cost
  end
  if last == 0 then fits, after = decide(after, fits) end

  if fits > 0 then
    local run, delay = meter.stepwise and 1 or fits, 0
    changed = cost > 0
    for _ = 1, fits, run do
      if changed then used, mark, delay = meter.take(cost * run) end
      row_count = row_count + 1
      rows[row_count] = pack(ROW, run, capacity - used, used > 0 and at - now + meter.wait(used - 1) or 0, delay, mark)
    end
  end
  if fits < count then
    local before = operation == FORCE and used
    if before then
      used, changed = meter.take(math.min(cost * count, MAX_USED)), true
    elseif operation == BLOCK then
      blocked, changed = math.max(blocked, at + cost), true
    elseif operation == RESTATE then
      changed = true
    elseif operation == REFUND and exists then
      used, changed = meter.refund(cost, mark), true
    elseif operation == CHARGE and quota.block > 0 and blocked <= at and cost <= capacity and capacity > 0
      and used + cost > capacity then
      blocked, changed = at + quota.block, true
    end
    if changed and quota.most then
      -- The whole debt is stored, and the answer shows it as the next reader will see it.
      raws[index], lifetimes[index] = meter.dump(blocked > at and blocked - at or 0)
      used, changed = math.min((select(3, meter.open(raws[index], quota, KEYS[index]))), quota.most), false
    end
    row_count = row_count + 1
    rows[row_count] = report(meter, capacity, cost, at, blocked, used, before)
  end
  if changed then raws[index], lifetimes[index] = meter.dump(blocked > at and blocked - at or 0) end
  return fits, after
end

-- Where the rows of the request at hand start.
local first_row, last_problem = 0, nil
local function decide_all()
  while cursor < #batch do
    first_row = row_count + 1
    cursor = select(2, decide(cursor))
  end
end

while true do
  local ok, problem = pcall(decide_all)
  if ok then break end
  problem = type(problem) == 'table' and problem.err or tostring(problem)
  if writing then return redis.error_reply(problem) end
  -- One request's key is not ours: fail that request, and go on with the next.
  row_count, rows[first_row], last_problem = first_row, pack(ROW, -1, 0, 0, 0, 0), problem
  repeat
    local _, last, _, _, _, _, _, after = read(PART, batch, cursor)
    cursor = after
  until last == 1
end

for index = 1, #KEYS do
  if lifetimes[index] then call('SET', KEYS[index], raws[index], 'PX', lifetimes[index]) end
end
local answer = table.concat(rows, '', 1, row_count)
return last_problem and { answer, last_problem } or answer
