-- Owners' rate limits.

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
