-- The usage that instances have put back into a billing period after Redis lost it. An instance may have missed a
-- refund, so these units count against the limit but stay off the invoice.
--
-- Each loss has two CHECKPOINT records, which instances of state format 2 keep without reading them:
--   RESTORED  When Redis gave the count that an instance has restored, and the units and the credits that were missing.
--             After a reset, its tag is RESTORED_THEN_RESET.
--   SURVIVED  When the first instance restored its count, and the units and the credits that the key still had then.
local function restorations()
  local MAX_LOSSES = 16
  -- Oldest first.
  local losses
  local self = {}

  -- Takes its own records, except for those from before the time `oldest`. Returns the other checkpoints.
  function self.open(records, oldest)
    if records == '' and losses and #losses == 0 then return '' end
    local others = ''
    losses = {}
    for offset = 1, #records, CHECKPOINT_SIZE do
      local tag, counted_at, units, credits, next_offset = read(CHECKPOINT, records, offset)
      if tag < RESTORED then
        others = others .. sub(records, offset, next_offset - 1)
      elseif tag ~= SURVIVED and counted_at >= oldest then
        local _, restored_at, survived, survived_credits = read(CHECKPOINT, records, next_offset)
        losses[#losses + 1] = {
          counted_at = counted_at, units = units, credits = credits, is_reset = tag == RESTORED_THEN_RESET,
          restored_at = restored_at, survived = survived, survived_credits = survived_credits,
        }
      end
    end
    return others
  end

  -- The units that were counted `from` one time `to` another.
  function self.sum(from, to, with_reset)
    local total = 0
    for _, loss in ipairs(losses) do
      local is_inside = loss.counted_at >= from and loss.counted_at < to
      if is_inside and (with_reset or not loss.is_reset) then total = total + loss.units end
    end
    return total
  end

  -- The first loss that was restored after this time. A count from that time cannot include its units.
  function self.first_after(time)
    for _, loss in ipairs(losses) do
      if loss.restored_at > time then return loss end
    end
  end

  function self.add(restored_at, survived, survived_credits)
    if #losses == MAX_LOSSES then table.remove(losses, 1) end
    losses[#losses + 1] = {
      counted_at = 0, units = 0, credits = 0,
      restored_at = restored_at, survived = survived, survived_credits = survived_credits,
    }
    return losses[#losses]
  end

  -- Takes off units that were used at this `time`, in a window that goes on `to` another. Returns those that are left.
  function self.remove(time, units, to)
    for _, loss in ipairs(losses) do
      if loss.counted_at >= time and loss.counted_at < to then
        local taken = math.min(units, loss.units)
        loss.units = loss.units - taken
        units = units - taken
      end
    end
    return units
  end

  function self.restart()
    for _, loss in ipairs(losses) do loss.is_reset = true end
  end

  function self.dump()
    local records = ''
    for _, loss in ipairs(losses) do
      local tag = loss.is_reset and RESTORED_THEN_RESET or RESTORED
      records = records .. pack(CHECKPOINT, tag, loss.counted_at, loss.units, loss.credits)
        .. pack(CHECKPOINT, SURVIVED, loss.restored_at, loss.survived, loss.survived_credits)
    end
    return records
  end

  return self
end

