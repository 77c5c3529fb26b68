-- Adds one API process's request counts to the totals. Each numbered lot is added once, however often it is sent.

local last = key('http-lot', args.process)
if tonumber(call('GET', last) or 0) >= args.lot then return end
pass_memory_limit()
call('SET', last, args.lot, 'EX', 3600)
for field, amount in pairs(args.counts) do call('HINCRBYFLOAT', key('http-metrics'), field, amount) end
