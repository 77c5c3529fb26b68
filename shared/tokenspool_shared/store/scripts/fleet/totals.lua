-- The running totals, and how long each model's queue has waited, from one instant.

-- Within a priority no job goes much later than those submitted after it, so the oldest is near the front.
local FRONT = 64

local function queue_age(model)
  local oldest = now
  for _, rank in pairs(RANK) do
    local from, to = string.format('%d', rank * BAND), string.format('(%d', (rank + 1) * BAND)
    for _, id in ipairs(call('ZRANGEBYSCORE', key('line', model), from, to, 'LIMIT', 0, FRONT)) do
      oldest = math.min(oldest, tonumber(call('HGET', key('job', id), 'created') or now))
    end
  end
  return tostring(now - oldest)
end

local ages = {}
for i, model in ipairs(args.models) do ages[i] = queue_age(model) end
return {
  tostring(now), tostring(memory_fill()), ages, call('HGETALL', key('metrics')), call('HGETALL', key('http-metrics')),
}
