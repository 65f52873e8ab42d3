-- Decides a batch of requests, in order, at one instant. Nothing is written until all are decided.
--
-- KEYS     every counter that the batch touches, once each
-- ARGV[1]  CLOCK: the time in ms (negative: ask Redis), and the least expiry to set
-- ARGV[2]  QUOTA records: algorithm, limit, period, capacity, block time
-- ARGV[3]  PART records, one per limit of a request: operation, 1 if this is the request's last
--          part, index in KEYS, index of the quota, how many equal requests, cost, mark
--
-- Result   { ROW records, the last error if a request failed }
--          A request is answered by runs, each with one row per part:
--            admitted  n > 0, remaining, reset, delay, mark     as the last of n requests saw them
--            the rest  0, remaining, reset, retry, block left   retry: 0 fits, -1 never can
--          or by a single row that starts with -1, if one of its keys is not ours.
--
-- An algorithm is a table of these functions. Times are ms; `s` is one counter's state.
--   load(raw, period, key)         -> s, with `at`, `blocked` and `used` (rounded up)
--   wait(s, period, target)        -> how long until `used`, now above `target`, is down to it
--   take(s, quota, units)          -> the mark that a refund needs, and the delay
--   refund(s, quota, units, mark)
--   save(s, key, expiry, block left)

local CLOCK, QUOTA, PART, ROW = '<dd', '<Bdddd', '<BBHHHdd', '<ddddd'

-- Every stored state opens with MAGIC, the time of its last write, and the block left then.
local MAGIC = 0xF7
local FOREIGN = 'the key holds something other than a limiter state'

-- Debt saturates here, which leaves room in six bytes and in `muldiv`.
local MAX_USED = 1e14

local call, pack, read = redis.call, struct.pack, struct.unpack
local assert, format, sub = assert, string.format, string.sub

local now, least_expiry = read(CLOCK, ARGV[1])
if now < 0 then
  local time = call('TIME')
  local micros = time[2] + 0
  now = time[1] * 1000 + (micros - micros % 1000) / 1000
end

-- Quotient and remainder of a * b / c, for operands below 2^47. Exact while the quotient is
-- below 2^53; a larger one is only ever compared with far smaller bounds.
local function muldiv(a, b, c)
  local product = a * b
  if product < 2 ^ 53 then
    local rest = product % c
    return (product - rest) / c, rest
  end
  -- Long multiplication in base 32 keeps every step below 2^53.
  local small, quotient, rest = a % c, 0, 0
  for shift = 45, 0, -5 do
    local step = rest * 32 + small * (math.floor(b / 2 ^ shift) % 32)
    rest = step % c
    quotient = quotient * 32 + (step - rest) / c
  end
  return quotient + (a - small) / c * b, rest
end

