-- A bill's spells, in the order of their first units. `billing.rs` has the rules. They stay one string, so that the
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

