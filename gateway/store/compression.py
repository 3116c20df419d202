"""Stored responses are compressed with zstd, where that pays."""

import zstandard

# Part of the record format: never change it. It holds no customer's data, as a trained dictionary would.
_COMMON = b"""\
{"error":{"type":"invalid_request_error","code":"","message":"","param":null},"errors":[],"data":{"id":"",\
"object":"list","amount":0,"currency":"usd","currency":"eur","status":"succeeded","status":"pending","created":1,\
"created_at":"20","updated_at":"20","createdAt":"20","updatedAt":"20","description":null,"customer":"","metadata":{},\
"reference":"","livemode":false,"name":"","email":"","phone":null,"address":{"city":"","country":"","line1":"",\
"line2":null,"postal_code":"","state":null},"items":[{"quantity":1,"price":"total":"url":"https://","success":true,\
"payment_method":"card","user_id":"order_id":"type":"\
<!DOCTYPE html><html lang="en"><head><meta charset="utf-8"><title></title></head><body></body></html>\
Set-Cookie sessionid=; expires=; Max-Age=; Path=/; Secure; HttpOnly; SameSite=Lax set-cookie Location location \
ETag W/" etag Last-Modified Expires Pragma Content-Language Content-Encoding gzip content-encoding Via Allow \
Retry-After Content-Security-Policy default-src 'self'; frame-ancestors 'none'; content-security-policy \
X-XSS-Protection 1; mode=block Cross-Origin-Opener-Policy \
 same-origin Referrer-Policy strict-origin-when-cross-origin referrer-policy \
X-Frame-Options DENY SAMEORIGIN x-frame-options X-Content-Type-Options nosniff x-content-type-options \
Access-Control-Allow-Credentials true Access-Control-Allow-Methods GET, HEAD, PUT, PATCH, POST, DELETE, OPTIONS \
Access-Control-Expose-Headers Access-Control-Max-Age Access-Control-Allow-Origin * access-control-allow-credentials \
access-control-expose-headers access-control-allow-origin X-RateLimit-Limit X-RateLimit-Remaining X-RateLimit-Reset \
x-ratelimit-limit x-ratelimit-remaining x-ratelimit-reset X-Powered-By Express X-Runtime Idempotency-Key traceparent \
Strict-Transport-Security max-age=31536000; includeSubDomains; preload strict-transport-security max-age=63072000 \
Vary Origin, Accept-Encoding, Cookie vary Cache-Control no-cache, no-store, private, max-age=0, must-revalidate \
cache-control X-Request-Id x-request-id Server nginx gunicorn uvicorn envoy Kestrel cloudflare server text/plain \
text/html; charset=utf-8 application/problem+json content-length content-type date Mon, Tue, Wed, Thu, Fri, Sat, Sun, \
Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec 20 GMT Date Content-Length \
Content-Type application/json; charset=utf-8"""

_DICTIONARY = zstandard.ZstdCompressionDict(_COMMON, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
_compress = zstandard.ZstdCompressor(level=1, dict_data=_DICTIONARY).compress
decompress = zstandard.ZstdDecompressor(dict_data=_DICTIONARY).decompress

# A larger one would hold the event loop for more than a few milliseconds.
_SIZES = range(128, 1024 * 1024)


def compressed(data: bytes) -> bytes | None:
    """None unless it saves an eighth."""
    if len(data) in _SIZES and len(smaller := _compress(data)) <= len(data) * 7 // 8:
        return smaller
    return None
