-- A billing period's second history, which says when its credits were spent. It has a key of its own, which is first
-- written when a credit is spent. Instances of state format 2 spend credits without it, and those have no date.
local function credit_history()
  local self = history()
  local open_buckets = self.open
  local index, at

  -- `spent` is what the billing period's key says, and `written` is when that last changed.
  function self.open(its_index, time, boundaries, window_start, spent, written)
    index = its_index
    at = time
    local raw = raws[index]
    local known = 0
    self.undated = 0
    self.undated_until = 0
    if raw then
      local buckets_size = #raw - CREDITS_SIZE
      if buckets_size < 0 or buckets_size % USAGE_SIZE ~= 0 or raw:byte() ~= MAGIC then error(FOREIGN, 0) end
      known, self.undated, self.undated_until = select(4, read(CREDITS, raw))
    end
    if spent ~= known then
      self.undated = math.max(self.undated + spent - known, 0)
      self.undated_until = written
    end
    open_buckets(raw and sub(raw, CREDITS_SIZE + 1) or '', at, boundaries, 0, window_start)
  end

  function self.store(spent)
    raws[index] = pack(CREDITS, MAGIC, at, 0, spent, self.undated, self.undated_until) .. self.text()
    lifetimes[index] = FOREVER
  end

  return self
end

