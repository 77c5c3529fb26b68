-- Making and reading a job's record.

-- Without `maxmemory`, the host's memory is the limit.
local function memory_fill()
  local info = call('INFO', 'memory')
  local limit = tonumber(string.match(info, '\nmaxmemory:(%d+)') or 0)
  if limit == 0 then limit = tonumber(string.match(info, '\ntotal_system_memory:(%d+)') or 0) end
  return limit > 0 and string.match(info, '\nused_memory:(%d+)') / limit or 0
end

-- `new` is a submission's `arguments()`. The caller dispatches.
local function create(new, request, envelope_json)
  local job = {
    id = new.id, model = new.model, owner = new.owner, priority = new.priority, batch = new.batch, created = now,
  }
  join_line(job, new.batch or new.owner)
  local state = key('job', job.id)
  call('HSET', state, 'created', now, 'place', job.place, 'seq', 0, 'attempt', 0)
  for _, field in ipairs({'model', 'owner', 'priority', 'ttl', 'token', 'batch', 'outbox', 'prefixes', 'idempotency'}) do
    if new[field] then call('HSET', state, field, new[field]) end
  end
  if new.timeout then
    call('HSET', state, 'deadline', now + new.timeout)
    call('ZADD', key('deadlines'), now + new.timeout, job.id)
  end
  call('HSET', key('job-data', job.id), 'request', request, 'envelope', envelope_json)
  set_status(job, 'queued')
  tell_flower(job, 'sent', {name = TASK, args = '()', kwargs = '{}'})
end

local function position(job)
  if job.status ~= 'queued' then return false end
  return (call('ZRANK', key('line', job.model), job.id) or 0) + 1
end

-- Text that somebody has seen can never be taken back, so such a job may not start over.
local function mark_read(job)
  if job.read or not is_active(job) then return end
  pass_memory_limit()
  call('HSET', key('job', job.id), 'read', 1)
end

local function mark_text_read(job)
  if tonumber(job.seq) > 1 then mark_read(job) end
end

local function snapshot(job)
  local data = call('HMGET', key('job-data', job.id), 'envelope', 'output', 'error', 'timeline', 'delivery')
  return {cjson.encode(job), position(job), call('GET', key('job-text', job.id)), unpack(data)}
end
