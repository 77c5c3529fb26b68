-- Replaces one stored value only if it is still what the caller read. An empty string stands for no value.
-- ARGV[3] is the value that was read, and ARGV[4] the new one.

local stored = call('HGET', key(args.kind), args.name) or ''
if stored == ARGV[4] then return 1 end
if stored ~= ARGV[3] then return 0 end
pass_memory_limit()
if ARGV[4] == '' then call('HDEL', key(args.kind), args.name) else call('HSET', key(args.kind), args.name, ARGV[4]) end
call('HSET', key('edits'), args.kind, clock[1] .. '.' .. clock[2])
return 1
