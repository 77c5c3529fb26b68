-- A job is refused whole, or has its record and its place in the line. Running this twice makes one job.

local job = read_job(args.id)
if job then return {'created', snapshot(job)} end

if args.idempotency then
  local earlier = call('GET', key('idempotency', args.idempotency))
  local id, digest = string.match(earlier or '', '(%S+) (%S+)')
  job = id and read_job(id)
  if job and digest ~= args.digest then return {'conflict'} end
  if job then
    mark_text_read(job)
    return {'repeated', snapshot(job)}
  end
end

if not args.declared and call('HEXISTS', key('models'), args.model) == 0 then return {'unknown_model'} end
if call('ZCARD', key('line', args.model)) >= args.max_queued then return {'queue_full'} end
if args.max_owner_queued and call('ZCARD', key('jobs', 'queued:owner:' .. args.owner)) >= args.max_owner_queued then
  return {'owner_queue_full'}
end
if memory_fill() >= args.max_fill then return {'store_full'} end

if args.idempotency then call('SET', key('idempotency', args.idempotency), args.id .. ' ' .. args.digest) end
create(args, ARGV[3], ARGV[4])
dispatch(args.model)
return {'created', snapshot(read_job(args.id))}
