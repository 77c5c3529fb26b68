-- An owner may make a minute's requests at once, and earns them back evenly. The stored time is when it has all of
-- them again. Answers the whole seconds to wait, or 0 where the request was allowed and counted.

local bucket, cost = key('rate', args.owner), 60 / args.per_minute
local full_at = math.max(tonumber(call('GET', bucket) or 0), now) + cost
local wait = full_at - now - 60
if wait > 1e-4 then return math.ceil(wait) end
pass_memory_limit()
call('SET', bucket, string.format('%.6f', full_at), 'EX', 61)
return 0
