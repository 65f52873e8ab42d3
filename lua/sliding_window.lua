-- sliding-window: a log short enough for one string, the header followed by the entries.
local function sliding_window()
  local HEADER_SIZE, SLOTS = 18, 64
  local STATE = LOG_HEADER .. 'c0c0'

  local open, wait, append, refund = log(function(s, from)
    return s.source, HEADER_SIZE + (from - 1) * ENTRY_SIZE + 1
  end)

  local function load(raw)
    if not raw then return open('', 0, 0, 0, 0) end
    local magic, written, block, base = read(LOG_HEADER, raw)
    local count = (#raw - HEADER_SIZE) / ENTRY_SIZE
    assert(magic == MAGIC and count % 1 == 0, FOREIGN)
    return open(raw, count, written, block, base)
  end

  local function take(s, quota, units)
    local at, period = s.at, quota.period
    if quota.limit > SLOTS then at = at + -at % ((period + -period % SLOTS) / SLOTS) end
    return append(s, at + period, units), 0
  end

  local function save(s, key, expiry, block)
    local kept = sub(s.source, HEADER_SIZE + (s.first - 1) * ENTRY_SIZE + 1, HEADER_SIZE + s.kept * ENTRY_SIZE)
    call('SET', key, pack(STATE, MAGIC, s.at, block, s.base, kept, s.tail), 'PX', expiry)
  end

  return { load = load, wait = wait, take = take, refund = refund, save = save }
end

