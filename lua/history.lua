-- A billing period's usage buckets, in the order of their first units. `usage_history.rs` has the rules. They stay
-- one string, so that the usual change reads only the last of them.
local function history()
  local HOUR = 3600000
  -- A longer bucket, which only a count of format 1 makes, is stored as this and its length in seconds.
  local LONG = 3e9
  -- No bucket starts after `at`. `used` is the sum of those since `start`, except for any from before a reset.
  local buckets, at, boundaries, start, used

  local function count()
    return #buckets / USAGE_SIZE
  end

  local function get(index)
    local first, length, units = read(USAGE, buckets, (index - 1) * USAGE_SIZE + 1)
    first = at - (at - first) % 2 ^ 40
    if length >= LONG then length = (length - LONG) * 1000 + 999 end
    return first, first + length, units % RESET, units >= RESET
  end

  local function encode(first, last, units, is_reset)
    local length = last - first
    if length >= LONG then length = LONG + math.floor(length / 1000) end
    return pack(USAGE, first, length, math.min(units, MAX_USED) + (is_reset and RESET or 0))
  end

  -- Puts `text` in place of whatever is between these two buckets.
  local function splice(last_kept, next_kept, text)
    buckets = sub(buckets, 1, last_kept * USAGE_SIZE) .. text .. sub(buckets, (next_kept - 1) * USAGE_SIZE + 1)
  end

  -- The last bucket that had started by this time, or 0.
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

  local function can_merge(first, last, granularity)
    if first - first % granularity ~= last - last % granularity then return false end
    for _, boundary in ipairs(boundaries) do
      if first < boundary and boundary <= last then return false end
    end
    return true
  end

  local function compact(keep)
    -- `text` is the bucket at hand as it is stored, until another has merged with it.
    local kept = {}
    local first
    local last
    local units
    local is_reset
    local text
    for index = 1, count() do
      local its_first, its_last, its_units, its_reset = get(index)
      local latest = last and last > its_last and last or its_last
      local age = at - latest
      local granularity = age < 10 * MINUTE and MINUTE or age < 12 * HOUR and HOUR
        or age < DAYS_KEPT and DAY or 30 * DAY
      if at - its_last < keep then
        if first and latest - first < granularity and is_reset == its_reset
          and can_merge(first, latest, granularity) then
          last = latest
          units = units + its_units
          text = nil
        else
          if first then kept[#kept + 1] = text or encode(first, last, units, is_reset) end
          first = its_first
          last = its_last
          units = its_units
          is_reset = its_reset
          text = sub(buckets, (index - 1) * USAGE_SIZE + 1, index * USAGE_SIZE)
        end
      end
    end
    if first then kept[#kept + 1] = text or encode(first, last, units, is_reset) end
    buckets = table.concat(kept)
  end

  local function keep_boundary(time)
    local place = 1
    while place < #boundaries and boundaries[place] ~= time do place = place + 1 end
    table.remove(boundaries, place)
    table.insert(boundaries, 1, time)
  end

  local self = { sum = sum }

  -- `since_boundary` is the stored sum since the first boundary.
  function self.open(text, time, its_boundaries, since_boundary, window_start)
    buckets = text
    at = time
    boundaries = its_boundaries
    start = window_start
    used = boundaries[1] == start and since_boundary or sum(start, math.huge)
  end

  -- The units that count against the limit, in the buckets that started `from` one time and by another.
  function self.sum_started_by(from, time)
    local total = 0
    for index = place_of(time), 1, -1 do
      local first, _, units, is_reset = get(index)
      if first < from then break end
      if not is_reset then total = total + units end
    end
    return total
  end

  function self.used()
    return used
  end

  -- The units belong to the window `from` one time `to` another. Buckets are dropped when they are `keep` old.
  function self.add(first, last, units, from, to, keep)
    if units == 0 then return end
    if from < start then
      keep_boundary(to)
      keep_boundary(from)
    end
    keep_boundary(start)
    if first >= start then used = math.min(used + units, MAX_USED) end
    local index = place_of(first)
    if index > 0 then
      local its_first, its_last, its_units, is_reset = get(index)
      if not is_reset and can_merge(its_first, math.max(last, its_last), MINUTE) then
        return splice(index - 1, index + 1, encode(its_first, math.max(last, its_last), its_units + units))
      end
    end
    splice(index, index + 1, encode(first, last, units))
    if count() > MAX_BUCKETS then compact(keep) end
  end

  -- Takes up to so many units from one bucket, and returns how many.
  local function take_from(index, units)
    local first, last, had, is_reset = get(index)
    local taken = math.min(units, had)
    splice(index - 1, index + 1, taken < had and encode(first, last, had - taken, is_reset) or '')
    if first >= start and not is_reset then used = used == MAX_USED and sum(start, math.huge) or used - taken end
    return taken
  end

  -- The last bucket that covers this time, or 0.
  local function place_covering(time)
    local index = place_of(time)
    while index > 0 and select(2, get(index)) < time do index = index - 1 end
    return index
  end

  -- Takes up to so many units from the bucket that covers this time, and returns how many.
  function self.remove_at(time, units)
    local index = place_covering(time)
    return index > 0 and take_from(index, units) or 0
  end

  -- Does the same, and takes the rest from the window's earlier buckets, and then from its later ones.
  function self.remove(time, units, from, to)
    local left = units
    local index = place_covering(time)
    if index == 0 then index = place_of(time) end
    local later = count() - index
    while left > 0 and index > 0 and select(2, get(index)) >= from do
      left = left - take_from(index, left)
      index = index - 1
    end
    index = count() - later + 1
    while left > 0 and index <= count() and get(index) < to do left = left - take_from(index, left) end
    return units - left
  end

  -- Moves up to so many of the window's latest units since its reset to the `other` history, and returns how many.
  function self.move(units, other, from, to, keep)
    local left = units
    for index = count(), 1, -1 do
      local first, last, _, is_reset = get(index)
      if left == 0 or first < from then break end
      if last < to and not is_reset then
        local taken = take_from(index, left)
        other.add(first, last, taken, from, to, keep)
        left = left - taken
      end
    end
    return units - left
  end

  function self.text()
    return buckets
  end

  function self.restart()
    local marked = {}
    for index = 1, count() do
      local first, last, units = get(index)
      marked[index] = encode(first, last, units, true)
    end
    buckets = table.concat(marked)
    used = 0
  end

  -- The buckets, and the sum since the first boundary.
  function self.dump()
    return buckets, boundaries[1] == start and used or sum(boundaries[1], math.huge)
  end

  return self
end

