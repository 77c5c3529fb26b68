-- The outbox holds the finished jobs and batches whose webhooks are pending, by when each is next due.
-- None of them expires before its next attempt.

local OUTBOX = key('outbox', 'webhooks')
local MARGIN_S = 60

local function is_batch(id)
  return string.sub(id, 1, 6) == 'batch_'
end

-- The hash that has the field `delivery`.
local function holder_of(id)
  return key(is_batch(id) and 'batch' or 'job-data', id)
end

local function put_off(id, seconds)
  call('ZADD', OUTBOX, now + seconds, id)
  for _, name in ipairs(is_batch(id) and {holder_of(id)} or job_keys(id)) do
    keep_until(name, now + seconds + MARGIN_S)
  end
end
