-- A page of files or batches, and where the next page starts.

local index, from = index_key(args.kind, args.owner), args.after and '(' .. args.after
local ids = args.oldest_first and call('ZRANGEBYLEX', index, from or '-', '+', 'LIMIT', 0, args.count)
  or call('ZREVRANGEBYLEX', index, from or '+', '-', 'LIMIT', 0, args.count)
local records = {}
for _, id in ipairs(ids) do
  local fields = call('HGETALL', key(args.kind, id))
  if #fields > 0 then records[#records + 1] = {id, fields} end
end
return {records, #ids == args.count and ids[#ids]}
