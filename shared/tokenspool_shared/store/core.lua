-- What every script builds on: the time, key names, hashes and Redis's memory.

local constants = require('constants')

local call = redis.call
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6
M.call, M.now = call, now

-- A name from outside (a model, an owner) comes last in its key, so that no name can make another key.
function M.key(kind, name)
  return name and constants.KEY_PREFIX .. kind .. ':' .. name or constants.KEY_PREFIX .. kind
end

-- The time, or that many seconds later, as text. Redis formats a Lua number slowly.
function M.stamp(later)
  return string.format('%.6f', now + (later or 0))
end

-- A hash with its `id` added. With no `owner`, anybody's.
function M.read(kind, id, owner)
  local flat, record = call('HGETALL', M.key(kind, id)), {id = id}
  for i = 1, #flat, 2 do record[flat[i]] = flat[i + 1] end
  if #flat > 0 and (not owner or record.owner == owner) then return record end
  return nil
end

function M.due(name, limit)
  return call('ZRANGEBYSCORE', name, '-inf', now, 'LIMIT', 0, limit)
end

-- Without `maxmemory`, the host's memory is the limit.
function M.memory_fill()
  local info = call('INFO', 'memory')
  local limit = tonumber(string.match(info, '\nmaxmemory:(%d+)') or 0)
  if limit == 0 then limit = tonumber(string.match(info, '\ntotal_system_memory:(%d+)') or 0) end
  return limit > 0 and string.match(info, '\nused_memory:(%d+)') / limit or 0
end

-- At `maxmemory` Redis refuses a script's first write if it could take memory, and no later one. What lets running
-- jobs end or be read opens with this write of nothing.
function M.pass_memory_limit()
  call('DEL', M.key('nothing'))
end
