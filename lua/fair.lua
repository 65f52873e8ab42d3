-- A pool that tenants share. `fair.rs` has the rule.

-- What a tenant has recently used of a bucket. It fades evenly from the last change, in the time in which that
-- refills.
local function fading()
  local at, written, had, used, refill, has_stepped_back

  local function open(raw, quota)
    written = 0
    had = 0
    used = 0
    refill = quota.capacity * quota.period / math.max(quota.limit, 1)
    if raw then
      local magic, _
      if #raw == RECENT_SIZE then magic, written, _, had = read(RECENT, raw) end
      if magic ~= MAGIC or not (had >= 0 and had <= MAX_USED) then error(FOREIGN, 0) end
    end
    has_stepped_back = written - now > MAX_CLOCK_SKEW
    if has_stepped_back then written = now end
    at = now > written and now or written
    if at - written < refill then used = had * (1 - (at - written) / refill) end
    return at, 0, used
  end

  local function take(units)
    used = math.min(math.max(used + units, 0), MAX_USED)
    written = at
    had = used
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

  local function is_repaired()
    return has_stepped_back
  end

  return { open = open, take = take, refund = refund, fades_in = fades_in, dump = dump, is_repaired = is_repaired }
end

local function fair(is_slots)
  local pool = is_slots and slots() or bucket(false)
  local tenant = is_slots and slots() or fading()
  -- `used` is the tenant's. The other two are what waiters of other instances have claimed of it, and of the pool.
  local capacity, index, weight, used, reserved_of_tenant, reserved
  local self = { wait = pool.wait, rewind = pool.rewind, is_repaired = tenant.is_repaired }

  function self.open(raw, quota, key, details)
    local has_statements, statement, _
    index, weight, has_statements, statement = read(TENANT, batch, details)
    if not (raws[index] or no_key_is_foreign or call('EXISTS', KEYS[index]) == 0) then error(FOREIGN, 0) end
    local second = statement + struct.size(STATEMENT)
    _, _, used, _, reserved_of_tenant = tenant.open(raws[index], quota, key, second * has_statements)
    local at, blocked, in_pool, exists, pool_reserved = pool.open(raw, quota, key, statement * has_statements)
    capacity = quota.capacity
    reserved_of_tenant = reserved_of_tenant or 0
    reserved = pool_reserved or 0
    return at, blocked, in_pool, exists or raws[index], reserved
  end

  -- Whether a request is within the share after so many units `more` have gone to the tenant.
  local function allows(cost, free, more)
    local kept = is_slots and math.floor(math.sqrt(capacity)) + cost - 1 or capacity / 4
    local factor = is_slots and 6 or 2
    return used + more + reserved_of_tenant <= weight * factor * math.max(free - more - kept, 0)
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

  function self.row(part, admitted, refund_tag, delay)
    local row = rate_row(part, admitted, refund_tag, delay)
    local is_asked = admitted == 0 and part.operation ~= FORCE
    local is_over_share = is_asked and not allows(part.cost, capacity - part.used - reserved, 0)
    return row .. pack(SHARE_ROW, used, is_slots and 0 or tenant.fades_in(), is_over_share and 1 or 0)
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

    function self.is_repaired()
      return pool.is_repaired() or tenant.is_repaired()
    end
  end

  return self
end

