-- Reads the batch and its keys, and at the end writes the strings that changed.

local KEYS, batch = KEYS, ARGV[3]
local cursor = 1 -- where the request at hand starts

local quotas = {}
do
  local offset = 1
  while offset < #ARGV[2] do
    local algorithm, position, limit, period, capacity, block, most
    algorithm, position, limit, period, capacity, block, most, offset = read(QUOTA, ARGV[2], offset)
    quotas[#quotas + 1] = {
      algorithm = algorithm, position = position, limit = limit, period = period, capacity = capacity, block = block,
      most = most > 0 and most,
    }
  end
end

-- Each key's string, and its expiry once that has changed.
local raws, lifetimes = call('MGET', unpack(KEYS)), {}
local rows, row_count = {}, 0

-- MGET reports a key of another type as missing. One EXISTS usually clears the whole batch.
local all_free
local function is_free(key)
  if all_free == nil then
    local unseen, count = {}, 0
    for i = 1, #KEYS do
      if not raws[i] then count, unseen[count + 1] = count + 1, KEYS[i] end
    end
    all_free = call('EXISTS', unpack(unseen)) == 0
  end
  return all_free or call('EXISTS', key) == 0
end

local function finish(last_problem)
  for index = 1, #KEYS do
    if lifetimes[index] then call('SET', KEYS[index], raws[index], 'PX', lifetimes[index]) end
  end
  return { table.concat(rows, '', 1, row_count), last_problem }
end

