-- Takes the deliveries that are due. Each stays in the outbox and falls due again after `patience`, so one whose
-- process dies is sent again. Answers their ids, and the seconds until the next is due.

local taken = {}
for _, id in ipairs(due(OUTBOX, args.most)) do
  local holder = holder_of(id)
  if call('EXISTS', holder) == 1 then
    put_off(id, args.patience)
    taken[#taken + 1] = id
  else
    call('ZREM', OUTBOX, id)
  end
end
local first = call('ZRANGE', OUTBOX, 0, 0, 'WITHSCORES')[2]
return {taken, first and tostring(first - now) or false}
