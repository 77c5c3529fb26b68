-- Every change of a job's state. An active job is either in its model's line or held by one worker under a lease,
-- never both and never neither. A finished job has exactly one `done` event, and every key of it expires.

local STRIKES = 3
local TOMBSTONE_S = 60
-- A place in a line is its priority's rank times this, plus its turn.
local BAND = 2 ^ 44

local function set_status(job, status)
  if not job.batch then
    for _, scope in ipairs({':all', ':owner:' .. job.owner}) do
      if job.status then call('ZREM', key('jobs', job.status .. scope), job.id) end
      if status then call('ZADD', key('jobs', status .. scope), job.created, job.id) end
    end
  end
  if status then call('HSET', key('job', job.id), 'status', status) end
  job.status = status
end

local function note(job, event)
  local data = key('job-data', job.id)
  local timeline = call('HGET', data, 'timeline') or ''
  -- A batch job may be handed over without end; its first steps and its last tell the story.
  if #timeline > 4096 and is_active(job) then return end
  local milestone = cjson.encode({at = now, event = event, worker = job.worker})
  call('HSET', data, 'timeline', timeline .. milestone .. '\n')
end

-- The caller stores `job.seq`.
local function log_event(job, kind, data, token_ids)
  job.seq = string.format('%d', job.seq + 1)
  call('XADD', key('job-log', job.id), job.seq .. '-0', 'a', job.attempt, 'k', kind, 'd', data, 't', token_ids)
  call('PUBLISH', key('events', job.id), job.seq .. ' ' .. job.attempt .. ' ' .. kind .. ' ' .. data)
end

local function nudge(worker)
  call('PUBLISH', key('control', worker), '')
end

local function clear_suspicion(job)
  call('SREM', key('worker-unproven', job.holder), job.id)
  call('SREM', key('worker-suspects', job.holder), job.id)
end

-- Dropping the claim is what fences the worker.
local function unhold(job)
  call('ZREM', key('worker-jobs', job.holder), job.id)
  call('SREM', key('held', job.model), job.id)
  call('ZREM', key('leases'), job.id)
  call('HDEL', key('job', job.id), 'holder', 'claim')
  clear_suspicion(job)
  job.holder, job.claim = nil, nil
end

local function first_turn(model, floor)
  local head = call('ZRANGEBYSCORE', key('line', model), floor, floor + BAND - 1, 'WITHSCORES', 'LIMIT', 0, 1)
  return head[2] and head[2] - floor
end

-- Turns start again whenever a line empties, so a job's old turn may now lie behind jobs that came after it.
local function rejoin_line(job)
  local turn = job.place % BAND
  local floor = job.place - turn
  local first = first_turn(job.model, floor)
  if first then turn = math.max(0, math.min(turn, first - 1)) end
  call('HSET', key('job', job.id), 'place', floor + turn)
  call('ZADD', key('line', job.model), floor + turn, job.id)
end

local function leave_line(job)
  call('ZREM', key('line', job.model), job.id)
  if call('EXISTS', key('line', job.model)) == 0 then call('DEL', key('turns', job.model)) end
end

local function account(job)
  count('jobs', job.status, job.model, 1)
  for _, kind in ipairs({'prompt', 'completion', 'cached', 'drafted', 'accepted'}) do
    local tokens = tonumber(job[kind .. '_tokens'] or 0)
    -- Completion tokens were counted as they came.
    if kind ~= 'completion' then count('tokens', kind, job.model, tokens) end
    if tokens > 0 then call('HINCRBY', key('usage', job.owner), kind .. '_tokens\t' .. job.model, tokens) end
  end
  call('HINCRBY', key('usage', job.owner), 'jobs\t' .. job.model, 1)
end

-- `outcome` has `output` or `error`, as JSON.
local function finish(job, status, outcome)
  if job.holder then unhold(job) else leave_line(job) end
  set_status(job, status)
  log_event(job, 'done', '{}', '')
  note(job, status)
  account(job)
  call('HSET', key('job', job.id), 'seq', job.seq, 'finished', now)
  call('HDEL', key('job-data', job.id), 'plan')
  for field, value in pairs(outcome) do call('HSET', key('job-data', job.id), field, value) end
  call('ZREM', key('deadlines'), job.id)
  local ttl = math.ceil(job.ttl * 1000)
  for _, name in ipairs(job_keys(job.id)) do call('PEXPIRE', name, ttl) end
  if job.idempotency then call('PEXPIRE', key('idempotency', job.idempotency), ttl) end
  if job.batch then
    call('DEL', key('job-log', job.id))
  else
    call('ZADD', key('expiries'), now + job.ttl, job.id .. ' ' .. status .. ' ' .. job.owner)
  end
  if job.outbox then
    call('ZADD', key('outbox', job.outbox), now, job.id)
    call('PUBLISH', key('outbox'), job.outbox)
  end
  call('PUBLISH', key('ended', job.id), '')
  if status == 'completed' then
    tell_flower(job, 'succeeded', {result = status, runtime = now - (job.started or now)})
  elseif status == 'failed' then
    -- Only the code, since Flower shows it to people who may not see the job.
    tell_flower(job, 'failed', {exception = cjson.decode(outcome.error).code, traceback = ''})
  else
    tell_flower(job, 'revoked', {expired = status == 'expired'})
  end
end

-- Ends a job behind its worker's back.
local function interrupt(job, status, code, message, http_status)
  if job.holder then nudge(job.holder) end
  finish(job, status, {error = cjson.encode({code = code, message = message, status = http_status})})
end

local function cancel(job)
  if is_active(job) then interrupt(job, 'cancelled', 'cancelled', 'The job was cancelled.', 409) end
end

local function expire_if_late(job)
  if not job.deadline or tonumber(job.deadline) > now then return false end
  local message = string.format('The job did not end within its timeout of %g s.', job.deadline - job.created)
  interrupt(job, 'expired', 'timeout', message, 408)
  return true
end

-- A tombstone stays for a while, so that open streams can still end and a listing can page past the job.
local function erase(job)
  cancel(job)
  call('ZREM', key('expiries'), job.id .. ' ' .. job.status .. ' ' .. job.owner)
  set_status(job, nil)
  if job.idempotency then call('DEL', key('idempotency', job.idempotency)) end
  if job.outbox and not job.batch then call('ZREM', key('outbox', job.outbox), job.id) end
  call('DEL', unpack(job_keys(job.id), 2))
  call('HSET', key('job', job.id), 'deleted', 1)
  call('EXPIRE', key('job', job.id), TOMBSTONE_S)
end

-- Takes a job from its worker and puts it at the front of its priority. Only a crash is a strike.
local function release(job, crashed)
  local was_running = job.status == 'running'
  if was_running and crashed then
    count('failovers', '', job.model, 1)
    if call('HINCRBY', key('job', job.id), 'strikes', 1) >= STRIKES then
      local message = 'The job lost its worker ' .. STRIKES .. ' times with no progress. It may be what crashes them.'
      return interrupt(job, 'failed', 'worker_lost', message, 500)
    end
  end
  nudge(job.holder)
  unhold(job)
  rejoin_line(job)
  if was_running then
    set_status(job, 'queued')
    note(job, crashed and 'failed_over' or 'handed_over')
    if not crashed then count('handovers', '', job.model, 1) end
    tell_flower(job, 'retried', {exception = crashed and 'worker lost' or 'handed over', traceback = ''})
  end
end

-- A held or queued id whose record is gone was removed by hand or evicted.
local function forget(id, model, worker)
  call('ZREM', key('leases'), id)
  call('ZREM', key('deadlines'), id)
  if model then
    call('ZREM', key('line', model), id)
    call('SREM', key('held', model), id)
  end
  if worker then
    call('ZREM', key('worker-jobs', worker), id)
    clear_suspicion({id = id, holder = worker})
  end
end
