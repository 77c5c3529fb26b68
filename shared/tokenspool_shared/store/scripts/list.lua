-- The newest jobs made before `before`. One call looks at a bounded number, whatever the filter.

local scope = args.owner and ':owner:' .. args.owner or ':all'
local found = {}
for _, status in ipairs(args.statuses) do
  local page = call('ZREVRANGEBYSCORE', key('jobs', status .. scope), args.before, '-inf', 'WITHSCORES',
    'LIMIT', 0, args.count)
  for i = 1, #page, 2 do found[#found + 1] = {page[i], page[i + 1], tonumber(page[i + 1])} end
end
table.sort(found, function(a, b) return a[3] > b[3] end)

local ids = {}
for i = 1, math.min(#found, args.count) do
  local model = call('HGET', key('job', found[i][1]), 'model')
  if model and (not args.model or model == args.model) then ids[#ids + 1] = found[i][1] end
end
return {ids, #found >= args.count and found[args.count][2]}
