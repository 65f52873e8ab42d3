-- A block is stored on its counter. A limit with `block_for` also stores a record of it under the limit's name. The
-- record carries the block over to another algorithm or period, and says whether a refund may lift it.

-- Applies the record to a part whose counter has just been opened.
local function read_block_record(part)
  local raw = part.record_index and raws[part.record_index]
  part.denied_cost = 0
  part.operator_until = 0
  if not raw or #raw < BLOCK_RECORD_SIZE then return end
  local magic, written, block, operators_block, denied_cost, name_at = read(BLOCK_RECORD, raw)
  if magic ~= MAGIC then return end
  if written - now > MAX_CLOCK_SKEW then
    written = now
    raws[part.record_index] = pack(BLOCK_RECORD, MAGIC, now, block, operators_block, denied_cost) .. sub(raw, name_at)
    lifetimes[part.record_index] = expiry(now, 0, block)
  end
  if sub(raw, name_at) ~= KEYS[part.index] then
    part.blocked_until = math.max(part.blocked_until, written + block)
  elseif written + block == part.blocked_until then
    -- With any other end, the counter's block was changed by a call that had no record, and the record is out of date.
    part.denied_cost = denied_cost
    part.operator_until = written + operators_block
  end
end

-- Makes the record agree with the part's block, which has just changed.
local function write_block_record(part)
  local index = part.record_index
  if not index then return end
  local block = part.blocked_until - part.at
  if block > 0 then
    local operators_block = math.max(part.operator_until - part.at, 0)
    raws[index] = pack(BLOCK_RECORD, MAGIC, part.at, block, operators_block, part.denied_cost) .. KEYS[part.index]
    lifetimes[index] = expiry(part.at, 0, block)
  elseif raws[index] then
    raws[index] = false
    lifetimes[index] = DELETE
  end
end

