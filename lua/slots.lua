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

