-- A worker has at most one pending command, which stays until the worker reports it done.

local state = key('worker', args.worker)
if call('EXISTS', state) == 0 then return 'gone' end
local pending = call('HGET', state, 'command')
if pending and pending ~= ARGV[3] then return 'busy' end
call('HSET', state, 'command', ARGV[3])
nudge(args.worker)
return 'sent'
