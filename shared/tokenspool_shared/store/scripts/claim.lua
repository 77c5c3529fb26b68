-- Only the worker that a job was sent to can claim it, and only once. The same claim token gets the same answer.

pass_memory_limit()
-- Even a stale message shows that the worker hears them.
local worker = key('worker', args.worker)
if call('EXISTS', worker) == 1 then
  call('HSET', worker, 'took', now)
  call('HDEL', worker, 'missed')
end

local job = read_job(args.id)
if not job then return {'gone'} end

if job.claim ~= args.claim then
  if job.status ~= 'queued' or job.holder ~= args.worker then return {job.status} end
  if expire_if_late(job) then
    dispatch(job.model)
    return {job.status}
  end
  job.attempt, job.worker = job.attempt + 1, args.name
  call('HSET', key('job', job.id), 'claim', args.claim, 'attempt', job.attempt, 'worker', job.worker)
  set_status(job, 'running')
  note(job, 'started')
  tell_flower(job, 'received', {name = TASK, args = '()', kwargs = '{}', retries = job.attempt - 1})
  tell_flower(job, 'started', {})
  if not job.started then
    call('HSET', key('job', job.id), 'started', now)
    observe('queue_wait', job.model, now - job.created, 1)
  end
end
call('ZADD', key('leases'), now + args.lease, job.id)

local data = call('HMGET', key('job-data', job.id), 'request', 'plan')
local log = call('XRANGE', key('job-log', job.id), '-', '+')
return {'claimed', cjson.encode(read_job(job.id)), data[1], data[2], call('HGET', key('configs'), job.model), log}
