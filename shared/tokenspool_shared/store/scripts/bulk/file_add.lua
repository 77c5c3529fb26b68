-- A file appears only when all its chunks are there.

if call('LLEN', content_key(args.file.content)) ~= args.file.chunks then return false end
add_file(args.id, args.file, args.ttl, args.lifetime)
return call('HGETALL', key('file', args.id))
