-- One turn of a batch's driver: it stores answers, removes their jobs, adds jobs and moves the cursor, all or none.
-- A step counts only under the present claim and with the very next number: that is why no line is answered twice.
-- ARGV[3] and ARGV[4] are output and error lines. A request and an envelope follow for each job.
-- Answers how the batch is ending, how many lines it may take next and the jobs that have ended; or false once the
-- driver has nothing more to do.

local MOST_JOBS, MOST_BYTES = 64, 2 ^ 20
-- The window holds what the workers can run, as much again to start at once, and this many for a model with none.
local SPARE = 16

local batch = read_record('batch', args.id)
-- With no total, Redis lost the verdict on the file. The next driver checks it again.
if not batch or batch.claim ~= args.claim or not batch.total then return false end
local state, window, outbox = key('batch', batch.id), key('batch-window', batch.id), key('outbox', outbox_of(batch.id))

local function add(field, amount)
  if amount > 0 then batch[field] = call('HINCRBY', state, field, amount) end
end

local function store_lines(kind, lines)
  if lines == '' then return end
  local content = content_key(batch.id .. ':' .. kind)
  for start = 1, #lines, args.chunk_bytes do
    call('RPUSH', content, string.sub(lines, start, start + args.chunk_bytes - 1))
    add(kind .. '_chunks', 1)
  end
  add(kind .. '_bytes', #lines)
  expire_at(content, last_moment(batch))
end

-- An alias may have moved since the file was checked, and the window must fit the workers that its lines now go to.
local function note_model(model)
  local models = cjson.decode(batch.models)
  for _, known in ipairs(models) do
    if known == model then return end
  end
  models[#models + 1] = model
  write_record('batch', batch, {models = cjson.encode(models)})
end

local function feed()
  local models = {}
  for i, new in ipairs(args.jobs) do
    new.outbox = outbox_of(batch.id)
    create(new, ARGV[3 + 2 * i], ARGV[4 + 2 * i])
    call('HSET', window, new.id, new.line)
    if batch.ending then
      cancel(read_job(new.id))
    elseif not args.declared[new.model] and call('HEXISTS', key('models'), new.model) == 0 then
      interrupt(read_job(new.id), 'failed', 'model_not_found', 'The model was retired.', 404)
    end
    models[new.model] = true
  end
  for model in pairs(models) do
    note_model(model)
    dispatch(model)
  end
end

if args.step == batch.step + 1 then
  write_record('batch', batch, {step = args.step, cursor = args.cursor})
  store_lines('output', ARGV[3])
  store_lines('error', ARGV[4])
  for field, amount in pairs(args.counts) do add(field, amount) end
  for _, index in ipairs(args.succeeded) do call('SETBIT', key('batch-succeeded', batch.id), index, 1) end
  for _, job_id in ipairs(args.collected) do remove_from_window(batch.id, job_id) end
  feed()
elseif args.step ~= tonumber(batch.step) then
  -- Redis lost steps that it had confirmed. The next driver goes on from what it does hold.
  return false
end

local in_window = call('HLEN', window)
local unread = batch.total - batch.completed - batch.failed - in_window
if in_window + unread == 0 then
  if not batch.ending then enter(batch, 'finalizing') end
  close(batch, batch.ending or 'completed', args.file_ids)
  return false
end
if not batch.ending and now >= tonumber(batch.expires_at) and (cancel_window(batch.id) or unread > 0) then
  write_record('batch', batch, {ending = 'expired'})
  enter(batch, 'finalizing')
end
expire_at(window, last_moment(batch))

local ended, bytes = {}, 0
for _, job_id in ipairs(call('ZRANGE', outbox, 0, MOST_JOBS - 1)) do
  local job = read_job(job_id)
  ended[#ended + 1] = {job_id, call('HGET', window, job_id), job and snapshot(job) or false}
  bytes = bytes + call('HSTRLEN', key('job-data', job_id), 'output')
  if bytes > MOST_BYTES then break end
end

local room = unread
if not batch.ending and unread > 0 then
  local size = SPARE
  for _, model in ipairs(cjson.decode(batch.models)) do
    for _, worker in ipairs(live_workers(model)) do size = size + 2 * worker.slots end
  end
  room = math.max(0, math.min(unread, size - in_window + #ended))
  if room > 0 and memory_fill() >= args.max_fill then room = 0 end
end
return {batch.ending or false, room, ended}
