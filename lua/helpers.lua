-- What the meters share.

-- An error while this is set is the server's, such as a full memory, and not one key's.
local writing = false

-- Keeps a state for half a second to a second after it is idle and unblocked. `at` is ahead of
-- `now` after the clock has stepped back.
local function expiry(at, idle, block)
  local time = at - now + (block > idle and block or idle) + 1000
  time = time - time % 500
  local text = expiries[time]
  if not text then
    text = format('%d', time < min_expiry and min_expiry or time)
    expiries[time] = text
  end
  return text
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

