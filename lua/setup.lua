-- What the rest of the script needs. A uniform batch that was admitted whole has returned by now. Such a batch never
-- has a receipt, so it may write before the check below.

-- Setting an expiry is slow, so a receipt keeps one that was set in the last five minutes.
local receipt_head, receipt_keeps_expiry
if receipt_number > 0 then
  local receipt = raws[#KEYS]
  local expiry_set_at = now
  if receipt and #receipt >= 8 then
    if read('<d', receipt) >= receipt_number then
      return redis.error_reply('ERR this call has run already, or is void')
    end
    local set_at = is_by_redis and #receipt >= 16 and read('<d', receipt, 9)
    receipt_keeps_expiry = set_at and set_at <= now and now - set_at < 300000
    if receipt_keeps_expiry then expiry_set_at = set_at end
  end
  raws[#KEYS] = false
  receipt_head = pack('<dd', receipt_number, expiry_set_at)
end
local write_receipt = receipt_head and function(its_rows)
  if receipt_keeps_expiry then return call('SET', KEYS[#KEYS], receipt_head .. its_rows, KEEP_EXPIRY) end
  call('SET', KEYS[#KEYS], receipt_head .. its_rows, 'PX', '3600000')
end

-- MGET reports a key of another type as missing. One EXISTS usually clears the whole batch.
local strings = 0
for index = written_count + 1, counter_count do
  if raws[index] then strings = strings + 1 end
end
local no_key_is_foreign = strings == counter_count - written_count
  or call('EXISTS', unpack(KEYS, written_count + 1, counter_count)) == strings

-- Each changed key's expiry, and expiries as text: formatting is slow, so they are rounded until most keys of a batch
-- share one. A lone part usually needs neither table.
local lifetimes, expiries
local is_lone = row_count == 0 and #batch - cursor < PART_SIZE
if not is_lone then
  lifetimes = {}
  expiries = {}
end

