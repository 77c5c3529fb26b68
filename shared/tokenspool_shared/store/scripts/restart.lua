-- A job's output is thrown away only if nobody has seen any of it.

local job = read_job(args.id)
if not job or job.claim ~= args.claim then return 0 end
if job.seq == '0' then return 1 end
if job.read then return 0 end
call('DEL', key('job-log', job.id), key('job-text', job.id))
call('HDEL', key('job', job.id), 'first_token', 'last_token', 'first_tokens', 'completion_tokens')
call('HSET', key('job', job.id), 'seq', 0)
return 1
