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

  local open_log, wait, take, refund, rewind, changes = log(function(from, to)
    return elements(from, to, (to - from + 1) * ENTRY_SIZE)
  end, false)

  local function open(_, quota, its_key)
    key = its_key
    length = call('LLEN', its_key)
    if length == 0 then return open_log(false, quota, false, 0) end
    local head = elements(0, 1, LOG_HEADER_SIZE + (length > 1 and ENTRY_SIZE or 0))
    return open_log(head, quota, length > 2 and elements(-1, -1, ENTRY_SIZE) or head, length - 1)
  end

  -- The header goes first: Redis checks its memory only at a script's first write, and LTRIM
  -- would pass that check.
  local function dump(block)
    local header, expires, first, kept, tail = changes(block)
    is_writing = true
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
    is_writing = false
  end

  return { open = open, wait = wait, take = take, refund = refund, dump = dump, rewind = rewind, is_list = true }
end

