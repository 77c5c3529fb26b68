-- A worker's heartbeat. It renews exactly the leases whose claims still stand, and a worker that is not ready holds
-- no job afterwards but those in `keep`. Answers the claims that are over, and the worker's pending command.

local state = key('worker', args.id)
local before = call('HMGET', state, 'model', 'state', 'command')
local ready = args.state == 'ready' and not args.leaving

pass_memory_limit()
if before[1] and (not ready or before[1] ~= args.model) then call('SREM', key('ready', before[1]), args.id) end
call('HSET', state, 'report', ARGV[3], 'model', args.model, 'state', args.state, 'seen', now, 'lease', args.lease,
  'slots', args.slots, 'reserved', args.reserved, 'full', args.full and 1 or 0)
call('PEXPIRE', state, math.ceil(math.max(60, 2 * args.lease) * 1000))
call('ZADD', key('workers'), now + args.lease, args.id)
if ready then
  call('SADD', key('ready', args.model), args.id)
  -- Only on becoming ready, so that a retired model stays retired.
  if before[2] ~= 'ready' or before[1] ~= args.model then call('HSET', key('models'), args.model, ARGV[4]) end
end

local models = {[args.model] = true}
for _, id in ipairs(call('ZRANGE', key('worker-jobs', args.id), 0, -1)) do
  if call('EXISTS', key('job', id)) == 0 then
    forget(id, args.model, args.id)
  elseif not ready and not args.keep[id] then
    local job = read_job(id)
    models[job.model] = true
    release(job, args.crashed)
  end
end

local over = {}
for claim, id in pairs(args.claims) do
  local job = call('HMGET', key('job', id), 'claim', 'status')
  if job[1] == claim then
    call('ZADD', key('leases'), now + args.lease, id)
  else
    over[#over + 1] = {claim, job[2] or 'gone'}
  end
end

local command = before[3]
if command and cjson.decode(command).id == args.done_command then
  call('HDEL', state, 'command')
  command = false
end
if args.leaving then
  call('DEL', state, key('queue', args.id))
  call('ZREM', key('workers'), args.id)
end
for model in pairs(models) do dispatch(model) end
return {over, command}
