-- Starts a batch whose file is valid, or ends one that cannot run. Only its driver may, and a repeat changes nothing.

local batch = read_record('batch', args.id)
if not batch or batch.claim ~= args.claim then return false end
if args.errors then
  write_record('batch', batch, {errors = args.errors})
  close(batch, batch.ending == 'cancelled' and 'cancelled' or 'failed', args.file_ids)
elseif not batch.total then
  write_record('batch', batch, {total = args.total, models = args.models, implied_model = args.implied_model})
  if not batch.ending then enter(batch, 'in_progress') end
end
return batch_reply(batch)
