-- One step's output for all of a worker's jobs. An event is logged only under the job's present claim and at the
-- very next sequence number: that is the fence. A repeated call changes nothing.
-- Answers the claims that are over, each with its job's status.

local over, freed = {}, {}

local function passes_fence(job, write)
  return job.claim == write.claim
end

local function record_progress(job, tokens)
  local state = key('job', job.id)
  if job.last_token then
    observe('inter_token', job.model, (now - job.last_token) / tokens, tokens)
  else
    call('HSET', state, 'first_token', now, 'first_tokens', tokens)
    observe('first_token', job.model, now - job.created, 1)
  end
  job.completion_tokens = (job.completion_tokens or 0) + tokens
  count('tokens', 'completion', job.model, tokens)
  call('HSET', state, 'last_token', now, 'completion_tokens', job.completion_tokens)
  if job.proven ~= job.attempt then
    call('HSET', state, 'proven', job.attempt, 'strikes', 0)
    clear_suspicion(job)
    freed[job.model] = true
  end
end

local function append(job, write)
  if write.plan then call('HSET', key('job-data', job.id), 'plan', write.plan) end
  if write.pinned then call('HSET', key('job', job.id), 'pinned', 1) end
  for field, value in pairs(write.counts or {}) do
    job[field] = value
    call('HSET', key('job', job.id), field, value)
  end
  if #write.events == 0 then return end
  local tokens = 0
  for _, event in ipairs(write.events) do
    log_event(job, event[1], event[2], table.concat(event[3], ' '))
    tokens = tokens + #event[3]
  end
  call('HSET', key('job', job.id), 'seq', job.seq)
  if write.text ~= '' then call('APPEND', key('job-text', job.id), write.text) end
  if tokens > 0 then record_progress(job, tokens) end
end

-- Redis lost writes that it had confirmed. The next attempt goes on from what the log does hold, and gives the lost
-- sequence numbers to other events.
local function note_lost_tail(job, write)
  local first = math.min(job.lost_first or math.huge, job.seq + 1)
  local last = math.max(job.lost_last or 0, write.seq + #write.events)
  call('HSET', key('job', job.id), 'lost_first', first, 'lost_last', last)
  release(job, false)
end

local function apply(job, write)
  local seq = tonumber(job.seq)
  if seq < write.seq then return note_lost_tail(job, write) end
  if seq == write.seq then append(job, write) end
  if write.output then
    finish(job, 'completed', {output = write.output})
  elseif write.error then
    finish(job, 'failed', {error = write.error})
  else
    expire_if_late(job)
  end
end

pass_memory_limit()
for _, write in ipairs(args.writes) do
  local job = read_job(write.id)
  local fenced = not job or not passes_fence(job, write)
  if not fenced then apply(job, write) end
  if fenced or not job.claim then
    over[#over + 1] = {write.claim, job and job.status or 'gone'}
    if not fenced then freed[job.model] = true end
  end
end
for model in pairs(freed) do dispatch(model) end
return over
