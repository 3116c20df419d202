-- wrk script. Arguments: the workload (pass, first or replay), and a prefix that makes this run's keys its own.
local before, after, workload
local count = 0

function init(args)
  workload = args[1]
  local body = '{"amount":1999,"currency":"eur","customer":"cus_9s6XKzkNRiz8i3","description":"Order 1042, two items",'
    .. '"capture":true,"source":"card_1NqXyz2eZvKYlo2C","receipt_email":"buyer@example.com","fee_rate":0.029,'
    .. '"statement":"EXAMPLE SHOP","return_url":"https://shop.example/done","metadata":{"order":1042},"tags":["web","eu"]}'
  local headers = {["Content-Type"] = "application/json", Authorization = "Bearer sk_bench_0123456789abcdef01234567"}
  if workload ~= "pass" then headers["Idempotency-Key"] = args[2] .. "#" end
  before, after = wrk.format("POST", nil, headers, body):match("^([^#]*)#?(.*)$")
end

function request()
  if workload == "pass" then return before end
  count = count + 1
  return before .. string.format("%012d", workload == "first" and count or count % 100) .. after
end

function done(summary, latency)
  local e = summary.errors
  print(string.format('{"requests":%d,"seconds":%f,"errors":%d,"p50":%f,"p99":%f}', summary.requests, summary.duration / 1e6,
    e.connect + e.read + e.write + e.status + e.timeout, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3))
end
