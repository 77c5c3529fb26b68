-- Records an attempt. A delivery that has ended, or whose job was deleted, stays as it is.

if not call('ZSCORE', OUTBOX, args.id) then return end
local exists = call('EXISTS', holder_of(args.id)) == 1
if exists and args.delivery then call('HSET', holder_of(args.id), 'delivery', args.delivery) end
if exists and args.retry_in then put_off(args.id, args.retry_in) else call('ZREM', OUTBOX, args.id) end
