-- Totals live in one hash, under `name<TAB>label<TAB>model`, so every API process reports the same figures.
-- A script adds them up in memory and writes each field once.

local BUCKETS = {0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800}
local labels = {}
local totals = {}

local function count(name, label, model, amount)
  if amount == 0 then return end
  local field = name .. '\t' .. label .. '\t' .. model
  totals[field] = (totals[field] or 0) + amount
end

-- A histogram's label is the one bucket that the value falls in, or `sum`.
local function observe(name, model, seconds, times)
  local bucket = '+Inf'
  for _, bound in ipairs(BUCKETS) do
    if seconds <= bound then
      labels[bound] = labels[bound] or tostring(bound)
      bucket = labels[bound]
      break
    end
  end
  count(name, bucket, model, times)
  count(name, 'sum', model, seconds * times)
end

local function flush_metrics()
  for field, amount in pairs(totals) do call('HINCRBYFLOAT', key('metrics'), field, amount) end
end
