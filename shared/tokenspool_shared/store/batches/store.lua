-- The API's scripts for batches, but for `step`.

local constants = require('constants')
local core = require('core')
local files = require('batches.files')
local indexes = require('batches.indexes')
local batches = require('batches.lifecycle')
local call, key, now = core.call, core.key, core.now

local function answer(result, batch)
  return {map = {result = result, record = batch and indexes.reply('batch', batch.id)}}
end

-- A batch is refused whole, or has its record, its hold on its file and a lease that is due. Twice makes one batch.
-- A retry reads its parent's file, and starts with the parent's set of lines that succeeded.
function M.create(args, defaults)
  local fields = args.batch
  local batch = core.read('batch', args.id)
  if batch then return answer('created', batch) end

  if fields.idempotency then
    local earlier = call('GET', key('batch-idempotency', fields.idempotency))
    batch = earlier and core.read('batch', earlier)
    if batch then return batch.digest == fields.digest and answer('repeated', batch) or answer('conflict') end
  end

  local file = core.read('file', fields.input_file_id, args.scope)
  if not file then return answer('no_file') end
  if file.purpose ~= 'batch' then return answer('wrong_purpose') end
  local active = key('batches-active', fields.owner)
  if call('SCARD', active) >= args.max_active then return answer('too_many') end
  if core.memory_fill() >= args.max_fill then return answer('store_full') end

  local succeeded = ''
  if fields.retry_of then
    defaults = call('GET', key('batch-defaults', fields.retry_of))
    succeeded = call('GET', key('batch-succeeded', fields.retry_of))
    if not defaults or not succeeded then return answer('no_file') end
  end

  batch = {id = args.id}
  indexes.write('batch', batch, fields)
  indexes.write('batch', batch, {
    status = 'validating', created_at = now, expires_at = now + fields.window_s, input_content = file.content,
    input_chunks = file.chunks, step = 0, cursor = 0, completed = 0, failed = 0,
  })
  call('SET', key('batch-defaults', batch.id), defaults)
  call('SET', key('batch-succeeded', batch.id), succeeded)
  if batch.idempotency then call('SET', key('batch-idempotency', batch.idempotency), batch.id) end
  call('SADD', active, batch.id)
  call('SADD', key('file-readers', file.id), batch.id)
  for _, name in ipairs({active, key('file-readers', file.id), files.content_key(file.content)}) do
    indexes.keep_until(name, batches.last_moment(batch))
  end
  batches.keep(batch, batches.last_moment(batch))
  call('ZADD', key('batch-leases'), now, batch.id)
  batches.wake(constants.UNCLAIMED)
  return answer('created', batch)
end

-- Frees the batch's slots now. Its coordinator then answers every line that is left. An ending never changes.
function M.cancel(args)
  local batch = core.read('batch', args.id, args.owner)
  if not batch then return false end
  core.pass_memory_limit()
  if args.disown and batch.idempotency then
    call('DEL', key('batch-idempotency', batch.idempotency))
    call('HDEL', key('batch', batch.id), 'idempotency')
  end
  if call('ZSCORE', key('batch-leases'), batch.id) and not batch.ending then
    indexes.write('batch', batch, {ending = 'cancelled'})
    batches.enter(batch, 'cancelling')
    batches.cancel_window(batch.id)
    batches.wake(batches.outbox_of(batch.id))
  end
  return indexes.reply('batch', batch.id)
end

-- An API process's heartbeat. It renews exactly the leases whose claims still stand, and takes up to `most` batches
-- that nobody holds. Answers the batches that it no longer holds, and those that it has gained.
function M.claim(args)
  local lost, gained = {}, {}
  for id, claim in pairs(args.held) do
    if call('HGET', key('batch', id), 'claim') == claim then
      call('ZADD', key('batch-leases'), now + args.lease, id)
    else
      lost[#lost + 1] = id
    end
  end

  for _, id in ipairs(core.due(key('batch-leases'), args.most)) do
    local batch = core.read('batch', id)
    if batch then
      indexes.write('batch', batch, {claim = args.claim})
      call('ZADD', key('batch-leases'), now + args.lease, id)
      gained[#gained + 1] = indexes.reply('batch', batch.id)
    else
      batches.clear(id)
    end
  end
  if args.lease == 0 then batches.wake(constants.UNCLAIMED) end
  return {map = {lost = lost, gained = gained}}
end

-- Starts a batch whose file is valid, or ends one that cannot run. Only its coordinator may.
function M.start(args)
  local batch = core.read('batch', args.id)
  if not batch or batch.claim ~= args.claim then return false end
  if args.errors then
    indexes.write('batch', batch, {errors = args.errors})
    batches.close(batch, batch.ending == 'cancelled' and 'cancelled' or 'failed', args.file_ids)
  elseif not batch.total then
    indexes.write('batch', batch, {total = args.total, models = args.models, implied_model = args.implied_model})
    if not batch.ending then batches.enter(batch, 'in_progress') end
  end
  return indexes.reply('batch', batch.id)
end
