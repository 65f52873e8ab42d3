-- Decides a batch of requests, in order, at one instant.
--
-- KEYS     every counter that the batch touches, once each, and then the keys that its bills had in format 1
-- ARGV[1]  HEADER: the time in ms (negative: ask Redis), the least expiry to set, the offset of
--          the first PART, and how many of KEYS are counters
--          QUOTA records: algorithm, position in its request, limit, period, capacity, block time,
--          and the most units that count as used (0: all do). For slots, the period is their timeout.
--          TERMS follow a bill's: the edges of three windows, its credits, the least of them that are
--          spent, and the number of its tag in format 1. Its capacity is the limit and the overage.
--          Details: STATEMENT records of slots, as `share.rs` describes them, and MADE records of
--          bills: which of the old keys is theirs (0: none), when the first and the last unit were
--          used (negative: now), the start and the end of their window, and the credits to give back.
--          A fair charge has a TENANT record: its index in KEYS, its weight, and 1 if the STATEMENT
--          records of the pool and the tenant follow.
--          PART records, one per limit of a request: operation, 1 if this is the request's last
--          part, index in KEYS, offset of the quota, how many equal requests, cost, mark
--          For a charge with details, the mark is their offset. For a forced charge of a
--          fixed window, it is the time from which that is too late to count, or 0.
--
-- Result   ROW records or, if a request failed, { ROW records, the last error }
--          Each request has rows for its last part, then for the one before, and so on:
--            admitted  n > 0, remaining, reset, delay, mark     as the last of n requests saw them
--            the rest  0, used, reset, retry, block left       retry: 0 fits, -1 never can
--            forced    0, used, reset, used before, block left
--            BILL_ROW  n or 0, used, window left, time, block left, credits spent, and the two before
--          After each row of a fair charge comes a SHARE_ROW: what the tenant uses, in how long that
--          has faded, and 1 if its share is short.
--          Or a request has a single row that starts with -1, if one of its keys is not ours.
--
-- An algorithm makes a meter: these functions, around the state of the counter that it opened
-- last. That state is in upvalues, as a table for each key would double Redis's work. Times are ms.
--   open(raw, quota, key, mark)
--                         -> the counter's time, when its block ends, units used, whether it exists,
--                            any units that this request must leave to others, and any other capacity
--   wait(target)          -> how long until the units used, now above `target`, are down to it
--   take(units)           -> units used, the mark that a refund needs, the delay
--   refund(units, mark)   -> units used
--   claim(units, has room, free)
--                         -> whether a refused request's place in line has changed; only slots have this
--   is_mended()           -> whether `open` has changed the state, so that even a refusal must store it
--   admits(cost, n, free) -> how many of n requests that fit the pool are within the tenant's share
--   share_row(cost, free) -> what follows a fair charge's row. The cost is nil unless it is asked about.
--   row(n, block left, operation)
--                         -> a row of its own kind
--   dump(block left)      -> the string to store, if it is one, and its expiry

local HEADER, QUOTA, PART, ROW = '<ddI4H', '<BBddddd', '<BBHI4Hdd', '<ddddd'
local PART_SIZE = 26
local TERMS, STATEMENT, MADE, BILL_ROW = '<ddddddd', '<ddddddd', '<dddddd', '<dddddddd'
local TENANT, SHARE_ROW = '<ddd', '<ddd'
local CHARGE, FORCE, REFUND, RESTATE, BLOCK, UNBLOCK, RESTART, SPENT = 0, 2, 3, 4, 5, 6, 7, 8 -- and 1, which only peeks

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
-- A key with slots taken stays this much longer than its shares, as an outage may keep them from being renewed.
local SLOTS_KEPT = 86400000

-- Or, for a bill: how many looks follow, the credits spent and the most that ever were, until when it is kept, the
-- units since its first pin, and four pins.
-- Then come the looks at keys of format 1, and the spells of its history: when the first unit was
-- used, modulo 2^40, how much later the last one was, and the units. RESET is added to those from before a reset.
local BILL, BILL_SIZE, SPELL, SPELL_SIZE, RESET = '<BI6I5BI6I6I6I6I6I6I6I6', 61, '<I5I4I6', 15, 2 ^ 47
-- Old spells are merged when there are more than this.
local MOST_SPELLS = 80

-- Or: what a tenant had used of a fair bucket at that write.
local RECENT, RECENT_SIZE = '<BI6I5d', 20

-- The mark for a refund of whatever was charged last.
local LATEST = 2 ^ 53

-- These stand for an expiry.
local FOREVER, AS_IT_IS = true, 'KEEPTTL'

local FOREIGN = 'the key holds something other than a limiter state'

-- Above a limit of this many, sliding-window rounds times up to this many steps in a period.
local STEPS = 64

-- Debt saturates here, which leaves room in six bytes and in `muldiv`.
local MAX_USED = 1e14

local call, pack, read = redis.call, struct.pack, struct.unpack
local format, sub = string.format, string.sub

local KEYS, batch = KEYS, ARGV[1]
-- `cursor` is where the request at hand starts.
local now, least_expiry, cursor, counters = read(HEADER, batch)
local is_by_redis = now < 0
if is_by_redis then
  local time = call('TIME')
  local micros = time[2] + 0
  now = time[1] * 1000 + (micros - micros % 1000) / 1000
end

-- Each key's string.
local raws = call('MGET', unpack(KEYS))

-- MGET reports a key of another type as missing. One EXISTS usually clears the whole batch.
local strings = 0
for index = 1, counters do
  if raws[index] then strings = strings + 1 end
end
local all_free = strings == counters or call('EXISTS', unpack(KEYS, 1, counters)) == strings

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
  local offset = cursor
  local quota_at, algorithm, limit, period, capacity, most
  local start, bill_ends, credits, least_spent
  -- The request's earlier parts, which count only if its last is admitted too.
  local staged
  local has_old_keys = false
  for index = counters + 1, #KEYS do has_old_keys = has_old_keys or raws[index] end
  while offset < #batch do
    local operation, last, index, which, count, cost, mark, _
    operation, last, index, which, count, cost, mark, offset = read(PART, batch, offset)
    if which ~= quota_at then
      local terms_at
      quota_at, algorithm, _, limit, period, capacity, _, most, terms_at = which, read(QUOTA, batch, which)
      if algorithm == 6 then _, start, bill_ends, _, credits, least_spent = read(TERMS, batch, terms_at) end
    end
    local raw, units = raws[index], cost * count
    if (operation ~= CHARGE or units == 0) and operation ~= RESTATE then break end
    if most > 0 or not (raw or all_free) then break end

    local state, idle, row, lifetime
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
          -- Setting an expiry is slow, and a log whose last entry grows has the right one.
          if newest >= ends then ends, to, lifetime = newest, to - ENTRY_SIZE, AS_IT_IS end
          if to > from then kept = sub(raw, from, to) end
        end
      end
      local used = (total - base) % 2 ^ 48 + units
      if used > limit then break end
      state, idle = pack(WHOLE_LOG, MAGIC, now, 0, base, kept, ends, base + used), ends - now
      row = pack(ROW, count, limit - used, oldest - now, 0, ends)
    elseif algorithm == 4 or algorithm == 8 then -- token-bucket, plain or fair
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
      local left = capacity - (level + short) / period
      row = pack(ROW, count, left, (top + -top % limit) / limit, 0, now)
      if algorithm == 8 then
        local tenant, weight = read(TENANT, batch, mark)
        local its_raw, refill, recent = raws[tenant], capacity * period / limit, 0
        if its_raw then
          if #its_raw ~= RECENT_SIZE then break end
          local magic, written, block, had = read(RECENT, its_raw)
          if magic ~= MAGIC or written + block > now or not (had >= 0 and had <= MAX_USED) then break end
          if now - written < refill then recent = had * (1 - (now - written) / refill) end
        elseif not all_free then
          break
        end
        local before_last = recent + (units - cost)
        if before_last > 0 and before_last > weight * 2 * (left + cost - capacity / 4) then break end
        local time = refill + 1000 - refill % 500
        local expiry = expiries and expiries[time] or format('%d', time < least_expiry and least_expiry or time)
        its_raw, row = pack(RECENT, MAGIC, now, 0, recent + units), row .. pack(SHARE_ROW, recent + units, refill, 0)
        if is_lone then
          call('SET', KEYS[tenant], its_raw, 'PX', expiry)
        else
          expiries[time], staged = expiry, { tenant, its_raw, expiry, '', staged }
        end
      end
    elseif algorithm == 7 then -- slots, of which no other instance has any
      local id, sequence, released, held, highest = read(STATEMENT, batch, mark)
      if raw then
        if #raw ~= SLOTS_HEADER_SIZE + SHARE_SIZE then break end
        local magic, written, block, owner, known, seen, had = read(ONE_SHARE, raw)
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
      state, idle = pack(ONE_SHARE, MAGIC, now, 0, id, sequence, released, held, now + period), period
      if held > 0 then idle = idle + SLOTS_KEPT end
    elseif algorithm == 6 then -- a bill that has a history, no key of format 1, and no need of credits
      local ends = bill_ends
      local size, old = raw and #raw - BILL_SIZE or 0, has_old_keys and read('<d', batch, mark) or 0
      if size <= 0 or size % SPELL_SIZE ~= 0 or old > 0 and raws[counters + old] then break end
      local magic, written, block, looks, spent, peak, kept, had, pin, second, third, fourth = read(BILL, raw)
      if magic ~= MAGIC or written + block > now or looks > 0 or pin ~= start or now < start or now >= ends then
        break
      end
      local used, to = had + units, #raw - SPELL_SIZE
      if used > (spent < credits and limit or capacity) or used > MAX_USED or peak < least_spent then break end
      local first, _, sum = read(SPELL, raw, to + 1)
      first = written - (written - first) % 2 ^ 40
      if first < now - now % 60000 or first < start then
        if size >= MOST_SPELLS * SPELL_SIZE then break end
        first, sum, to = now, 0, #raw
      elseif sum >= RESET or second > first or third > first or fourth > first then
        break
      end
      lifetime = AS_IT_IS
      if kept < ends + ends - start then kept, lifetime = ends + ends - start, nil end
      idle, lifetime = kept - now, peak > 0 and AS_IT_IS or lifetime
      -- `pack` would copy the spells byte by byte.
      state = pack(BILL, MAGIC, now, 0, 0, spent, peak, kept, used, pin, second, third, fourth)
        .. sub(raw, BILL_SIZE + 1, to) .. pack(SPELL, first, now - first, sum + units)
      row = pack(BILL_ROW, count, used, ends - now, now, 0, spent, had, spent)
    else
      break
    end

    if not lifetime then
      local time = idle + 1000 - idle % 500
      lifetime = expiries and expiries[time] or format('%d', time < least_expiry and least_expiry or time)
      if expiries then expiries[time] = lifetime end
    end
    if is_lone then
      if lifetime == AS_IT_IS then call('SET', KEYS[1], state, lifetime) return row end
      call('SET', KEYS[1], state, 'PX', lifetime)
      return row
    end
    if lifetime == AS_IT_IS then lifetime = lifetimes[index] or lifetime end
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
  for index = 1, counters do
    local key, raw, lifetime = KEYS[index], raws[index], lifetimes[index]
    if lifetime == AS_IT_IS then call('SET', key, raw, lifetime) else call('SET', key, raw, 'PX', lifetime) end
  end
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

-- fixed-window.
local function fixed_window()
  local at, start, ends, count

  local function open(raw, quota)
    local written, block = 0, 0
    count = 0
    if raw then
      local magic, stop
      magic, written, block, count, stop = read(WINDOW, raw)
      if magic ~= MAGIC or stop <= #raw then error(FOREIGN, 0) end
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

  local function refund(units, mark)
    if mark == start or mark == LATEST then count = math.max(count - units, 0) end
    return count
  end

  local function dump(block)
    return pack(WINDOW, MAGIC, at, block, count), expiry(at, count > 0 and ends - at or 0, block)
  end

  return { open = open, wait = wait, take = take, refund = refund, dump = dump }
end

-- A bill's spells, in the order of their first units. `history.rs` has the rules. They stay one string, so that the
-- usual change reads only the last of them.
local function history()
  local MINUTE, HOUR, DAY = 60000, 3600000, 86400000
  -- A longer spell, which only a count of format 1 makes, is stored as this and its length in seconds.
  local LONG = 3e9
  -- No spell starts after `at`. `used` is the sum of those since `start`, but for any from before a reset.
  local spells, at, pins, start, used

  local function count()
    return #spells / SPELL_SIZE
  end

  local function get(index)
    local first, length, units = read(SPELL, spells, (index - 1) * SPELL_SIZE + 1)
    first = at - (at - first) % 2 ^ 40
    if length >= LONG then length = (length - LONG) * 1000 + 999 end
    return first, first + length, units % RESET, units >= RESET
  end

  local function encode(first, last, units, is_reset)
    local length = last - first
    if length >= LONG then length = LONG + math.floor(length / 1000) end
    return pack(SPELL, first, length, math.min(units, MAX_USED) + (is_reset and RESET or 0))
  end

  -- Puts `text` in place of whatever is between these two spells.
  local function splice(before, after, text)
    spells = sub(spells, 1, before * SPELL_SIZE) .. text .. sub(spells, (after - 1) * SPELL_SIZE + 1)
  end

  -- The last spell that had started by this time, or 0.
  local function place_of(time)
    local index = count()
    while index > 0 and get(index) > time do index = index - 1 end
    return index
  end

  local function sum(from, to, with_reset)
    local total = 0
    for index = count(), 1, -1 do
      local first, last, units, is_reset = get(index)
      if first < from then break end
      if last < to and (with_reset or not is_reset) then total = math.min(total + units, MAX_USED) end
    end
    return total
  end

  local function can_be_one(first, last, grain)
    if first - first % grain ~= last - last % grain then return false end
    for _, pin in ipairs(pins) do
      if first < pin and pin <= last then return false end
    end
    return true
  end

  local function tidy(keep)
    -- `text` is the spell at hand as it is stored, until another has merged with it.
    local kept, first, last, units, is_reset, text = {}, nil, nil, nil, nil, nil
    for index = 1, count() do
      local its_first, its_last, its_units, its_reset = get(index)
      local latest = last and last > its_last and last or its_last
      local age = at - latest
      local grain = age < 10 * MINUTE and MINUTE or age < 12 * HOUR and HOUR or age < 35 * DAY and DAY or 30 * DAY
      if at - its_last < keep then
        if first and latest - first < grain and is_reset == its_reset and can_be_one(first, latest, grain) then
          last, units, text = latest, units + its_units, nil
        else
          if first then kept[#kept + 1] = text or encode(first, last, units, is_reset) end
          first, last, units, is_reset = its_first, its_last, its_units, its_reset
          text = sub(spells, (index - 1) * SPELL_SIZE + 1, index * SPELL_SIZE)
        end
      end
    end
    if first then kept[#kept + 1] = text or encode(first, last, units, is_reset) end
    spells = table.concat(kept)
  end

  local function pin(time)
    local place = 1
    while place < #pins and pins[place] ~= time do place = place + 1 end
    table.remove(pins, place)
    table.insert(pins, 1, time)
  end

  local self = { sum = sum }

  -- `since_pin` is the stored sum since the first pin.
  function self.open(text, time, its_pins, since_pin, window_start)
    spells, at, pins, start = text, time, its_pins, window_start
    used = pins[1] == start and since_pin or sum(start, math.huge)
  end

  function self.used()
    return used
  end

  -- The units belong to the window `from` one time `to` another. Spells are dropped when they are `keep` old.
  function self.add(first, last, units, from, to, keep)
    if units == 0 then return end
    if from < start then
      pin(to)
      pin(from)
    end
    pin(start)
    if first >= start then used = math.min(used + units, MAX_USED) end
    local index = place_of(first)
    if index > 0 then
      local its_first, its_last, its_units, is_reset = get(index)
      if not is_reset and can_be_one(its_first, math.max(last, its_last), MINUTE) then
        return splice(index - 1, index + 1, encode(its_first, math.max(last, its_last), its_units + units))
      end
    end
    splice(index, index + 1, encode(first, last, units))
    if count() > MOST_SPELLS then tidy(keep) end
  end

  function self.remove(time, units, from, to)
    local was_full = used == MAX_USED
    local function take_from(index)
      local first, last, had, is_reset = get(index)
      local taken = math.min(units, had)
      splice(index - 1, index + 1, taken < had and encode(first, last, had - taken, is_reset) or '')
      units = units - taken
      if first >= start and not is_reset then used = used - taken end
    end
    local place = place_of(time)
    local index = place
    while index > 0 and select(2, get(index)) < time do index = index - 1 end
    if index == 0 then index = place end
    local later = count() - index
    while units > 0 and index > 0 and select(2, get(index)) >= from do
      take_from(index)
      index = index - 1
    end
    index = count() - later + 1
    while units > 0 and index <= count() and get(index) < to do take_from(index) end
    if was_full then used = sum(start, math.huge) end
  end

  function self.restart()
    local marked = {}
    for index = 1, count() do
      local first, last, units = get(index)
      marked[index] = encode(first, last, units, true)
    end
    spells, used = table.concat(marked), 0
  end

  -- The spells, and the sum since the first pin.
  function self.dump()
    return spells, pins[1] == start and used or sum(pins[1], math.huge)
  end

  return self
end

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
    is_mended = function() return is_mended end,
  }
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
--
-- An instance whose waiter is refused leaves a claim, and later comers must leave room for it. A claim is stored as a
-- share that holds nothing, with CLAIM and its cost in place of the sequence number. The oldest is stored first.
local function slots()
  local RETRY, CLAIM_TIMEOUT, CLAIM, CLOSING = 1000, 300, 2 ^ 47, 2 ^ 48 - 1
  local at, step_back, timeout, id, sequence, released, held, claimant
  -- The other live shares and claims as they are stored, their sum, when the last expires, and where our claim stands.
  local shares, others, latest, place

  local function open(raw, quota, _, statement)
    local written, block, ahead, horizon = 0, 0, 0, math.huge
    local new_sequence, new_released, least, most
    timeout, id, sequence, released, held, shares, others, latest, place = quota.period, nil, -1, nil, 0, {}, 0, 0, nil
    if statement > 0 then
      id, new_sequence, new_released, least, most, horizon, claimant = read(STATEMENT, batch, statement)
    end
    if raw then
      if #raw % SHARE_SIZE ~= SLOTS_HEADER_SIZE then error(FOREIGN, 0) end
      local magic
      magic, written, block = read(SLOTS_HEADER, raw)
      if magic ~= MAGIC then error(FOREIGN, 0) end
    end
    -- When Redis's clock steps back, every expiry goes back with it. The instances' own clocks only differ.
    step_back = is_by_redis and written > now and written - now or 0
    written = written - step_back
    at = now > written and now or written
    if horizon > at then horizon = at end

    for offset = SLOTS_HEADER_SIZE + 1, raw and #raw or 0, SHARE_SIZE do
      local owner, its_sequence, its_released, its_held, expires = read(SHARE, raw, offset)
      local share = sub(raw, offset, offset + SHARE_SIZE - 1)
      local is_claim = its_sequence >= CLAIM and its_sequence < CLOSING
      if step_back > 0 then
        expires = math.max(expires - step_back, 0)
        share = pack(SHARE, owner, its_sequence, its_released, its_held, expires)
      end
      if owner == id then
        sequence, released, held = its_sequence, its_released, its_held
      elseif expires > (is_claim and at or horizon) then
        shares[#shares + 1] = share
        others, latest = others + its_held, math.max(latest, expires)
        if is_claim and id and owner == claimant then
          place = #shares
        elseif is_claim and id and not place then
          ahead = ahead + its_sequence - CLAIM
        end
      elseif not id then
        -- Only a statement knows of outages, in which a live share can expire.
        shares[#shares + 1] = share
      end
    end
    if id and new_sequence > sequence then
      held = held - (new_released - (released or new_released) + 2 ^ 47) % 2 ^ 48 + 2 ^ 47
      sequence, released, held = new_sequence, new_released, math.min(math.max(held, least), most)
    end
    -- Nobody waits any more for an acquire that comes after its share has closed.
    if sequence == CLOSING then ahead, claimant = MAX_USED, -1 end
    return at, written + block, others + held, raw, ahead
  end

  local function wait()
    return RETRY
  end

  local function take(units)
    held = held + units
    if place then table.remove(shares, place) end
    return others + held, 0, 0
  end

  local function claim(units, has_room)
    if not id or claimant < 0 then return false end
    -- Two waiters that were each first in one of two lines would hold each other up for good.
    if has_room then return place and table.remove(shares, place) end
    shares[place or #shares + 1] = pack(SHARE, claimant, CLAIM + units, 0, 0, at + CLAIM_TIMEOUT)
    return true
  end

  -- A share of zero stays until it expires, so that an older statement cannot bring its slots back.
  local function dump(block)
    if id then
      shares[#shares + 1] = pack(SHARE, id, sequence, released, held, at + timeout)
      latest = math.max(latest, at + timeout)
    end
    local idle = math.max(latest - at, 0) + (others + held > 0 and SLOTS_KEPT or 0)
    return pack(SLOTS_HEADER, MAGIC, at, block) .. table.concat(shares), expiry(at, idle, block)
  end

  local function is_mended()
    return step_back > 0
  end

  return { open = open, wait = wait, take = take, claim = claim, is_mended = is_mended, dump = dump }
end

-- A pool that tenants share. `fair.rs` has the rule.

-- What a tenant has lately used of a bucket. It fades evenly from the last change, in the time in which that refills.
local function fading()
  local at, written, had, used, refill

  local function open(raw, quota)
    written, had, used = 0, 0, 0
    refill = quota.capacity * quota.period / math.max(quota.limit, 1)
    if raw then
      local magic, _
      if #raw == RECENT_SIZE then magic, written, _, had = read(RECENT, raw) end
      if magic ~= MAGIC or not (had >= 0 and had <= MAX_USED) then error(FOREIGN, 0) end
    end
    at = now > written and now or written
    if at - written < refill then used = had * (1 - (at - written) / refill) end
    return at, 0, used
  end

  local function take(units)
    used = math.min(math.max(used + units, 0), MAX_USED)
    written, had = at, used
    return used
  end

  local function refund(units)
    return take(-units)
  end

  local function fades_in()
    return math.max(refill - (at - written), 0)
  end

  local function dump()
    return pack(RECENT, MAGIC, written, 0, had), expiry(at, fades_in(), 0)
  end

  return { open = open, take = take, refund = refund, fades_in = fades_in, dump = dump }
end

local function fair(is_slots)
  local pool, tenant = is_slots and slots() or bucket(false), is_slots and slots() or fading()
  -- `used` is the tenant's. The other two are what waiters of other instances have claimed of it, and of the pool.
  local capacity, index, weight, used, its_ahead, ahead
  local self = { wait = pool.wait }

  function self.open(raw, quota, key, details)
    local has_statements, statement, _
    index, weight, has_statements, statement = read(TENANT, batch, details)
    if not (raws[index] or all_free or call('EXISTS', KEYS[index]) == 0) then error(FOREIGN, 0) end
    local second = statement + struct.size(STATEMENT)
    _, _, used, _, its_ahead = tenant.open(raws[index], quota, key, second * has_statements)
    local at, blocked, in_pool, exists, pool_ahead = pool.open(raw, quota, key, statement * has_statements)
    capacity, its_ahead, ahead = quota.capacity, its_ahead or 0, pool_ahead or 0
    return at, blocked, in_pool, exists or raws[index], ahead
  end

  -- Whether a request is within the share after so many units `more` have gone to the tenant.
  local function allows(cost, free, more)
    local spare = is_slots and 4 * (free - more - cost) or 2 * (free - more - capacity / 4)
    return used + more + its_ahead <= weight * math.max(spare, 0)
  end

  function self.admits(cost, count, free)
    local admitted = 0
    while admitted < count and allows(cost, free, cost * admitted) do admitted = admitted + 1 end
    return admitted
  end

  function self.take(units)
    used = tenant.take(units)
    return pool.take(units)
  end

  -- An estimate has to be high here, so all that it did not use comes back.
  function self.refund(units)
    used = tenant.refund(units)
    return pool.refund(units, LATEST)
  end

  function self.share_row(cost, free)
    local is_short = cost and not allows(cost, free - ahead, 0)
    return pack(SHARE_ROW, used, is_slots and 0 or tenant.fades_in(), is_short and 1 or 0)
  end

  function self.dump(block)
    raws[index], lifetimes[index] = tenant.dump(0)
    return pool.dump(block)
  end

  if is_slots then
    -- A tenant that holds slots already waits only among its own, so that a flood stands in front of nobody else.
    function self.claim(cost, has_room, free)
      local has_changed = tenant.claim(cost, allows(cost, free, 0))
      return pool.claim(cost, has_room or used > 0) or has_changed
    end

    function self.is_mended()
      return pool.is_mended() or tenant.is_mended()
    end
  end

  return self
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
  [6] = bill,
  [7] = slots,
  [8] = function() return fair(false) end,
  [9] = function() return fair(true) end,
}

local quotas = {}
local function quota_at(offset)
  if not quotas[offset] then
    local algorithm, position, limit, period, capacity, block, most, after = read(QUOTA, batch, offset)
    quotas[offset] = {
      algorithm = algorithm, position = position, limit = limit, period = period, capacity = capacity, block = block,
      most = most > 0 and most, terms = algorithm == 6 and { read(TERMS, batch, after) },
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
  local meter = meter_for(quota)
  if not (raw or meter.listed or all_free or call('EXISTS', KEYS[index]) == 0) then error(FOREIGN, 0) end
  local at, blocked, used, exists, ahead, capacity = meter.open(raw, quota, KEYS[index], mark)
  capacity = capacity or quota.capacity

  if quota.most and used > quota.most then used = quota.most end
  local available, fits, changed = capacity - used - (ahead or 0), most or count, false
  if operation ~= CHARGE or available < cost or blocked > at or capacity == 0 then
    fits = 0
  elseif available < cost * fits then
    fits = (available - available % cost) / cost
  end
  if fits > 0 and meter.admits then fits = meter.admits(cost, fits, available) end
  if last == 0 then fits, after = decide(after, fits) end

  if fits > 0 then
    local run, delay, its_mark = meter.stepwise and 1 or fits, 0, 0
    changed = cost > 0
    for _ = 1, fits, run do
      if changed then used, its_mark, delay = meter.take(cost * run) end
      row_count = row_count + 1
      rows[row_count] = meter.row and meter.row(run, 0)
        or pack(ROW, run, capacity - used, used > 0 and at - now + meter.wait(used - 1) or 0, delay, its_mark)
      if meter.share_row then rows[row_count] = rows[row_count] .. meter.share_row() end
    end
  end
  if fits < count then
    local before = operation == FORCE and used
    if before then
      -- Late units must not land in the window after their own.
      changed = quota.algorithm ~= 3 or mark == 0 or at < mark
      if changed then used = meter.take(math.min(cost * count, MAX_USED)) end
    elseif operation == BLOCK then
      blocked, changed = math.max(blocked, at + cost), true
    elseif operation == UNBLOCK and blocked > at then
      blocked, changed = 0, true
    elseif operation == RESTART and exists then
      meter.restart()
      blocked, changed = 0, true
    elseif operation == RESTATE then
      changed = true
    elseif operation == REFUND and exists then
      used, changed = meter.refund(cost, mark), true
    elseif operation == CHARGE and quota.block > 0 and blocked <= at and cost <= capacity and capacity > 0
      and used + cost > capacity then
      blocked, changed = at + quota.block, true
    elseif operation == CHARGE and meter.claim and blocked <= at and cost <= capacity then
      changed = meter.claim(cost, available >= cost, available)
      -- What is left to others shows as used.
      if available < cost then used = math.max(used, capacity - cost + 1) end
    end
    changed = changed or operation == CHARGE and meter.is_mended and meter.is_mended()
    if changed and quota.most and not meter.row then
      -- The whole debt is stored, and the answer shows it as the next reader will see it.
      raws[index], lifetimes[index] = meter.dump(blocked > at and blocked - at or 0)
      used, changed = math.min((select(3, meter.open(raws[index], quota, KEYS[index], mark))), quota.most), false
    end
    row_count = row_count + 1
    rows[row_count] = meter.row and meter.row(0, blocked > at and blocked - now or 0, operation)
      or report(meter, capacity, cost, at, blocked, used, before)
    if meter.share_row then
      rows[row_count] = rows[row_count] .. meter.share_row(not before and cost, capacity - used)
    end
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
  local lifetime = lifetimes[index]
  if lifetime == FOREVER then
    call('SET', KEYS[index], raws[index])
  elseif lifetime == AS_IT_IS then
    call('SET', KEYS[index], raws[index], AS_IT_IS)
  elseif lifetime then
    call('SET', KEYS[index], raws[index], 'PX', lifetime)
  end
end
local answer = table.concat(rows, '', 1, row_count)
return last_problem and { answer, last_problem } or answer
