-- sliding-window: a log short enough for one string, the header followed by the entries.
local function sliding_window()
  local bytes
  local open_log, wait, take, refund, rewind, changes = log(function(from)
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
    local from = LOG_HEADER_SIZE + (first - 1) * ENTRY_SIZE + 1
    local to = LOG_HEADER_SIZE + kept * ENTRY_SIZE
    return header .. sub(bytes, from, to) .. tail, expires
  end

  return { open = open, wait = wait, take = take, refund = refund, dump = dump, rewind = rewind }
end

