-- Files and batches are listed by id, and an id begins with its time, so a listing can go on after a deleted one.
-- An index may name a record that has expired. It lasts as long as the last record in it.

local function expire_at(name, time)
  call('PEXPIREAT', name, math.ceil(time * 1000))
end

local function keep_until(name, time)
  local left = call('PTTL', name)
  if left == -1 or now + left / 1000 < time then expire_at(name, time) end
end

local function index_key(kind, owner)
  return key(kind .. '-index', owner and 'owner:' .. owner or 'all')
end

local function enlist(kind, record, kept_until)
  for _, index in ipairs({index_key(kind), index_key(kind, record.owner)}) do
    for _, id in ipairs(call('ZRANGE', index, 0, 7)) do
      if call('EXISTS', key(kind, id)) == 0 then call('ZREM', index, id) end
    end
    call('ZADD', index, 0, record.id)
    keep_until(index, kept_until)
  end
end

-- With no `owner`, anybody's.
local function read_record(kind, id, owner)
  local record = read_hash(key(kind, id))
  if not record or (owner and record.owner ~= owner) then return nil end
  record.id = id
  return record
end

local function write_record(kind, record, fields)
  for field, value in pairs(fields) do
    record[field] = value
    call('HSET', key(kind, record.id), field, value)
  end
end
