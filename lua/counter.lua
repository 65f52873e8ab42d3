-- What all algorithms share: blocks, waits, and the rows of the result.
-- `s.at` runs ahead of `now` after the clock has stepped back, and waits include that lag.

local rows, row_count = {}, 0

-- How long until `units` are available.
local function wait_for(s, quota, units)
  local wait, target = 0, quota.capacity - units
  if s.used > target then wait = s.at - now + quota.wait(s, quota.period, target) end
  if s.blocked > s.at and s.blocked - now > wait then return s.blocked - now end
  return wait
end

local function could_fit(quota, cost)
  return cost <= quota.capacity and quota.capacity > 0
end

-- How many requests of this cost fit now, up to `most`.
local function room(s, quota, cost, most)
  local available = quota.capacity - s.used
  if available < cost or s.blocked > s.at or quota.capacity == 0 then return 0 end
  if available >= cost * most then return most end
  return (available - available % cost) / cost
end

local function report(admitted, s, quota, third, fourth)
  local remaining = quota.capacity - s.used
  if remaining < 0 or s.blocked > s.at then remaining = 0 end
  local reset = remaining < quota.capacity and wait_for(s, quota, remaining + 1) or 0
  row_count = row_count + 1
  rows[row_count] = pack(ROW, admitted, remaining, reset, third, fourth)
end

local function admit(s, quota, cost, count)
  local mark, delay = 0, 0
  if cost > 0 then
    mark, delay = quota.take(s, quota, cost * count)
    s.changed = quota
  end
  report(count, s, quota, delay, mark)
end

local function peek(s, quota, cost)
  local retry = could_fit(quota, cost) and wait_for(s, quota, cost) or -1
  report(0, s, quota, retry, s.blocked > s.at and s.blocked - now or 0)
end

local function deny(s, quota, cost)
  local breach = could_fit(quota, cost) and s.used + cost > quota.capacity
  if breach and quota.block > 0 and s.blocked <= s.at then
    s.blocked, s.changed = s.at + quota.block, quota
  end
  peek(s, quota, cost)
end

-- How long until the state says nothing that a missing key would not.
local function idle_in(s, quota)
  local wait = s.used > 0 and quota.wait(s, quota.period, 0) or 0
  local block = s.blocked - s.at
  return s.at - now + (block > wait and block or wait)
end

