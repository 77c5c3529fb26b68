-- The API's scripts for the totals behind the metrics.

local constants = require('constants')
local core = require('core')
local call, key, now = core.call, core.key, core.now
local BAND, RANK = constants.BAND, constants.RANK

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

-- The running totals, and how long each model's queue has waited, from one instant.
function M.read(args)
  local ages = {}
  for _, model in ipairs(args.models) do ages[model] = queue_age(model) end
  return {map = {
    time = tostring(now), redis_fill = tostring(core.memory_fill()), queue_ages = {map = ages},
    of_jobs = call('HGETALL', key('metrics')), of_requests = call('HGETALL', key('http-metrics')),
  }}
end

-- Adds one API process's request counts to the totals. Each `sequence` is added once, however often it is sent.
function M.add_requests(args)
  local last = key('http-lot', args.process)
  if tonumber(call('GET', last) or 0) >= args.sequence then return end
  core.pass_memory_limit()
  call('SET', last, args.sequence, 'EX', 3600)
  for field, amount in pairs(args.counts) do call('HINCRBYFLOAT', key('http-metrics'), field, amount) end
end
