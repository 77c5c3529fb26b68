-- A file is a record and a list of chunks, its content. The content lasts while the record does or a batch reads it.

local function content_key(name)
  return key('content', name)
end

local function settle_content(id, content)
  if call('EXISTS', key('file-readers', id)) == 1 then return end
  local expires = call('HGET', key('file', id), 'expires_at')
  if expires then expire_at(content_key(content), expires) else call('UNLINK', content_key(content)) end
end

local function set_file_expiry(file, time)
  write_record('file', file, {expires_at = time})
  expire_at(key('file', file.id), time)
  enlist('file', file, time)
end

-- A `lifetime` is one that the owner asked for, and nothing prolongs it.
local function add_file(id, fields, ttl, lifetime)
  local file = {id = id}
  write_record('file', file, fields)
  write_record('file', file, {created_at = now, lifetime = lifetime})
  set_file_expiry(file, now + math.min(ttl, lifetime or ttl))
  settle_content(id, file.content)
end

local function prolong_file(id, time)
  local file = read_record('file', id)
  if file and not file.lifetime and tonumber(file.expires_at) < time then set_file_expiry(file, time) end
end
