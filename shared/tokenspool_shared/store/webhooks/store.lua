-- The outbox holds the finished jobs and batches whose webhooks are pending, by when each is next due.
-- None of them expires before its next attempt.

local constants = require('constants')
local core = require('core')
local indexes = require('batches.indexes')
local records = require('jobs.records')
local call, key, now = core.call, core.key, core.now

local OUTBOX = key('outbox', constants.WEBHOOK_OUTBOX)
local MARGIN_S = 60

local function is_batch(id)
  return string.find(id, constants.BATCH_ID_PREFIX, 1, true) == 1
end

-- The hash that has the field `delivery`.
local function holder_of(id)
  return key(is_batch(id) and 'batch' or 'job-data', id)
end

local function put_off(id, seconds)
  call('ZADD', OUTBOX, now + seconds, id)
  for _, name in ipairs(is_batch(id) and {holder_of(id)} or records.keys(id)) do
    indexes.keep_until(name, now + seconds + MARGIN_S)
  end
end

-- Takes the deliveries that are due. Each stays in the outbox and falls due again after `lease`, so one whose
-- process dies is sent again. Answers their ids, and the seconds until the next is due.
function M.claim(args)
  local taken = {}
  for _, id in ipairs(core.due(OUTBOX, args.most)) do
    if call('EXISTS', holder_of(id)) == 1 then
      put_off(id, args.lease)
      taken[#taken + 1] = id
    else
      call('ZREM', OUTBOX, id)
    end
  end
  local first = call('ZRANGE', OUTBOX, 0, 0, 'WITHSCORES')[2]
  return {map = {ids = taken, wait = first and tostring(first - now)}}
end

-- Records an attempt. A delivery that has ended, or whose job was deleted, stays as it is.
function M.settle(args)
  if not call('ZSCORE', OUTBOX, args.id) then return end
  local exists = call('EXISTS', holder_of(args.id)) == 1
  if exists and args.delivery then call('HSET', holder_of(args.id), 'delivery', args.delivery) end
  if exists and args.retry_in then put_off(args.id, args.retry_in) else call('ZREM', OUTBOX, args.id) end
end
