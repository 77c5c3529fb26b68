-- Housekeeping. Any number of processes may run it at once, and each call does a bounded amount.

local core = require('core')
local lifecycle = require('jobs.lifecycle')
local queue = require('jobs.queue')
local records = require('jobs.records')
local call, key, now = core.call, core.key, core.now

local LIMIT = 200
local models, more = {}, false

local function each_due(name, action)
  local members = core.due(key(name), LIMIT)
  if #members == LIMIT then more = true end
  for _, member in ipairs(members) do action(member) end
end

-- The ids in a worker's Celery queue, if it is working through them. Sending those again would only lengthen it.
local awaited = {}
local function awaited_by(worker, lease)
  if not awaited[worker] then
    awaited[worker] = {}
    if now - (call('HGET', key('worker', worker), 'took') or 0) < lease / 3 then
      for _, message in ipairs(call('LRANGE', key('queue', worker), 0, -1)) do
        awaited[worker][cjson.decode(message).headers.id] = true
      end
    end
  end
  return awaited[worker]
end

-- Answers whether more may be due.
function M.sweep(args)
  -- Jobs that run may pass `maxmemory`, so no more may start until there is room.
  core.pass_memory_limit()
  if core.memory_fill() >= 1 then call('SET', key('full'), 1, 'EX', 60) else call('DEL', key('full')) end

  -- After a gap in sweeps Redis itself may have been away, so workers get one whole lease to be heard again.
  local sweep = call('HMGET', key('sweep'), 'last', 'resume')
  local resume = tonumber(sweep[2] or 0)
  if now - (sweep[1] or 0) > args.lease / 2 then resume = now + args.lease end
  call('HSET', key('sweep'), 'last', now, 'resume', resume)

  each_due('deadlines', function(id)
    local job = records.read(id)
    if not job then return lifecycle.forget(id) end
    models[job.model] = true
    lifecycle.expire_if_late(job)
  end)

  each_due('leases', function(id)
    local job = records.read(id)
    if not job then return lifecycle.forget(id) end
    local claimed = job.status == 'running'
    if claimed and now < resume then
      call('ZADD', key('leases'), resume, id)
      return
    end
    if not claimed and awaited_by(job.holder, args.lease)[id] then
      call('ZADD', key('leases'), now + args.lease / 3, id)
      return
    end
    if not claimed and call('EXISTS', key('worker', job.holder)) == 1 then
      call('HSET', key('worker', job.holder), 'missed', now)
    end
    models[job.model] = true
    lifecycle.release(job, true)
  end)

  each_due('workers', function(id)
    local model = call('HGET', key('worker', id), 'model')
    if model then call('SREM', key('ready', model), id) end
    call('ZREM', key('workers'), id)
  end)

  each_due('expiries', function(entry)
    local id, status, owner = string.match(entry, '^(%S+) (%S+) (.*)$')
    records.set_status({id = id, status = status, owner = owner}, nil)
    call('ZREM', key('expiries'), entry)
  end)

  for model in pairs(models) do queue.dispatch(model) end
  return more
end
