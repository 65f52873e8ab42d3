-- Decides a batch of requests, in order, at one instant.
--
-- KEYS     every counter that the batch touches, once each, and then the keys that its billing periods had in format 1
-- ARGV[1]  HEADER: the time in ms (negative: ask Redis), the least expiry to set, the offset of
--          the first PART, and how many of KEYS are counters
--          QUOTA records: algorithm, position in its request, limit, period, capacity, block time,
--          and the most units that count as used (0: all do). For slots, the period is their timeout.
--          TERMS follow a billing period's: the edges of three windows, its credits, the least of them that are
--          spent, and the number of its tag in format 1. Its capacity is the limit and the overage.
--          Details: STATEMENT records of slots, as `holding.rs` describes them, and MADE records of
--          billing periods: which of the old keys is theirs (0: none), when the first and the last unit were
--          used (negative: now), the start and the end of their window, and the credits to give back.
--          A fair charge has a TENANT record: its index in KEYS, its weight, and 1 if the STATEMENT
--          records of the pool and the tenant follow.
--          PART records, one per limit of a request: operation, 1 if this is the request's last
--          part, index in KEYS, offset of the quota, how many equal requests, cost, mark
--          For a charge with details, the mark is their offset. For a forced charge of a
--          fixed window, it is the time from which that is too late to count, or 0.
--
-- Result   ROW records or, if a request failed, { ROW records, the last error }
--          Each request has rows for its last part, then for the one before, and so on:
--            admitted  n > 0, remaining, reset, delay, mark     as the last of n requests saw them
--            the rest  0, used, reset, retry, block left       retry: 0 fits, -1 never can
--            forced    0, used, reset, used before, block left
--            BILLING_ROW
--                      n or 0, used, window left, time, block left, credits spent, and the two before
--          After each row of a fair charge comes a SHARE_ROW: what the tenant uses, in how long that
--          has faded, and 1 if its share is short.
--          Or a request has a single row that starts with -1, if one of its keys is not ours.
--
-- An algorithm makes a meter: these functions, around the state of the counter that it opened
-- last. That state is in upvalues, as a table for each key would double Redis's work. Times are ms.
--   open(raw, quota, key, mark)
--                         -> the counter's time, when its block ends, units used, whether it exists,
--                            any units that this request must leave to others, and any other capacity
--   wait(target)          -> how long until the units used, now above `target`, are down to it
--   take(units)           -> units used, the mark that a refund needs, the delay
--   refund(units, mark)   -> units used
--   claim(units, has room, free)
--                         -> whether a refused request's place in line has changed; only slots have this
--   capacity()            -> the capacity now, if a charge can lower it; only billing periods have this
--   is_repaired()         -> whether `open` has changed the state, so that even a refusal must store it
--   admits(cost, n, free) -> how many of n requests that fit the pool are within the tenant's share
--   share_row(cost, free) -> what follows a fair charge's row. The cost is nil unless it is asked about.
--   row(n, block left, operation)
--                         -> a row of its own kind
--   dump(block left)      -> the string to store, if it is one, and its expiry

local HEADER, QUOTA, PART, ROW = '<ddI4H', '<BBddddd', '<BBHI4Hdd', '<ddddd'
local PART_SIZE = 26
local TERMS, STATEMENT, MADE, BILLING_ROW = '<ddddddd', '<ddddddd', '<dddddd', '<dddddddd'
local TENANT, SHARE_ROW = '<ddd', '<ddd'
local CHARGE, FORCE, REFUND, RESTATE, BLOCK, UNBLOCK, RESTART, SPENT = 0, 2, 3, 4, 5, 6, 7, 8 -- and 1, which only peeks
-- A charge that is denied even if it fits.
local DENY = 9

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

-- Or: a holding of slots for each instance: its id, its latest sequence number, all that it has released, what it
-- holds, and when that expires.
local SLOTS_HEADER, SLOTS_HEADER_SIZE, HOLDING, HOLDING_SIZE = '<BI6I5', 12, '<I6I6I6I6I6', 30
local ONE_HOLDING = '<BI6I5I6I6I6I6I6'
-- A key with slots taken stays this much longer than its holdings, as an outage may keep them from being renewed.
local SLOTS_KEPT = 86400000

-- Or, for a billing period: how many checkpoints follow, the credits spent and their high-water mark, until when it
-- is kept, the units since its first boundary, and four window boundaries. Then come the migration checkpoints of
-- keys of format 1, and the usage buckets: when the first unit was used, modulo 2^40, how much later the last one
-- was, and the units. RESET is added to units from before a reset.
local BILLING, BILLING_SIZE, USAGE, USAGE_SIZE, RESET = '<BI6I5BI6I6I6I6I6I6I6I6', 61, '<I5I4I6', 15, 2 ^ 47
-- Old buckets are merged when there are more than this.
local MAX_BUCKETS = 80

-- Or: what a tenant had used of a fair bucket at that write.
local RECENT, RECENT_SIZE = '<BI6I5d', 20

-- The mark for a refund of whatever was charged last.
local LATEST = 2 ^ 53

-- These stand for an expiry.
local FOREVER, AS_IT_IS = true, 'KEEPTTL'

local FOREIGN = 'the key holds something other than a limiter state'

-- Above a limit of this many, sliding-window rounds times up to this many steps in a period.
local STEPS = 64

-- Debt saturates here, which leaves room in six bytes and in `muldiv`.
local MAX_USED = 1e14

local call, pack, read = redis.call, struct.pack, struct.unpack
local format, sub = string.format, string.sub

local KEYS, batch = KEYS, ARGV[1]
-- `cursor` is where the request at hand starts.
local now, min_expiry, cursor, counters = read(HEADER, batch)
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
for index = 1, counters do
  if raws[index] then strings = strings + 1 end
end
local all_free = strings == counters or call('EXISTS', unpack(KEYS, 1, counters)) == strings

-- The rows so far, each changed key's expiry, and expiries as text: formatting is slow, so they are
-- rounded until most keys of a batch share one. A lone part usually needs none of these tables.
local is_lone, row_count, rows, lifetimes, expiries = #batch - cursor < PART_SIZE, 0, nil, nil, nil
if not is_lone then rows, lifetimes, expiries = {}, {}, {} end

