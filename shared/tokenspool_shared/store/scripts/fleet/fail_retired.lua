-- No job stays queued for a retired model. Each call fails a bounded number, and answers 1 where more may be left.

local left = 100
for _, model in ipairs(call('SMEMBERS', key('retired'))) do
  if call('HEXISTS', key('models'), model) == 1 then
    call('SREM', key('retired'), model)
  else
    for _, id in ipairs(call('ZRANGE', key('line', model), 0, left - 1)) do
      local job = read_job(id)
      if job then
        interrupt(job, 'failed', 'model_retired', 'The model was retired while the job was queued.', 410)
      else
        forget(id, model)
      end
      left = left - 1
    end
    if left == 0 then return 1 end
  end
end
return 0
