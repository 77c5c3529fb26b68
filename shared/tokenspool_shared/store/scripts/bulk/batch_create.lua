-- A batch is refused whole, or has its record, its hold on its file and a lease that is due. Twice makes one batch.
-- A retry reads its parent's file, and starts with the parent's set of lines that succeeded.

local fields = args.batch
local batch = read_record('batch', args.id)
if batch then return {'created', batch_reply(batch)} end

if fields.idempotency then
  local earlier = call('GET', key('batch-idempotency', fields.idempotency))
  batch = earlier and read_record('batch', earlier)
  if batch then return batch.digest == fields.digest and {'repeated', batch_reply(batch)} or {'conflict'} end
end

local file = read_record('file', fields.input_file_id, args.scope)
if not file then return {'no_file'} end
if file.purpose ~= 'batch' then return {'wrong_purpose'} end
local active = key('batches-active', fields.owner)
if call('SCARD', active) >= args.max_active then return {'too_many'} end
if memory_fill() >= args.max_fill then return {'store_full'} end

local defaults, succeeded = ARGV[3], ''
if fields.retry_of then
  defaults = call('GET', key('batch-defaults', fields.retry_of))
  succeeded = call('GET', key('batch-succeeded', fields.retry_of))
  if not defaults or not succeeded then return {'no_file'} end
end

batch = {id = args.id}
write_record('batch', batch, fields)
write_record('batch', batch, {
  status = 'validating', created_at = now, expires_at = now + fields.window_s, input_content = file.content,
  input_chunks = file.chunks, step = 0, cursor = 0, completed = 0, failed = 0,
})
call('SET', key('batch-defaults', batch.id), defaults)
call('SET', key('batch-succeeded', batch.id), succeeded)
if batch.idempotency then call('SET', key('batch-idempotency', batch.idempotency), batch.id) end
call('SADD', active, batch.id)
call('SADD', key('file-readers', file.id), batch.id)
for _, name in ipairs({active, key('file-readers', file.id), content_key(file.content)}) do
  keep_until(name, last_moment(batch))
end
keep_batch(batch, last_moment(batch))
call('ZADD', key('batch-leases'), now, batch.id)
wake('batches')
return {'created', batch_reply(batch)}
