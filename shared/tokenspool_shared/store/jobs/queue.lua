-- A model's queue (the key `line`) is ordered by priority, then by turn. A job leaves it only for a live worker with
-- room, and gets its Celery message in the same step, so no message ever waits behind a busy worker.

local constants = require('constants')
local core = require('core')
local features = require('features')
local celery = require('jobs.celery')
local lifecycle = require('jobs.lifecycle')
local records = require('jobs.records')
local call, key, now = core.call, core.key, core.now
local BAND, RANK, STRIKES = constants.BAND, constants.RANK, constants.STRIKES

local AFFINITY_S = 900

-- Start-time fair queuing: the next job of each lane (an owner or a batch) goes one turn after the lane's last,
-- or after the turn being served.
local function join(job, lane)
  local turns, own = key('turns', job.model), job.priority .. ':' .. lane
  local last = call('HMGET', turns, job.priority, own)
  last[1] = last[1] or lifecycle.first_turn(job.model, RANK[job.priority] * BAND) or 0
  local turn = math.max(tonumber(last[1]), tonumber(last[2] or 0)) + 1
  call('HSET', turns, job.priority, last[1], own, turn)
  job.place = RANK[job.priority] * BAND + turn
  call('ZADD', key('line', job.model), job.place, job.id)
end

-- Makes a job's record and queues it. `new` is a submission's `arguments()`. The caller dispatches.
function M.add(new, request, envelope_json)
  local job = {
    id = new.id, model = new.model, owner = new.owner, priority = new.priority, batch = new.batch, created = now,
  }
  join(job, new.batch or new.owner)
  local state = key('job', job.id)
  call('HSET', state, 'created', now, 'place', job.place, 'seq', 0, 'attempt', 0, 'model', new.model,
    'owner', new.owner, 'priority', new.priority, 'ttl', new.ttl, 'token', new.token)
  for _, field in ipairs({'batch', 'outbox', 'prefixes', 'idempotency', 'needs'}) do
    if new[field] then call('HSET', state, field, new[field]) end
  end
  if new.timeout then
    call('HSET', state, 'deadline', now + new.timeout)
    call('ZADD', key('deadlines'), now + new.timeout, job.id)
  end
  call('HSET', key('job-data', job.id), 'request', request, 'envelope', envelope_json)
  records.set_status(job, 'queued')
  celery.tell_flower(job, 'sent', celery.task_fields())
end

function M.live_workers(model)
  local workers = {}
  for _, id in ipairs(call('SMEMBERS', key('ready', model))) do
    local f = call('HMGET', key('worker', id), 'seen', 'lease', 'slots', 'reserved', 'full', 'missed', 'features')
    if not f[1] then
      call('SREM', key('ready', model), id)
    -- A killed worker's subscription closes at once, long before its silence would tell.
    elseif now - f[1] < f[2] / 2 and call('PUBSUB', 'NUMSUB', key('control', id))[2] > 0 then
      workers[#workers + 1] = {
        id = id, lease = tonumber(f[2]), slots = tonumber(f[3]), reserved = tonumber(f[4]), full = f[5] == '1',
        missed = f[6] and now - f[6] < tonumber(f[2]), jobs = call('ZCARD', key('worker-jobs', id)),
        features = f[7],
      }
    end
  end
  return workers
end

-- A job that may have crashed two workers starts beside no other new job, so that a third crash fails it alone.
local function is_suspect(job)
  return tonumber(job.strikes or 0) >= STRIKES - 1
end

local function may_join(worker, job)
  if features.first_missing(worker.features, job.needs) then return false end
  if call('EXISTS', key('worker-suspects', worker.id)) == 1 then return false end
  return not is_suspect(job) or call('EXISTS', key('worker-unproven', worker.id)) == 0
end

local function has_room(worker, job)
  return not worker.full and worker.jobs < worker.slots - (job.priority == 'batch' and worker.reserved or 0)
end

local function occupancy(worker)
  return worker.jobs / worker.slots
end

-- A worker that lately left a message unclaimed is passed over while there is any other. It always has room, so the
-- front of the queue would go to it again and again while later jobs took the slots that work.
local function available_workers(model)
  if call('EXISTS', key('full')) == 1 then return {} end
  local workers, hearing = M.live_workers(model), {}
  for _, worker in ipairs(workers) do
    if not worker.missed then hearing[#hearing + 1] = worker end
  end
  return #hearing > 0 and hearing or workers
end

local function holder_of_prefix(job, candidates)
  for prefix in string.gmatch(job.prefixes or '', '%S+') do
    local worker = candidates[call('GET', key('affinity', prefix))]
    if worker then return worker end
  end
end

local function pick_worker(job, workers)
  local candidates, idlest = {}, nil
  for _, worker in ipairs(workers) do
    if has_room(worker, job) and may_join(worker, job) then
      candidates[worker.id] = worker
      if not idlest or occupancy(worker) < occupancy(idlest) then idlest = worker end
    end
  end
  return idlest and #workers > 1 and holder_of_prefix(job, candidates) or idlest
end

-- The newest `batch` job, sparing any that could neither continue nor start over.
local function pick_victim(worker)
  for _, id in ipairs(call('ZREVRANGEBYSCORE', key('worker-jobs', worker.id), '+inf', RANK.batch * BAND)) do
    local job = records.read(id)
    if job and not (job.pinned and job.read) then return job end
  end
end

-- Hands back a `batch` job, to continue later.
local function make_room(job, workers)
  for _, worker in ipairs(workers) do
    local victim = may_join(worker, job) and pick_victim(worker)
    if victim then
      lifecycle.release(victim, false)
      worker.jobs = worker.jobs - 1
      return worker
    end
  end
end

local function assign(job, worker)
  local turns = key('turns', job.model)
  local turn = job.place - RANK[job.priority] * BAND
  if turn > tonumber(call('HGET', turns, job.priority) or turn) then call('HSET', turns, job.priority, turn) end
  lifecycle.leave_queue(job)
  call('HSET', key('job', job.id), 'holder', worker.id)
  call('SADD', key('held', job.model), job.id)
  call('ZADD', key('worker-jobs', worker.id), RANK[job.priority] * BAND + now, job.id)
  call('SADD', key('worker-unproven', worker.id), job.id)
  if is_suspect(job) then call('SADD', key('worker-suspects', worker.id), job.id) end
  -- Until the claim the lease is short: a message that vanished is sent again when it runs out.
  call('ZADD', key('leases'), now + worker.lease / 3, job.id)
  for prefix in string.gmatch(job.prefixes or '', '%S+') do
    call('SET', key('affinity', prefix), worker.id, 'EX', AFFINITY_S)
  end
  celery.send_task(worker.id, job.id)
  worker.jobs = worker.jobs + 1
end

function M.dispatch(model)
  local workers
  while true do
    local id = call('ZRANGE', key('line', model), 0, 0)[1]
    if not id then return end
    workers = workers or available_workers(model)
    if #workers == 0 then return end
    local job = records.read(id)
    if job then
      local worker = pick_worker(job, workers) or (job.priority ~= 'batch' and make_room(job, workers))
      if not worker then return end
      assign(job, worker)
    else
      lifecycle.forget(id, model)
    end
  end
end
