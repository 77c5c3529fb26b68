-- Frees the batch's slots now. Its driver then answers every line that is left. An ending never changes.

local batch = read_record('batch', args.id, args.owner)
if not batch then return false end
pass_memory_limit()
if args.disown and batch.idempotency then
  call('DEL', key('batch-idempotency', batch.idempotency))
  call('HDEL', key('batch', batch.id), 'idempotency')
end
if not has_ended(batch) and not batch.ending then
  write_record('batch', batch, {ending = 'cancelled'})
  enter(batch, 'cancelling')
  cancel_window(batch.id)
  wake(outbox_of(batch.id))
end
return batch_reply(batch)
