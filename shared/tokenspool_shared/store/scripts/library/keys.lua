-- Opens every script. ARGV is: the arguments as JSON, the database's number, then any large values.
-- A name from outside (a model, an owner) comes last in its key, so no name can spell another key.

local args = cjson.decode(ARGV[1])
local call = redis.call
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

local function key(kind, name)
  return name and ('tokenspool:' .. kind .. ':' .. name) or ('tokenspool:' .. kind)
end

-- A job is four keys: its small mutable state, its large values, the first choice's text, and its events.
local function job_keys(id)
  return {key('job', id), key('job-data', id), key('job-text', id), key('job-log', id)}
end

local function read_hash(name)
  local flat = call('HGETALL', name)
  if #flat == 0 then return nil end
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

local function read_job(id)
  local job = read_hash(key('job', id))
  if job then job.id = id end
  return job
end

local function is_active(job)
  return job.status == 'queued' or job.status == 'running'
end

-- At `maxmemory` Redis refuses a script's first write if it could take memory, and no later one. What lets running
-- jobs end or be read opens with this write of nothing.
local function pass_memory_limit()
  call('DEL', key('nothing'))
end

local function due(name, limit)
  return call('ZRANGEBYSCORE', name, '-inf', now, 'LIMIT', 0, limit)
end
