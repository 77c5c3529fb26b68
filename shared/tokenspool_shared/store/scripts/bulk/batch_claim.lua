-- An API process's heartbeat. It renews exactly the leases whose claims still stand, and takes up to `most` batches
-- that nobody drives. Answers the batches that it no longer holds, and those that it has gained.

local lost, gained = {}, {}
for id, claim in pairs(args.held) do
  if call('HGET', key('batch', id), 'claim') == claim then
    call('ZADD', key('batch-leases'), now + args.lease, id)
  else
    lost[#lost + 1] = id
  end
end

for _, id in ipairs(due(key('batch-leases'), args.most)) do
  local batch = read_record('batch', id)
  if batch then
    write_record('batch', batch, {claim = args.claim})
    call('ZADD', key('batch-leases'), now + args.lease, id)
    gained[#gained + 1] = batch_reply(batch)
  else
    retire(id)
  end
end
if args.lease == 0 then wake('batches') end
return {lost, gained}
