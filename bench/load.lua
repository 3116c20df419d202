-- wrk script. Arguments: the workload (pass, first or replay), a prefix that makes this run's keys its own,
-- and the client: sdk, browser, or a file that holds a request with 36 @ where its key goes.
local before, after, workload
local count = 0

-- With Host, Content-Length and the key, these make 20 headers.
local BROWSER = {
  Accept = "application/json, text/plain, */*", ["Accept-Encoding"] = "gzip, deflate, br, zstd",
  ["Accept-Language"] = "en-GB,en;q=0.9", Connection = "keep-alive", ["Content-Type"] = "application/json",
  Origin = "https://shop.example", Referer = "https://shop.example/checkout", Priority = "u=1, i",
  ["Sec-Ch-Ua"] = '"Chromium";v="140", "Not=A?Brand";v="24"', ["Sec-Ch-Ua-Mobile"] = "?0", ["Sec-Ch-Ua-Platform"] = '"Linux"',
  ["Sec-Fetch-Dest"] = "empty", ["Sec-Fetch-Mode"] = "cors", ["Sec-Fetch-Site"] = "same-origin",
  ["User-Agent"] = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36",
  ["X-CSRFToken"] = "Zk3qT8vB1nXc7LmW0sYd5RfA9hJe2UoP",
  Cookie = "sessionid=h4k2m9x7q1w8e5r3t6y0u2i4o7p9a1s3; csrftoken=Zk3qT8vB1nXc7LmW0sYd5RfA9hJe2UoP; theme=dark; "
    .. "_ga=GA1.1.1234567890.1790000000; _gid=GA1.1.987654321.1790000000; cart=c81e728d9d4c2f63",
}

function init(args)
  workload = args[1]
  if args[3] ~= "sdk" and args[3] ~= "browser" then
    local request = io.open(args[3], "rb"):read("*a")
    local first, last = request:find(string.rep("@", 36), 1, true)
    before, after = first and request:sub(1, first - 1) .. args[2] or request, first and request:sub(last + 1)
    return
  end
  local body = '{"amount":1999,"currency":"eur","customer":"cus_9s6XKzkNRiz8i3","description":"Order 1042, two items",'
    .. '"capture":true,"source":"card_1NqXyz2eZvKYlo2C","receipt_email":"buyer@example.com","fee_rate":0.029,'
    .. '"statement":"EXAMPLE SHOP","return_url":"https://shop.example/done","metadata":{"order":1042},"tags":["web","eu"]}'
  local headers = {["Content-Type"] = "application/json", Authorization = "Bearer sk_bench_0123456789abcdef01234567"}
  if args[3] == "browser" then headers = BROWSER end
  if workload ~= "pass" then headers["Idempotency-Key"] = args[2] .. "#" end
  before, after = wrk.format("POST", nil, headers, body):match("^([^#]*)#?(.*)$")
end

function request()
  if not after or (workload == "pass" and after == "") then return before end
  count = count + 1
  return before .. string.format("%012d", workload == "first" and count or count % 100) .. after
end

function done(summary, latency)
  local e = summary.errors
  print(string.format('{"requests":%d,"seconds":%f,"errors":%d,"p50":%f,"p99":%f}', summary.requests, summary.duration / 1e6,
    e.connect + e.read + e.write + e.status + e.timeout, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3))
end
