-- The API's scripts for rate limits and for the values that an operator edits.

local core = require('core')
local call, key, now = core.call, core.key, core.now

-- An owner may make a minute's requests at once, and earns them back evenly. The stored time is when it has all of
-- them again. Answers the whole seconds to wait, or 0 where the request was allowed. It is counted once.
function M.spend(args)
  local bucket, counted = key('rate', args.owner), key('rate-counted', args.request)
  if call('EXISTS', counted) == 1 then return 0 end
  local full_at = math.max(tonumber(call('GET', bucket) or 0), now) + 60 / args.per_minute
  local wait = full_at - now - 60
  if wait > 1e-4 then return math.ceil(wait) end
  core.pass_memory_limit()
  call('SET', bucket, string.format('%.6f', full_at), 'EX', 61)
  call('SET', counted, 1, 'EX', 61)
  return 0
end

-- Replaces one stored value only if it is still what the caller read. An empty string stands for no value.
function M.swap(args, read, new)
  local stored = call('HGET', key(args.kind), args.name) or ''
  if stored == new then return true end
  if stored ~= read then return false end
  core.pass_memory_limit()
  if new == '' then call('HDEL', key(args.kind), args.name) else call('HSET', key(args.kind), args.name, new) end
  call('HSET', key('edits'), args.kind, core.stamp())
  return true
end
