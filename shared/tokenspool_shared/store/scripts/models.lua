-- Every known model with its details and its queue, from one instant.

local details = read_hash(key('models')) or {}
for _, name in ipairs(args.declared) do
  if not details[name] and call('SISMEMBER', key('retired'), name) == 0 then details[name] = '' end
end
local models = {}
for name, info in pairs(details) do
  models[#models + 1] = {
    name, info, #live_workers(name), call('ZCARD', key('line', name)), call('SCARD', key('held', name)),
  }
end
return models
