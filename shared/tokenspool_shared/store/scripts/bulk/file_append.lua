-- Stores chunk number `index` of an upload, once. Content that never becomes a file expires.

local content = content_key(args.content)
local stored = call('LLEN', content)
if stored < args.index then return 'lost' end
if stored == args.index then
  if memory_fill() >= args.max_fill then return 'store_full' end
  call('RPUSH', content, ARGV[3])
end
expire_at(content, now + args.patience)
return 'stored'
