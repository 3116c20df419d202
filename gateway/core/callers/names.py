"""What the gateway makes of the names of headers, cookies and claims. These lists are all that it knows.

A name is harmless only if it never picks a user, a tenant or an operation. One that is wrongly harmless can leak a
response, while one that is missing only costs a refusal. Patterns are shell-style, and ignore case.
"""

import fnmatch
import re
from enum import Enum, auto
from functools import lru_cache

from gateway.core.http.selectors import SELECTING_HEADERS

HARMLESS_HEADERS = {
    "the message itself": """
        host cookie content-length content-type content-encoding content-md5 content-digest repr-digest digest
        date x-amz-date x-ms-date x-amz-content-sha256 max-forwards
    """,
    "negotiation": """
        accept accept-charset accept-encoding accept-language available-dictionary dictionary-id cache-control pragma
        priority if-match if-none-match if-modified-since if-unmodified-since early-data
    """,
    "browsers": """
        *user-agent referer sec-fetch-* sec-ch-* sec-gpc sec-purpose sec-browsing-topics dnt save-data
        downlink ect rtt device-memory dpr viewport-width upgrade-insecure-requests x-client-data x-browser-channel
        x-browser-copyright x-browser-validation x-browser-year
    """,
    "front-end libraries": """
        x-requested-with hx-request hx-boosted hx-current-url x-inertia x-inertia-version x-livewire x-socket-id
        next-router-state-tree x-turbo-request-id postman-token
    """,
    "tokens against forgery and bots": """
        *csrf* *xsrf* *requestverificationtoken *captcha* cf-turnstile-response x-aws-waf-token x-datadome-clientid
        x-firebase-appcheck
    """,
    "idempotency keys": """
        *idempotency-key *idempotency-token *idempotency-id *idempotence-key *idempotence-token *idempotencykey
        repeatability-request-id repeatability-first-sent
    """,
    # Not all of *request-id: X-Refund-Request-Id names an operation.
    "request ids": """
        request-id requestid x-request-id x-requestid *client-request-id x-ms-request-id x-ms-request-root-id
        x-amz-request-id x-amzn-request-id x-amzn-requestid x-goog-request-id opc-request-id paypal-request-id
        fly-request-id x-nf-request-id x-railway-request-id heroku-request-id x-vcap-request-id kong-request-id
        x-kong-request-id cf-request-id cdn-requestid x-fastly-request-id x-edge-request-id x-akamai-request-id
        *correlation-id *correlationid x-fapi-interaction-id
    """,
    # Not baggage, which may carry a tenant: rule.py compares those of its members that are not a tracer's own.
    "tracing": """
        *traceparent tracestate *trace-id *traceid *span-id b3 x-b3-* x-cloud-trace-context grpc-trace-bin x-datadog-*
        sentry-* newrelic x-newrelic-id x-newrelic-transaction jaeger-debug-id ot-tracer-* x-ot-span-context sw8 sw8-x
        x-dynatrace x-dtc x-dtpc x-dtreferer x-instana-? singularityheader x-honeycomb-trace request-context ms-cv
    """,
    "SDKs' retry counts and telemetry": """
        x-stainless-* x-stripe-client-telemetry x-request-metrics amz-sdk-invocation-id amz-sdk-request amz-sdk-retry
        x-goog-api-client x-ms-client-current-telemetry x-ms-client-last-telemetry
        *retry-count *retry-attempt *retry-num *retry-reason *-retried *attempt-count x-attempt-number x-attempt x-retry
        x-server-timeout request-timeout x-request-timeout grpc-timeout connect-timeout-ms grpc-previous-rpc-attempts
    """,
    "MCP, whose servers check these against the body": "mcp-protocol-version mcp-method mcp-name mcp-param-*",
    "queues that push": """
        x-cloudtasks-taskretrycount x-cloudtasks-taskexecutioncount x-cloudtasks-tasketa x-cloudtasks-taskretryreason
        x-cloudtasks-taskpreviousresponse x-aws-sqsd-receive-count aeg-delivery-count
    """,
    "client addresses and proxies": """
        via cdn-loop x-forwarded-for x-forwarded-proto x-forwarded-port x-forwarded-scheme x-forwarded-ssl
        x-forwarded-server x-forwarded-tlsversion x-original-forwarded-for x-original-for x-original-proto
        x-scheme x-real-ip x-real-port *client-ip *clientip *client-port *connecting-ip x-fapi-customer-ip-address
        x-request-start x-queue-start request-start-time x-dd-proxy-request-time-ms x-varnish surrogate-capability
        connect-time total-route-time
    """,
    "Cloudflare": """
        cf-ray cf-visitor cf-connecting-ipv6 cf-pseudo-ipv4 cf-ew-via cf-ip* cf-region cf-region-code cf-metro-code
        cf-postal-code cf-timezone cf-device-type cf-bot-score cf-threat-score cf-ja3-hash cf-ja4 cf-warp-tag-id
    """,
    "AWS": """
        x-amz-cf-id x-amzn-tls-version x-amzn-tls-cipher-suite cloudfront-forwarded-proto cloudfront-is-*-viewer
        cloudfront-viewer-address cloudfront-viewer-asn cloudfront-viewer-city cloudfront-viewer-country*
        cloudfront-viewer-l*itude cloudfront-viewer-metro-code cloudfront-viewer-postal-code cloudfront-viewer-time-zone
        cloudfront-viewer-tls cloudfront-viewer-ja?-fingerprint cloudfront-viewer-http-version
        cloudfront-viewer-header-*
    """,
    "Azure": """
        x-azure-ref x-azure-socketip x-azure-requestchain x-azure-ja4-fingerprint x-arr-log-id x-appservice-proto
        x-ms-containerapp-revision-name x-k8se-app-name
    """,
    "other CDNs and hosts": """
        fastly-ff fastly-ssl fastly-orig-accept-encoding x-timer akamai-origin-hop akamai-grn x-akamai-edgescape
        x-akamai-g2o-auth-data x-akamai-g2o-auth-sign x-akamai-config-log-detail
        x-appengine-country x-appengine-region x-appengine-city* x-appengine-user-ip
        x-appengine-request-log-id x-appengine-timeout-ms function-execution-id x-vercel-id x-vercel-ip-*
        x-vercel-forwarded-for x-vercel-proxied-for x-vercel-ja?-digest x-vercel-proxy-signature*
        x-nf-client-connection-ip x-nf-geo fly-region fly-forwarded-* rndr-id render-proxy-ttl x-railway-edge
        x-cf-instanceid x-cf-instanceindex
    """,
    "meshes": """
        x-envoy-expected-rq-timeout-ms x-envoy-is-timeout-retry x-envoy-external-address x-envoy-decorator-operation
        x-envoy-force-trace x-envoy-peer-metadata* x-envoy-upstream-* x-envoy-retry-* x-envoy-max-retries
        l5d-ctx-trace l5d-ctx-deadline l5d-dst-canonical l5d-reqid l5d-remote-ip
    """,
}
HARMLESS_COOKIES = {
    "tokens against forgery": "*csrf* *xsrf* .aspnetcore.antiforgery.* __requestverificationtoken*",
    "attributes that Java's cookie jar sends back": "$version $path $domain $port",
    "load balancers": """
        awsalb awsalbcors awsalbtg awsalbtgcors awsalbapp-? awselb awselbcors gclb gcilb arraffinity*
        applicationgatewayaffinity* aslbsa aslbsacors bigipserver* ingresscookie __cflb
        heroku-session-affinity gaesa
    """,
    "bot defences": """
        __cf_bm _cfuvid __cfruid __cfseq cf_clearance aws-waf-token ak_bmsc bm_sv bm_sz bm_mi _abck datadome
        incap_ses_* visid_incap_* nlbi_* _px? _pxhd _pxvid pxcts __stripe_mid __stripe_sid
    """,
    # Not all of _ga*: _gateway_session is a secret.
    "analytics and advertising": """
        _ga _ga_* _gat _gat_* _gac_* _gali _gaexp _gid _gcl_* __utm? __gads __gpi __eoi _dc_gtm_* _fbp _fbc _uetsid
        _uetvid _clck _clsk _ttp _tt_enable_cookie ttcsid* _pin_unauth _scid _scid_r _rdt_uuid _pk_id[._]* _pk_ses[._]*
        _pk_ref[._]* _hjsession* _hjid _hjabsolute* _hjfirstseen _hjincluded* _hjtldtest _hjhascached* _hjcookietest
        __hstc __hssc __hssrc hubspotutk ajs_anonymous_id analytics_session_id* rl_session rl_anonymous_id
        rl_page_init_* amp_[0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f]* amp_mktg_*
        amplitude_id* mp_*_mixpanel ph_*_posthog _hp2_* _sp_id* _sp_ses* fs_uid fs_lua intercom-id-* intercom-session-*
        intercom-device-id-* optimizelyenduserid _vwo_* _vis_opt_* amcv_* amcvs_* s_cc s_sq s_vi s_fid mbox utag_main*
        _ym_* _mkto_trk __kla_id sbjs_* _shopify_s _shopify_y
    """,
    "monitoring": "_dd_s _dd_s_v? dtcookie* dtpc* dtsa* dtlatc* rxvt* rxvisitor* ai_session adrum*",
    "consent banners": "optanonconsent optanonalertboxclosed cookieconsent cookieyes-consent euconsent-v2 usprivacy",
}

# HAProxy's and Apache's, in capitals only: an application's serverId may pick a tenant.
_BALANCER_COOKIES = (b"SERVERID", b"ROUTEID")

# The rest is compared, whatever its name. These names only decide what is refused besides, and what advice is given.
# A request with no credential is a guest's, whose response may hand out a session. So these patterns are narrow.
_CREDENTIAL_HEADERS = "authorization *api-key *apikey *-token *-secret *session* *jwt* x-amzn-oidc-data"
_CREDENTIAL_COOKIES = """
    *sess* *token* *jwt* sid *[._-]sid sid[._-]* *logged_in_* .aspnetcore.cookies* .aspnetcore.identity.*
    .aspnet.applicationcookie _oauth2_proxy* cf_authorization _pomerium vouchcookie
"""
# Advice never offers to ignore one of these. So they are wide.
_IDENTITY = """
    *auth* *token* *secret* *key* *cert* *pass* *cred* *user* *email* *login* *consumer* *tenant* *account* *org*
    *client* *customer* *principal* *subject* *workspace* *identity* *remember* *member* *owner* *role* *guest*
    *merchant* *company* *partner* *team* *project* *shop* *store* *cart* *basket* *device* *caller* *actor* *behalf*
    *impersonat* sub *[._-]sub *uid *-dn x-amzn-mtls-*
"""

# What is in these is replaced from time to time, while the person stays the same.
_CHANGING = re.compile(rb"authorization|token|session|jwt|^cookie$")
# One person always has the same value in these. A name that is wrongly here can run a request twice.
_API_KEY = re.compile(rb"api-?key$")
_LASTING_ID = re.compile(rb"(user|tenant|account|customer|org|organization|merchant|workspace|project)-id$")
# One user, or one app's token, can act for several of these. A name that is wrongly here only costs a refusal.
_TENANT = r"tenant|account|acct|workspace|company|companies|business|team|project|merchant|shop|store|(?<![a-z])org"
# `tid` is Microsoft's, `o` Clerk's and `dest` Shopify's. `act` names who acts for the subject.
_TENANT_CLAIM = re.compile(rf"(?i:{_TENANT}|customer|impersonat|^(tid|o|dest|act|realm|livemode)$)|Org")
_TENANT_COOKIE = re.compile(_TENANT.encode(), re.IGNORECASE)
_FOR_WHOM = rb"user|customer|partner|behalf|impersonat|act-?as|sudo|role|profile|paypal-auth-assertion"
_PICKS_AN_OPERATION = (
    rb"dry.?run|preview|validat|simulat|sandbox|(?<![a-z])action(?![a-z])|soapaction|^prefer$|^turbo-frame$|^hx-"
)
_STEERING_HEADER = re.compile(b"|".join((_TENANT.encode(), _FOR_WHOM, _PICKS_AN_OPERATION)))
_NEW_EACH_TIME = re.compile(rb"sig|hmac|nonce|time|(?<![a-z])date|request|trace|transaction", re.IGNORECASE)


class Kind(Enum):
    HARMLESS = auto()
    SELECTING = auto()  # part of the request, under every rule: core/http/selectors.py
    CREDENTIAL = auto()
    IDENTITY = auto()
    OTHER = auto()


# No real name is longer, and the cache below keeps them.
LONGEST_NAME = 256


def compiled(*lists: str) -> re.Pattern[bytes]:
    patterns = (fnmatch.translate(pattern) for text in lists for pattern in text.split())
    return re.compile("|".join(patterns).encode(), re.IGNORECASE)


_HARMLESS = {"header": compiled(*HARMLESS_HEADERS.values()), "cookie": compiled(*HARMLESS_COOKIES.values())}
_CREDENTIALS = {"header": compiled(_CREDENTIAL_HEADERS), "cookie": compiled(_CREDENTIAL_COOKIES)}
_IDENTITIES = compiled(_IDENTITY)


def kind_of_name(place: str, name: bytes) -> Kind:
    return _kind_of_name(place, name) if place in _HARMLESS and len(name) <= LONGEST_NAME else Kind.IDENTITY


@lru_cache(maxsize=4096)
def _kind_of_name(place: str, name: bytes) -> Kind:
    if place == "header" and name in SELECTING_HEADERS:
        return Kind.SELECTING
    if _HARMLESS[place].match(name) or (place == "cookie" and name in _BALANCER_COOKIES):
        return Kind.HARMLESS
    if _CREDENTIALS[place].match(name):
        return Kind.CREDENTIAL
    return Kind.IDENTITY if _IDENTITIES.match(name) else Kind.OTHER


def is_lasting(place: str, name: bytes) -> bool | None:
    """Whether one person always has the same value in this field. None if its name doesn't tell."""
    if place != "header" or _CHANGING.search(name):
        return False
    return True if _API_KEY.search(name) or _LASTING_ID.search(name) else None


def is_api_key(place: str, name: bytes) -> bool:
    return bool(is_lasting(place, name) and _API_KEY.search(name))


def claim_names_a_tenant(name: str) -> bool:
    """Some issuers make a claim's name a URL, whose host says nothing about it."""
    return bool(_TENANT_CLAIM.search(name.rpartition("/")[2]))


def picks_an_operation(name: bytes) -> bool:
    return name in (b"origin", b"range") or bool(re.search(_PICKS_AN_OPERATION, name, re.IGNORECASE))


def is_new_each_time(name: bytes) -> bool:
    return bool(_NEW_EACH_TIME.search(name))


def steers(place: str, name: bytes) -> bool:
    """Whether it says for whom a caller acts, or what is to be done. Stating the caller doesn't excuse such a field."""
    pattern = {"header": _STEERING_HEADER, "cookie": _TENANT_COOKIE}.get(place)
    if not pattern or not pattern.search(name) or _CHANGING.search(name.lower()) or is_new_each_time(name):
        return False
    return kind_of_name(place, name) in (Kind.IDENTITY, Kind.OTHER)
