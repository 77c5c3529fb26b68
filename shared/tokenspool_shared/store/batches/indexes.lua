-- Files and batches are listed by id, and an id begins with its time, so a listing can go on after a deleted one.
-- An index may name a record that has expired. It lasts as long as the last record in it.

local core = require('core')
local call, key, now = core.call, core.key, core.now

function M.expire_at(name, time)
  call('PEXPIREAT', name, math.ceil(time * 1000))
end

function M.keep_until(name, time)
  local left = call('PTTL', name)
  if left == -1 or now + left / 1000 < time then M.expire_at(name, time) end
end

function M.key(kind, owner)
  return key(kind .. '-index', owner and 'owner:' .. owner or 'all')
end

function M.add(kind, record, kept_until)
  for _, index in ipairs({M.key(kind), M.key(kind, record.owner)}) do
    for _, id in ipairs(call('ZRANGE', index, 0, 7)) do
      if call('EXISTS', key(kind, id)) == 0 then call('ZREM', index, id) end
    end
    call('ZADD', index, 0, record.id)
    M.keep_until(index, kept_until)
  end
end

function M.write(kind, record, fields)
  for field, value in pairs(fields) do
    record[field] = value
    call('HSET', key(kind, record.id), field, value)
  end
end

-- A record as Redis holds it, in text: a reply would cut a Lua number to an integer.
function M.reply(kind, id, owner)
  local record = core.read(kind, id, owner)
  return record and {map = record}
end

-- A page of files or batches, and where the next page starts.
function M.list(args)
  local index, from = M.key(args.kind, args.owner), args.after and '(' .. args.after
  local ids = args.oldest_first and call('ZRANGEBYLEX', index, from or '-', '+', 'LIMIT', 0, args.count)
    or call('ZREVRANGEBYLEX', index, from or '+', '-', 'LIMIT', 0, args.count)
  local entries = {}
  for _, id in ipairs(ids) do entries[#entries + 1] = M.reply(args.kind, id) end
  return {map = {entries = entries, next = #ids == args.count and ids[#ids]}}
end

function M.read(args)
  return M.reply(args.kind, args.id, args.owner)
end
