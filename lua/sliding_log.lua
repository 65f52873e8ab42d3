-- sliding-log: too long to rewrite for every decision, so it lives in a list.
-- Element 0 is the header, and every other element is one entry.
local function sliding_log()
  local PUSH_BYTES = 1000 * ENTRY_SIZE -- `unpack` fails at 8,000 values

  local open, wait, append, refund = log(function(s, from, to)
    local bytes = table.concat(call('LRANGE', s.source, format('%d', from), format('%d', to)))
    assert(#bytes == (to - from + 1) * ENTRY_SIZE, FOREIGN)
    return bytes, 1
  end)

  local function load(_, _, key)
    local header = call('LINDEX', key, '0')
    if not header then return open(false, 0, 0, 0, 0) end
    local magic, written, block, base, stop = read(LOG_HEADER, header)
    assert(magic == MAGIC and stop > #header, FOREIGN)
    return open(key, call('LLEN', key) - 1, written, block, base)
  end

  local function take(s, quota, units)
    return append(s, s.at + quota.period, units), 0
  end

  local function push(key, bytes)
    local entries = {}
    for offset = 1, #bytes, ENTRY_SIZE do
      entries[#entries + 1] = sub(bytes, offset, offset + ENTRY_SIZE - 1)
    end
    call('RPUSH', key, unpack(entries))
  end

  -- The header goes first: Redis checks its memory only at a script's first write, and LTRIM
  -- would pass that check.
  local function save(s, key, expiry, block)
    local header = pack(LOG_HEADER, MAGIC, s.at, block, s.base)
    if s.source then
      local start = format('%d', s.first - 1)
      call('LSET', key, start, header)
      call('LTRIM', key, start, format('%d', s.kept))
    else
      call('RPUSH', key, header)
    end
    call('PEXPIRE', key, expiry)
    for offset = 1, #s.tail, PUSH_BYTES do
      push(key, sub(s.tail, offset, offset + PUSH_BYTES - 1))
    end
  end

  return { load = load, wait = wait, take = take, refund = refund, save = save, listed = true }
end

