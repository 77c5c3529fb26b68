-- A batch that is reading the file still finishes.

local file = read_record('file', args.id, args.owner)
if not file then return false end
call('DEL', key('file', file.id))
call('ZREM', index_key('file'), file.id)
call('ZREM', index_key('file', file.owner), file.id)
settle_content(file.id, file.content)
return true
