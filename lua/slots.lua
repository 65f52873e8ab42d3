-- Requests in flight. Each instance has a holding, which it keeps right and alive with its statements.
--
-- An instance whose waiter is refused leaves a claim, and later comers must leave room for it. A claim is stored as a
-- holding that holds nothing, with CLAIM and its cost in place of the sequence number. The oldest is stored first.
local function slots()
  local RETRY = 1000
  local CLAIM_TIMEOUT = 300
  local CLAIM = 2 ^ 47
  local CLOSING = 2 ^ 48 - 1
  local at, step_back, timeout, id, sequence, released, held, claimant
  -- The other live holdings and claims as they are stored, their sum, when the last expires, and where our claim
  -- stands.
  local holdings, others, latest, place

  local function open(raw, quota, _, statement)
    local written = 0
    local block = 0
    local reserved = 0
    local horizon = math.huge
    local new_sequence, new_released, min_held, max_held
    timeout = quota.period
    id = nil
    sequence = -1
    released = nil
    held = 0
    holdings = {}
    others = 0
    latest = 0
    place = nil
    if statement > 0 then
      id, new_sequence, new_released, min_held, max_held, horizon, claimant = read(STATEMENT, batch, statement)
    end
    if raw then
      if #raw % HOLDING_SIZE ~= SLOTS_HEADER_SIZE then error(FOREIGN, 0) end
      local magic
      magic, written, block = read(SLOTS_HEADER, raw)
      if magic ~= MAGIC then error(FOREIGN, 0) end
    end
    -- When the clock steps back, every expiry goes back with it.
    step_back = written - now > (is_by_redis and 0 or MAX_CLOCK_SKEW) and written - now or 0
    written = written - step_back
    at = now > written and now or written
    if horizon > at then horizon = at end

    for offset = SLOTS_HEADER_SIZE + 1, raw and #raw or 0, HOLDING_SIZE do
      local owner, its_sequence, its_released, its_held, expires = read(HOLDING, raw, offset)
      local holding = sub(raw, offset, offset + HOLDING_SIZE - 1)
      local is_claim = its_sequence >= CLAIM and its_sequence < CLOSING
      if step_back > 0 then
        expires = math.max(expires - step_back, 0)
        holding = pack(HOLDING, owner, its_sequence, its_released, its_held, expires)
      end
      if owner == id then
        sequence = its_sequence
        released = its_released
        held = its_held
      elseif expires > (is_claim and at or horizon) then
        holdings[#holdings + 1] = holding
        others = others + its_held
        latest = math.max(latest, expires)
        if is_claim and id and owner == claimant then
          place = #holdings
        elseif is_claim and id and not place then
          reserved = reserved + its_sequence - CLAIM
        end
      elseif not id then
        -- Only a statement knows of outages, in which a live holding can expire.
        holdings[#holdings + 1] = holding
      end
    end
    if id and new_sequence > sequence then
      held = held - (new_released - (released or new_released) + 2 ^ 47) % 2 ^ 48 + 2 ^ 47
      sequence = new_sequence
      released = new_released
      held = math.min(math.max(held, min_held), max_held)
    end
    -- Nobody waits any more for an acquire that comes after its holding has closed.
    if sequence == CLOSING then
      reserved = MAX_USED
      claimant = -1
    end
    return at, written + block, others + held, raw, reserved
  end

  local function wait()
    return RETRY
  end

  local function take(units)
    held = held + units
    if place then table.remove(holdings, place) end
    return others + held, 0, 0
  end

  local function claim(units, has_room)
    if not id or claimant < 0 then return false end
    -- Two waiters that were each first in one of two lines would hold each other up for good.
    if has_room then return place and table.remove(holdings, place) end
    holdings[place or #holdings + 1] = pack(HOLDING, claimant, CLAIM + units, 0, 0, at + CLAIM_TIMEOUT)
    return true
  end

  -- A holding of zero stays until it expires, so that an older statement cannot bring its slots back.
  local function dump(block)
    if id then
      holdings[#holdings + 1] = pack(HOLDING, id, sequence, released, held, at + timeout)
      latest = math.max(latest, at + timeout)
    end
    local idle = math.max(latest - at, 0) + (others + held > 0 and SLOTS_KEPT or 0)
    return pack(SLOTS_HEADER, MAGIC, at, block) .. table.concat(holdings), expiry(at, idle, block)
  end

  local function is_repaired()
    return step_back > 0
  end

  return { open = open, wait = wait, take = take, claim = claim, is_repaired = is_repaired, dump = dump }
end

