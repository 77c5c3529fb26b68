-- Housekeeping. Any number of processes may run it at once, and each call does a bounded amount.
-- Answers 1 where more may be due.

local LIMIT = 200
local models, more = {}, 0

local function each_due(name, action)
  local members = due(key(name), LIMIT)
  if #members == LIMIT then more = 1 end
  for _, member in ipairs(members) do action(member) end
end

-- Jobs that run may pass `maxmemory`, so no more may start until there is room.
pass_memory_limit()
if memory_fill() >= 1 then call('SET', key('full'), 1, 'EX', 60) else call('DEL', key('full')) end

-- After a gap in sweeps Redis itself may have been away, so workers get one whole lease to be heard again.
local sweep = call('HMGET', key('sweep'), 'last', 'resume')
local resume = tonumber(sweep[2] or 0)
if now - (sweep[1] or 0) > args.lease / 2 then resume = now + args.lease end
call('HSET', key('sweep'), 'last', now, 'resume', resume)

each_due('deadlines', function(id)
  local job = read_job(id)
  if not job then return forget(id) end
  models[job.model] = true
  expire_if_late(job)
end)

-- The ids in a worker's queue, if it is working through them. Sending those again would only lengthen the queues.
local awaited = {}
local function awaited_by(worker)
  if not awaited[worker] then
    awaited[worker] = {}
    if now - (call('HGET', key('worker', worker), 'took') or 0) < args.lease / 3 then
      for _, message in ipairs(call('LRANGE', key('queue', worker), 0, -1)) do
        awaited[worker][cjson.decode(message).headers.id] = true
      end
    end
  end
  return awaited[worker]
end

each_due('leases', function(id)
  local job = read_job(id)
  if not job then return forget(id) end
  local claimed = job.status == 'running'
  if claimed and now < resume then
    call('ZADD', key('leases'), resume, id)
    return
  end
  if not claimed and awaited_by(job.holder)[id] then
    call('ZADD', key('leases'), now + args.lease / 3, id)
    return
  end
  if not claimed and call('EXISTS', key('worker', job.holder)) == 1 then
    call('HSET', key('worker', job.holder), 'missed', now)
  end
  models[job.model] = true
  release(job, true)
end)

each_due('workers', function(id)
  local model = call('HGET', key('worker', id), 'model')
  if model then call('SREM', key('ready', model), id) end
  call('ZREM', key('workers'), id)
end)

each_due('expiries', function(entry)
  local id, status, owner = string.match(entry, '^(%S+) (%S+) (.*)$')
  set_status({id = id, status = status, owner = owner}, nil)
  call('ZREM', key('expiries'), entry)
end)

for model in pairs(models) do dispatch(model) end
return more
