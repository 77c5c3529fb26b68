-- A worker's last report, or nothing once it has left or died. Silence alone is no death, since a load can starve the
-- heartbeat: its subscription must have closed too, and Redis must have been reachable for a whole lease.

local worker = call('HMGET', key('worker', args.worker), 'report', 'seen', 'lease')
if not worker[1] then return false end
local lease, sweep = tonumber(worker[3]), call('HMGET', key('sweep'), 'last', 'resume')
local reachable = now - (sweep[1] or 0) < lease / 2 and now > tonumber(sweep[2] or 0)
local closed = call('PUBSUB', 'NUMSUB', key('control', args.worker))[2] == 0
if reachable and closed and now - worker[2] > lease then return false end
return worker[1]
