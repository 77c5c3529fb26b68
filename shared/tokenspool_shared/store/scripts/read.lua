-- Each job's state, text and last event id come from one instant.

local snapshots = {}
for _, id in ipairs(args.ids) do
  local job = read_job(id)
  if job and (not args.owner or job.owner == args.owner) then
    if args.reveals then mark_text_read(job) end
    snapshots[#snapshots + 1] = snapshot(job)
  end
end
return snapshots
