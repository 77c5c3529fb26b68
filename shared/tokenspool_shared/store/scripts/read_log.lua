-- A page of a job's events from `first` on, with the state that they belong to.

local job = read_job(args.id)
if not job then return false end
mark_read(job)
local entries = call('XRANGE', key('job-log', job.id), args.first, '+', 'COUNT', args.count)
return {job.seq, job.status, position(job), entries, job.lost_first or 0, job.lost_last or -1}
