-- Each line of a batch is in one place: unread, in the window as a job, or answered in the output or the errors.
-- The batch ends when all are answered. Until then it has a lease, which is due when no process drives it.

local WATCHED_S = 60

local function outbox_of(id)
  return 'batch:' .. id
end

local function wake(name)
  call('PUBLISH', key('outbox'), name)
end

local function batch_reply(batch)
  return {batch.id, call('HGETALL', key('batch', batch.id))}
end

local function has_ended(batch)
  return not call('ZSCORE', key('batch-leases'), batch.id)
end

local function enter(batch, status)
  write_record('batch', batch, {status = status, [status .. '_at'] = now})
end

-- An unfinished batch expires too, in case no API process ever runs again.
local function last_moment(batch)
  return math.max(now, tonumber(batch.expires_at)) + batch.ttl
end

local function keep_batch(batch, time)
  for _, kind in ipairs({'batch', 'batch-defaults', 'batch-succeeded'}) do expire_at(key(kind, batch.id), time) end
  if batch.idempotency then expire_at(key('batch-idempotency', batch.idempotency), time) end
  enlist('batch', batch, time)
  prolong_file(batch.input_file_id, time)
end

-- Answers whether any job was still active.
local function cancel_window(id)
  local models = {}
  for _, job_id in ipairs(call('HKEYS', key('batch-window', id))) do
    local job = read_job(job_id)
    if not job then
      call('ZADD', key('outbox', outbox_of(id)), now, job_id)
    elseif is_active(job) then
      cancel(job)
      models[job.model] = true
    end
  end
  for model in pairs(models) do dispatch(model) end
  return next(models) ~= nil
end

-- A job that somebody is following stays a little longer, so that they see it end.
local function remove_from_window(id, job_id)
  call('HDEL', key('batch-window', id), job_id)
  call('ZREM', key('outbox', outbox_of(id)), job_id)
  local readers = call('PUBSUB', 'NUMSUB', key('events', job_id), key('ended', job_id))
  if readers[2] + readers[4] > 0 or call('HEXISTS', key('job', job_id), 'read') == 1 then
    for _, name in ipairs(job_keys(job_id)) do call('EXPIRE', name, WATCHED_S) end
  else
    call('DEL', unpack(job_keys(job_id)))
  end
end

local function retire(id)
  cancel_window(id)
  for _, job_id in ipairs(call('HKEYS', key('batch-window', id))) do remove_from_window(id, job_id) end
  call('DEL', key('outbox', outbox_of(id)))
  call('ZREM', key('batch-leases'), id)
end

local function close(batch, status, file_ids)
  retire(batch.id)
  enter(batch, status)
  for _, kind in ipairs({'output', 'error'}) do
    if batch[kind .. '_bytes'] then
      local content = batch.id .. ':' .. kind
      add_file(file_ids[kind], {
        owner = batch.owner, filename = batch.id .. '_' .. kind .. '.jsonl', purpose = 'batch_output',
        content = content, bytes = batch[kind .. '_bytes'], chunks = batch[kind .. '_chunks'],
      }, tonumber(batch.ttl), tonumber(batch.output_lifetime))
      write_record('batch', batch, {[kind .. '_file_id'] = file_ids[kind]})
    end
  end
  call('HDEL', key('batch', batch.id), 'claim')
  call('SREM', key('batches-active', batch.owner), batch.id)
  call('SREM', key('file-readers', batch.input_file_id), batch.id)
  local input = read_record('file', batch.input_file_id)
  -- Takes back the time that was added in case the batch used its whole window.
  if input and not input.lifetime and call('EXISTS', key('file-readers', input.id)) == 0 then
    set_file_expiry(input, now + batch.ttl)
  end
  keep_batch(batch, now + batch.ttl)
  settle_content(batch.input_file_id, batch.input_content)
  if batch.webhook then
    call('ZADD', key('outbox', 'webhooks'), now, batch.id)
    wake('webhooks')
  end
end
