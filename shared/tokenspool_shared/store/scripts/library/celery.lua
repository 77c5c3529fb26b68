-- Celery's wire formats. A message or an event names a job by its id and holds nothing of its request.

local TASK = 'tokenspool.job'

local function envelope(body, headers, tag, exchange, routing_key)
  return cjson.encode({
    body = body,
    headers = headers,
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    properties = {delivery_tag = tag, delivery_info = {exchange = exchange, routing_key = routing_key}},
  })
end

local function send_task(worker, id)
  local queue = key('queue', worker)
  local headers = {lang = 'py', task = TASK, id = id, root_id = id, argsrepr = '()', kwargsrepr = '{}'}
  local tag = id .. '.' .. clock[1] .. '.' .. clock[2]
  call('LPUSH', queue, envelope('[[],{},{}]', headers, tag, '', queue))
  call('EXPIRE', queue, 60)
end

-- Flower hears of a job's changes from the script that makes them, so it is right even when a worker dies. That also
-- costs far less than Celery's own task events, which are off.
local function tell_flower(job, change, fields)
  fields.type = 'task-' .. change
  fields.uuid = job.id
  fields.hostname = 'tokenspool@' .. (job.worker or 'queue')
  fields.timestamp = now
  local message = envelope(cjson.encode(fields), {}, job.id, 'celeryev', 'task.' .. change)
  call('PUBLISH', '/' .. ARGV[2] .. '.celeryev/task.' .. change, message)
end
