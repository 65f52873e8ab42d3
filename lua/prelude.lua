-- Decides a batch of requests, in order, at one instant.
--
-- KEYS     every counter that the batch touches, once each
-- ARGV[1]  HEADER: the time in ms (negative: ask Redis), the least expiry to set, and the offset of
--          the first PART
--          QUOTA records: algorithm, position in its request, limit, period, capacity, block time,
--          and the most units that count as used (0: all do)
--          Four EDGES follow the quota of a window that follows a bill. For slots, the period is their timeout.
--          STATEMENT records of slots, as `share.rs` describes them
--          PART records, one per limit of a request: operation, 1 if this is the request's last
--          part, index in KEYS, offset of the quota, how many equal requests, cost, mark
--          For slots, the mark is the offset of the statement, or 0. For a forced charge, it is the time
--          from which that is too late to count, or 0.
--
-- Result   ROW records or, if a request failed, { ROW records, the last error }
--          Each request has rows for its last part, then for the one before, and so on:
--            admitted  n > 0, remaining, reset, delay, mark     as the last of n requests saw them
--            the rest  0, used, reset, retry, block left       retry: 0 fits, -1 never can
--            forced    0, used, reset, used before, block left
--          or a single row that starts with -1, if one of its keys is not ours.
--
-- An algorithm makes a meter: these functions, around the state of the counter that it opened
-- last. That state is in upvalues, as a table for each key would double Redis's work. Times are ms.
--   open(raw, quota, key, mark)
--                         -> the counter's time, when its block ends, units used, whether it exists,
--                            and any units that this request must leave to others
--   wait(target)          -> how long until the units used, now above `target`, are down to it
--   take(units)           -> units used, the mark that a refund needs, the delay
--   refund(units, mark)   -> units used
--   claim(units, has room)
--                         -> whether a refused request's place in line has changed; only slots have this
--   is_mended()           -> whether `open` has changed the state, so that even a refusal must store it
--   dump(block left)      -> the string to store, if it is one, and its expiry

local HEADER, QUOTA, PART, ROW = '<ddI4', '<BBddddd', '<BBHI4Hdd', '<ddddd'
local PART_SIZE = 26
local EDGES, STATEMENT = '<dddd', '<ddddddd'
local CHARGE, FORCE, REFUND, RESTATE, BLOCK = 0, 2, 3, 4, 5 -- and 1, which only peeks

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

-- The mark for a refund of whatever was charged last.
local LATEST = 2 ^ 53

local FOREIGN = 'the key holds something other than a limiter state'

-- Above a limit of this many, sliding-window rounds times up to this many steps in a period.
local STEPS = 64

-- Debt saturates here, which leaves room in six bytes and in `muldiv`.
local MAX_USED = 1e14

local call, pack, read = redis.call, struct.pack, struct.unpack
local format, sub = string.format, string.sub

local KEYS, batch = KEYS, ARGV[1]
-- `cursor` is where the request at hand starts.
local now, least_expiry, cursor = read(HEADER, batch)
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
for index = 1, #KEYS do
  if raws[index] then strings = strings + 1 end
end
local all_free = strings == #KEYS or call('EXISTS', unpack(KEYS)) == strings

-- The rows so far, each changed key's expiry, and expiries as text: formatting is slow, so they are
-- rounded until most keys of a batch share one. A lone part usually needs none of these tables.
local is_lone, row_count, rows, lifetimes, expiries = #batch - cursor < PART_SIZE, 0, nil, nil, nil
if not is_lone then rows, lifetimes, expiries = {}, {}, {} end

