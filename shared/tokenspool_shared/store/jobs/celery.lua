-- Celery's wire formats. A message or an event names a job by its id and holds nothing of its request.

local constants = require('constants')
local core = require('core')
local call, key, now = core.call, core.key, core.now

local function envelope(body, headers, tag, exchange, routing_key)
  return cjson.encode({
    body = body,
    headers = headers,
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    properties = {delivery_tag = tag, delivery_info = {exchange = exchange, routing_key = routing_key}},
  })
end

function M.send_task(worker, id)
  local queue = key('queue', worker)
  local headers = {lang = 'py', task = constants.TASK_NAME, id = id, root_id = id, argsrepr = '()', kwargsrepr = '{}'}
  local tag = id .. '.' .. core.stamp()
  call('LPUSH', queue, envelope('[[],{},{}]', headers, tag, '', queue))
  call('EXPIRE', queue, 60)
end

function M.task_fields(retries)
  return {name = constants.TASK_NAME, args = '()', kwargs = '{}', retries = retries}
end

-- Flower hears of a job's changes from the script that makes them, so it is right even when a worker dies. That also
-- costs far less than Celery's own task events, which are off.
function M.tell_flower(job, change, fields)
  fields.type = 'task-' .. change
  fields.uuid = job.id
  fields.hostname = 'tokenspool@' .. (job.worker or 'queue')
  fields.timestamp = now
  local message = envelope(cjson.encode(fields), {}, job.id, 'celeryev', 'task.' .. change)
  call('PUBLISH', '/' .. ARGV[2] .. '.celeryev/task.' .. change, message)
end
