-- From here on the model is unknown, even where the settings declare it, until a worker becomes ready for it.

pass_memory_limit()
call('SADD', key('retired'), args.model)
for _, kind in ipairs({'models', 'configs', 'reloads'}) do call('HDEL', key(kind), args.model) end
return call('ZCARD', key('line', args.model))
