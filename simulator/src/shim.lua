-- Runs a script in simulated time. The simulator puts the script's text in place of the line that says SCRIPT.
--
-- ARGV    the script's own arguments, and then the time in ms
-- Result  { the script's result, each key that it wrote followed by its lifetime in ms, or by -1 for none }
--
-- Redis never learns of a lifetime. The simulator deletes each key when its time has come.

local server, now, lifetimes = redis, tonumber(ARGV[#ARGV]), {}
local ARGV = { unpack(ARGV, 1, #ARGV - 1) } -- luacheck: ignore 211

local function note_lifetime(key, lifetime)
  if not lifetime:match('^[1-9]%d*$') then error('ERR invalid expire time ' .. lifetime) end
  lifetimes[#lifetimes + 1] = key
  lifetimes[#lifetimes + 1] = tonumber(lifetime)
end

local function call(command, key, ...)
  if command == 'TIME' then
    return { string.format('%d', math.floor(now / 1000)), string.format('%d', now % 1000 * 1000) }
  elseif command == 'PEXPIRE' then
    return note_lifetime(key, ...)
  elseif command ~= 'SET' then
    return server.call(command, key, ...)
  end
  local value, option, lifetime, condition = ...
  if condition == 'NX' and server.call('EXISTS', key) == 1 then return false end
  local reply = server.call('SET', key, value)
  if option == 'PX' then
    note_lifetime(key, lifetime)
  elseif option ~= 'KEEPTTL' then
    lifetimes[#lifetimes + 1] = key
    lifetimes[#lifetimes + 1] = -1
  end
  return reply
end

local redis = { call = call, error_reply = server.error_reply } -- luacheck: ignore 211

-- Some servers run Lua 5.4, where `%d` refuses a fraction.
local string = { -- luacheck: ignore 211
  sub = string.sub,
  rep = string.rep,
  format = function(form, first, ...)
    if form == '%d' and first % 1 ~= 0 then error('number has no integer representation') end
    return string.format(form, first, ...)
  end,
}

local function script()
-- SCRIPT
end

local result = script()
if type(result) == 'table' and result.err then return result end
return { result or false, lifetimes }
