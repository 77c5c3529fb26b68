-- The reports of the workers that were heard within their lease.

local reports = {}
for _, id in ipairs(call('ZRANGEBYSCORE', key('workers'), now, '+inf')) do
  reports[#reports + 1] = call('HGET', key('worker', id), 'report') or nil
end
return reports
