"""A request for each kind of caller, key and fingerprint that a format had. format-*/kinds* hold their records."""

import gzip

import jwt

SECRET = "s" * 32
UUID = "8e03978e-40d5-43e8-bc93-6894a57f9324"
ROUTES = [
    {"path": "/none", "caller": "none"},
    {"path": "/header", "caller": "header:X-User"},
    {"path": "/token", "caller": "header:Authorization"},
    {"path": "/cookie", "key": "form:id", "caller": "cookie:session"},
    {"path": "/list", "key": ["json:/a", "query:b"], "caller": ["header:X-User", "cookie:t"]},
    {"path": "/jwt", "caller": {"jwt": {"secret": SECRET}}},
    {"path": "/ignore", "fingerprint": {"ignore": ["/at"]}},
    {"path": "/first-wins", "key": "json:/email", "caller": "header:X-User", "fingerprint": "none"},
    {"path": "/content", "key": "content", "caller": "header:X-User"},
    {"path": "/takeover", "on_unknown": "retry"},
    *({"path": f"/{name}", "preset": name} for name in ("github", "stripe", "standard-webhooks", "sns", "pubsub")),
]
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
ANN = {"X-User": "ann"}
BROWSER = {"Cookie": "session=s1; flag; _fbp=1; _ga=2; XSRF-TOKEN=3", "X-CSRFToken": "3", "X-Branch": "north"}
PARTS = "".join(f'--b\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n1\r\n' for name in "za") + "--b--\r\n"
ZIPPED = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
TOKEN = jwt.encode({"sub": "ann", "iss": "us", "aud": "pay"}, SECRET, "HS256")
# A target, a key, headers and a body.
REQUESTS = [
    ("/default?z=1&a=2", "plain", BROWSER, {"b": 1.50, "a": "é"}),
    ("/default", UUID, {"Authorization": "Bearer " + "a" * 30, **FORM}, "z=1&a=2"),
    ("/second-caller", "plain", {"Authorization": "bob"}, b"\xff"),
    ("/third-caller", "plain", {"X-Api-Key": "eve"}, b""),
    ("/multipart", "parts", {"Content-Type": "multipart/form-data; boundary=b"}, PARTS),
    ("/zipped", "zipped", ZIPPED, gzip.compress(b'{"a": 1}', mtime=1, compresslevel=0)),
    ("/large", "large", {}, {"lines": list(range(40_000))}),
    ("/joined", "twice, twice", {}, b""),
    ("/none", "none", ANN, b"x"),
    ("/header", "shared", ANN, b"x"),
    ("/header?bob", "shared", {"X-User": "bob"}, b"x"),
    ("/token", "token", {"Authorization": "Bearer 1"}, b"x"),
    ("/cookie", None, {"Cookie": "session=s1", **FORM}, f"item=7&id={UUID[:-1]}0"),
    ("/list?b=2", None, {**ANN, "Cookie": "t=1"}, {"a": 1}),
    ("/jwt", "jwt", {"Authorization": f"Bearer {TOKEN}"}, b"x"),
    ("/ignore", "ignore", {}, {"a": 1, "at": 2}),
    ("/first-wins", None, ANN, {"email": "zoë@example.com"}),
    ("/content?z=1&a=2", None, {**ANN, **FORM}, "z=1&a=2"),
    ("/github", None, {"X-GitHub-Delivery": "g1"}, b"x"),
    ("/stripe", None, {}, {"id": "evt_1"}),
    ("/standard-webhooks", None, {"webhook-id": "msg_1"}, b"x"),
    ("/sns", None, {"x-amz-sns-message-id": "m1", "x-amz-sns-subscription-arn": "arn:1"}, b"x"),
    ("/pubsub", None, {}, {"message": {"message_id": "7"}, "subscription": "projects/p/subscriptions/s"}),
]
LOST = [("/lost?drop", "lost", {}, b""), ("/takeover?drop", "takeover", {}, b"")]

ROUTES_2 = [
    *ROUTES,
    {"path": "/ignoring", "caller": {"ignore": ["header:X-Nonce"]}},
    {"path": "/mesh", "caller": "header:X-Forwarded-Client-Cert"},
]
SHOP = {
    "Authorization": "Bearer " + "a" * 30, "Origin": "https://shop.example", "X-Branch": "north",
    "Prefer": "return=all",
    "Cookie": f"session={'s' * 24}; cart=7; theme=dark; rl_session=1; ajs_user_id=5", "X-Refund-Request-Id": "r1",
    "baggage": "tenant=a", "x-fapi-interaction-id": "1", "X-Akamai-G2O-Auth-Data": "1", "X-Sub": "ann",
}  # fmt: skip
PROXIED = {"X-Forwarded-Host": "a.example", "Forwarded": "host=a.example", "X-HTTP-Method-Override": "PUT"}
MESH = {"X-Forwarded-Client-Cert": "By=spiffe://c/api;Hash=1;URI=spiffe://c/web"}
REQUESTS_2 = [
    *REQUESTS,
    ("/shop", "order-1", SHOP, {"amount": 5}),
    ("/shop", UUID[:-1] + "1", SHOP, {"amount": 5}),
    ("/guest?cookie", "cart-1", {"Origin": "https://shop.example"}, {"amount": 5}),
    ("/proxied", "proxied", {**PROXIED, "Content-Type": "application/soap+xml; action=Pay"}, b"x"),
    ("/ignoring", "ignoring", {"X-Nonce": 1, "X-Branch": "north"}, b"x"),
    ("/pod", "pod", MESH, b"x"),
    ("/mesh", "mesh", MESH, b"x"),
    ("/many", "many", {"Cookie": "; ".join(f"{'user' * (n % 2)}{n}{'x' * n}=1" for n in range(99))}, b"x"),
    ("/github?tenant=a", None, {"X-GitHub-Delivery": "g2"}, b"x"),
    # More records of one key than a store reads at once.
    *((f"/tenants?{n}", "1001", {"X-Api-Key": n}, b"x") for n in range(12)),
    *((f"/header?{n}", "1002", {"X-User": n}, b"x") for n in range(12)),
]

ROUTES_3 = [
    *ROUTES_2,
    {"path": "/scoped/**", "key_scope": "endpoint", "caller": "header:X-User"},
    {"path": "/included", "fingerprint": {"include": ["header:X-Dry-Run", "cookie:shop"], "numbers": "value"}},
    {"path": "/starred", "fingerprint": {"ignore": ["/*/at"]}},
    {"path": "/transactions/{id}", "key": "path:id", "labels": {"id": "path:id"}},
]
REQUESTS_3 = [
    *((target.replace("/tenants?", "/tenants/"), *rest) for target, *rest in REQUESTS_2),  # an endpoint each
    ("/scoped/a", "scoped", ANN, b"x"),
    ("/scoped/b", "scoped", ANN, b"x"),
    ("/included", "included", {"X-Dry-Run": 0, "Cookie": "shop=7"}, {"amount": 12.50, "big": 1e30}),
    ("/starred", "starred", {}, [{"a": 1, "at": 2}]),
    ("/transactions/7", None, {}, b"x"),
    (f"/compressed?{'a' * 300}", "compressed", {}, b"x"),
]
# What the release itself has left in format-3/release*, beyond those.
ROUTES_RELEASED = [
    *ROUTES_3,
    {"path": "/unstable", "caller": {"jwt": {"secret": SECRET}, "stable": False}},
    {"path": "/own-key", "preset": "sns", "key": "query:id"},
    {"path": "/{name}:cancel", "methods": ["PUT"]},
    {"path": "/{name}:cancel", "key": "path:name"},
    {"path": "/Hosted", "host": "10.0.0.1", "key": "query:id"},
    *({"path": f"/{name}", "preset": name} for name in ("shopify", "cloudevents")),
]
REQUESTS_RELEASED = [
    *REQUESTS_3,
    ("/unstable", "unstable", {"Authorization": f"Bearer {TOKEN}"}, b"x"),
    ("/own-key?id=own", None, {"x-amz-sns-subscription-arn": "arn:1"}, b"x"),
    ("/order-9:cancel", None, {}, b"x"),
    ("/Hosted?id=hosted", None, {"Host": "10.0.0.1"}, b"x"),
    ("/hosted?id=hosted", "hosted-too", {"Host": "10.0.0.1"}, b"x"),
    ("/shopify", None, {"X-Shopify-Event-Id": "s1", **PROXIED}, b"x"),
    ("/cloudevents", None, {}, {"source": "shop", "id": "e1", "data": 1}),
    ("/Hidden;v=1", "hidden", {"Cookie": "_ga=1, session=ann; session=bob"}, b"x"),
    ("/redirected?307", "redirected", {"Authorization": "ann"}, b"x"),
    ("/followed", "redirected", {"Authorization": "ann"}, b"x"),
]
ROUTES_4 = [
    *ROUTES_RELEASED,
    {"path": "/tenant", "caller": {"jwt": {"secret": SECRET, "claim": ["sub", "aud"]}}},
    {"path": "/own-content", "key": "content"},
    {"path": "/gitlab", "preset": "gitlab"},
]
REQUESTS_4 = [
    # /hosted is now another spelling of /Hosted, and a guest's cookie is replayed only under a random key.
    *(one for one in REQUESTS_RELEASED if not one[0].startswith(("/hosted", "/guest"))),
    ("/guest?cookie", UUID[:-1] + "2", {"Origin": "https://shop.example"}, {"amount": 5}),
    ("/tenant", "tenant", {"Authorization": f"Bearer {TOKEN}", "X-Org": "7"}, b"x"),
    ("/own-content", None, {"Authorization": "ann"}, {"prompt": "hi"}),
    ("/gitlab", "gitlab", {}, b"x"),
]
# In a namespace of its own, format 4 also has a released key, a resolved one and a tool's result.
LIVES = {"namespace": "lives", "new_namespace": True}
TOOL_ROUTE = {"path": "/mcp", "preset": "mcp", "tools": ["pay"], "keep_delivered": None}
# The frozen records, but for REQUESTS, are sealed with this.
KEYS_3 = ["AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8="]


def send(gateway, requests):
    return [gateway.post(target, key, headers=headers, body=body) for target, key, headers, body in requests]


def call_tool(gateway, number):
    call = {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": {"name": "pay", "arguments": {}}}
    return gateway.post("/mcp", None, headers={"Authorization": "ann"}, body=call)


def echo_target(exchange):
    exchange.read()
    if exchange.target == "/mcp":
        result = b'{"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": "paid"}]}}'
        return exchange.respond(200, result, [("Content-Type", "application/json")])
    if "drop" in exchange.query:
        exchange.hang_up()
    status = 307 if "307" in exchange.query else 201
    cookies = [("Set-Cookie", "sessionid=1")] * ("cookie" in exchange.query)
    return exchange.respond(status, exchange.target.encode(), cookies)
