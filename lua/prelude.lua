-- Decides a batch of requests, in order, at one instant. All times are milliseconds.
--
-- KEYS     Every counter and `once` id that the batch touches, once each. Then its billing periods' extra keys: their
--          histories of credits, and the keys that they had in format 1. Block records are extra keys too. Then
--          its receipt, if it has one.
-- ARGV[1]  These records, end to end:
--   HEADER     The time, or a negative number to ask Redis. The shortest expiry to set, the offset of the first PART,
--              how many of KEYS are counters and ids, and the number of the receipt, or 0 for none. Then 1 if
--              the batch is of the kind that `uniform.lua` describes.
--   QUOTA      The algorithm, its position in its request, limit, period, capacity, block time, and the debt cap, or 0
--              for none. For slots, the period is their timeout. A billing period's capacity includes its overage.
--   TERMS      Follows a billing period's QUOTA: the edges of three windows, its credits, the total of spent credits
--              that the application saved, and the number of its tag in format 1.
--   STATEMENT  The details of a charge for slots, as `holding.rs` describes them.
--   MADE       The details of a billing period's charge: the places of its old key and of its history of credits among
--              the extra keys, or 0 for none. When the first and the last unit were used, or a negative number for
--              now. The start and the end of their window, or of the time that a report is for.
--   LOSS       Follows a restoration's MADE, whose times are those of the count: the credits that were spent, how long
--              ago Redis last had all its data, 1 if the count is from before then, and 1 if Redis has only evicted
--              keys.
--   TENANT     The details of a fair charge: the tenant's index in KEYS, its weight, and 1 if the STATEMENT records of
--              the pool and the tenant follow.
--   PART       One for each limit of a request: the operation, 1 for the request's last part, the index in KEYS, the
--              offset of the QUOTA, how many equal requests it stands for, the cost, and a tag.
--              Forced charges and refunds of any units are never merged, so such a part stands for one.
--              The tag is the offset of the part's details, if it has any. For a refund, it is the refund tag of the
--              admission. For a forced charge of a fixed window, it is the end of the window to count it in, or 0.
--              A part with the operation ONCE names an id. The part after it changes nothing if the id has been seen.
--              A part with the operation WITH_BLOCK_RECORD names the block record of the part after it, by its place
--              among the extra keys. Its cost is 1 if that part settles a reservation.
--
-- Receipt  A call that has one and changes anything stores there its number, when the receipt's expiry was set, and its
--          rows. It does so before it writes any counter. Redis refuses a script for want of memory only at its first
--          write, so the two cannot come apart. A call changes nothing if its receipt has its number already, or a
--          higher one. `side/resolve.lua` reads receipts.
--
-- Result   The rows or, if a request failed, { the rows, the last error }. A request has rows for its last part, then
--          for the part before, and so on.
--   ROW          For n admitted requests: n, remaining, reset, delay, refund tag, as the last of them saw the counter.
--                For the rest: 0, used, reset, retry, block left. The retry is 0 if the cost fits, and -1 if it never
--                can.
--                A request with a key that is not Weir's has a single ROW, which starts with -1.
--                With an id that was seen with other units, that ROW starts with -2.
--   BILLING_ROW  n or 0, used, window left, time, block left, credits spent, and the used and the credits spent before.
--   REPORT_ROW   Follows a report's BILLING_ROW: the bytes of the usage buckets of units and of credits, the units that
--                were restored in its time, the credits that have no date, and the latest time at which those can have
--                been spent. Then come both lists of buckets as they are stored, padded to a multiple of 8 bytes.
--   SHARE_ROW    Follows each row of a fair charge: what the tenant uses, how long that takes to fade, and 1 if the
--                tenant is over its fair share.
--
-- An algorithm makes a meter, which is these functions around the state of the counter that it opened last. That state
-- is in upvalues, as a table for each key would double Redis's work.
--   open(raw, quota, key, tag)   Returns the counter's time, when its block ends, the units used, and whether it
--                                exists. It may add the units that are reserved for others, and another capacity.
--   wait(target)                 Returns how long the units used take to fall to `target`.
--   take(units)                  Returns the units used, the refund tag and the delay.
--   refund(units, tag)           Returns the units used.
--   dump(block left)             Returns the string to store, if the state is one, and its expiry.
-- A meter with a `row` of its own needs no `wait`, and need return only what that row uses. These are optional:
--   row(part, n, tag, delay)     Returns the row for n admitted requests. The default is `rate_row`.
--   admits(cost, n, free)        Returns how many of n requests that fit the counter are admitted.
--   claim(units, has room, free) Updates a refused request's place in line, and returns whether that has changed.
--   max_cost()                   Returns the largest cost that could ever fit, if admissions can lower that.
--   has_ended(tag)               Returns whether a forced charge comes too late to count.
--   is_repaired()                Returns whether `open` has changed the state, so that even a refusal must store it.
--   rewind(step)                 Moves the state back to now, as the clock has stepped back. Returns whether it has.
--   restart()                    Resets the usage, and keeps the history.
--   restore(units)               Puts back what is missing of a count, and returns whether anything was.

local HEADER = '<ddI4HdB'
local QUOTA = '<BBddddd'
local PART = '<BBHI4Hdd'
local ROW = '<ddddd'
local PART_SIZE = 26
local TERMS = '<ddddddd'
local STATEMENT = '<ddddddd'
local MADE = '<dddddd'
local LOSS = '<dddd'
local BILLING_ROW = '<dddddddd'
local REPORT_ROW = '<ddddd'
local TENANT = '<ddd'
local SHARE_ROW = '<ddd'

-- The operations. `Operation` in `operation.rs` describes them.
local CHARGE = 0
local PEEK = 1
local FORCE = 2
local REFUND = 3
local RESTATE = 4
local BLOCK = 5
local UNBLOCK = 6
local RESTART = 7
local REPORT = 8
local DENY = 9
local RESTORE = 10
local ONCE = 11
local WITH_BLOCK_RECORD = 12

-- The algorithms.
local SLIDING_WINDOW = 0
local SLIDING_LOG = 1
local SLIDING_COUNTER = 2
local FIXED_WINDOW = 3
local TOKEN_BUCKET = 4
local LEAKY_BUCKET = 5
local BILLING_PERIOD = 6
local SLOTS = 7
local FAIR_BUCKET = 8
local FAIR_SLOTS = 9

-- Every stored state opens with MAGIC, the time of its last write, and the block left then.
local MAGIC = 0xF7
-- Then: the units admitted in the window of that write, and in the one before it.
local WINDOW = '<BI6I5I6'
local TWO_WINDOWS = '<BI6I5I6I6'
-- Or: the time to drain, a further fraction of a ms over the rate, and the rate.
local BUCKET = '<BI6I5I6I5I5'
local BUCKET_SIZE = 28
-- Or: the running total before a log's first entry, and the entries: when each ends, modulo 2^40,
-- and the running total through it, modulo 2^48. No entry is empty.
local LOG_HEADER = '<BI6I5I6'
local LOG_HEADER_SIZE = 18
local ENTRY = '<I5I6'
local ENTRY_SIZE = 11
-- A log's header and when its first entry ends; its header, any entries, and its last entry.
local LOG_HEAD = '<BI6I5I6I5'
local WHOLE_LOG = '<BI6I5I6c0I5I6'
-- A log's header and its whole first entry.
local LOG_START = '<BI6I5I6I5I6'

-- Or: a holding of slots for each instance: its id, its latest sequence number, all that it has released, what it
-- holds, and when that expires.
local SLOTS_HEADER = '<BI6I5'
local SLOTS_HEADER_SIZE = 12
local HOLDING = '<I6I6I6I6I6'
local HOLDING_SIZE = 30
local ONE_HOLDING = '<BI6I5I6I6I6I6I6'
-- A key with slots taken stays this much longer than its holdings, as an outage may keep them from being renewed.
local SLOTS_KEPT = 86400000

-- Or, for a billing period: how many checkpoints follow, the credits spent and their high-water mark, until when it
-- is kept, the units since its first boundary, and four window boundaries. Then come the checkpoints, and the
-- usage buckets: when the first unit was used, modulo 2^40, how much later the last one was, and the units. RESET is
-- added to units from before a reset.
local BILLING = '<BI6I5BI6I6I6I6I6I6I6I6'
local BILLING_SIZE = 61
-- A tag, a time and two numbers. `billing.lua` explains the tags below RESTORED, and `restorations.lua` the others.
local CHECKPOINT = '<BI6I6I6'
local CHECKPOINT_SIZE = 19
local RESTORED = 200
local RESTORED_THEN_RESET = 201
local SURVIVED = 202
local USAGE = '<I5I4I6'
local USAGE_SIZE = 15
local RESET = 2 ^ 47
-- Old buckets are merged when there are more than this.
local MAX_BUCKETS = 128
local MINUTE = 60000
local DAY = 86400000
-- A billing period's key, and its buckets' UTC days, are kept for this long after the start of the day of their use.
local DAYS_KEPT = 71 * DAY

-- Or, for a billing period's history of credits: the credits that were spent at its last write, those that have no
-- date, and the latest time at which those can have been spent. Then come usage buckets.
local CREDITS = '<BI6I5I6I6I6'
local CREDITS_SIZE = 30

-- Or: what a tenant had used of a fair bucket at that write.
local RECENT = '<BI6I5d'
local RECENT_SIZE = 20

-- Or, for a block record: how long an operator's block had left, and the cost of the request that started the block.
-- Then comes the name of the counter that was blocked.
local BLOCK_RECORD = '<BI6I5I5I6'
local BLOCK_RECORD_SIZE = 23

-- The tag for a refund of whatever was charged last.
local LATEST = 2 ^ 53

-- These stand for an expiry.
local FOREVER = true
local KEEP_EXPIRY = 'KEEPTTL'
local DELETE = 'DEL'

local FOREIGN = 'the key holds something other than a limiter state'

-- Above a limit of this many, sliding-window rounds times up to this many steps in a period.
local STEPS = 64

-- Debt saturates here, which leaves room in six bytes and in `muldiv`.
local MAX_USED = 1e14

local call = redis.call
local pack = struct.pack
local read = struct.unpack
local format = string.format
local sub = string.sub

local KEYS = KEYS
local batch = ARGV[1]
-- `cursor` is where the request at hand starts.
local now, min_expiry, cursor, counter_count, receipt_number, is_uniform = read(HEADER, batch)
local is_by_redis = now < 0
if is_by_redis then
  local time = call('TIME')
  local micros = time[2] + 0
  now = time[1] * 1000 + (micros - micros % 1000) / 1000
end

-- Each key's string.
local raws = call('MGET', unpack(KEYS))

-- The rows so far.
local rows = {}
local row_count = 0

