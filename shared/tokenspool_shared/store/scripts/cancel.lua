-- Ends a job now, keeping its text, or erases it. A finished job's outcome never changes.

local job = read_job(args.id)
if not job or job.deleted or (args.owner and job.owner ~= args.owner) then return false end
pass_memory_limit()
if args.erase then erase(job) else cancel(job) end
dispatch(job.model)
return snapshot(read_job(args.id))
