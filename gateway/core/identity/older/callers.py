"""A request's caller, as each older format named it and kept its fields."""

import re
from hashlib import sha256
from operator import itemgetter

import msgspec

from gateway.core.callers.names import LONGEST_NAME, compiled
from gateway.core.callers.rule import CLIENT_CERTIFICATE, LETTERS, Caller, CallerRule, FieldName, places, workloads
from gateway.core.digest import digest
from gateway.core.http.request import Request

_FORMAT_1_CREDENTIAL = re.compile(rb"auth|token|secret|session|key|jwt|cert|user|email|consumer|tenant|account|org")
_FORMAT_1_VOLATILE_COOKIE = re.compile(rb"AWSALB\w*|__cf_bm|_ga(t|c|li|exp)?(_[\w.-]+)?")

# Format 2's lists.
_HARMLESS_HEADERS = """
    host content-length content-type content-encoding content-language content-md5 content-digest repr-digest digest
    date x-amz-date x-ms-date x-amz-content-sha256 max-forwards accept accept-charset accept-encoding accept-language
    available-dictionary dictionary-id cache-control pragma prefer priority range if-match if-none-match
    if-modified-since if-unmodified-since if-range early-data *user-agent origin referer sec-fetch-* sec-ch-* sec-gpc
    sec-purpose sec-browsing-topics purpose dnt save-data downlink ect rtt device-memory dpr viewport-width
    upgrade-insecure-requests x-client-data x-browser-channel x-browser-copyright x-browser-validation x-browser-year
    x-requested-with hx-request hx-boosted hx-current-url hx-target hx-trigger hx-trigger-name turbo-frame x-inertia
    x-inertia-version x-livewire x-socket-id next-router-state-tree *csrf* *xsrf* *requestverificationtoken *captcha*
    cf-turnstile-response x-aws-waf-token x-datadome-clientid *idempotency* *idempotence* repeatability-request-id
    repeatability-first-sent *request-id *requestid *correlation-id *correlationid x-unique-id x-ms-request-root-id
    *traceparent tracestate baggage *trace-id *traceid *span-id b3 x-b3-* x-cloud-trace-context grpc-trace-bin
    x-datadog-* sentry-trace newrelic x-newrelic-id x-newrelic-transaction uberctx-* jaeger-debug-id ot-tracer-*
    x-ot-span-context sw8 sw8-* x-dynatrace x-dtc x-dtpc x-dtreferer x-instana-? singularityheader x-honeycomb-trace
    request-context correlation-context ms-cv x-stainless-* x-stripe-client-telemetry x-request-metrics
    amz-sdk-invocation-id amz-sdk-request amz-sdk-retry x-goog-api-client x-goog-gcs-idempotency-token
    x-ms-client-current-telemetry x-ms-client-last-telemetry *retry-count *retry-attempt *retry-num *retry-reason
    *-retried *attempt-count *attempt-number x-attempt x-retry x-server-timeout request-timeout x-request-timeout
    grpc-timeout connect-timeout-ms grpc-previous-rpc-attempts x-cloudtasks-taskretrycount
    x-cloudtasks-taskexecutioncount x-cloudtasks-tasketa x-cloudtasks-taskretryreason x-cloudtasks-taskpreviousresponse
    x-aws-sqsd-receive-count aeg-delivery-count forwarded via cdn-loop x-forwarded-for x-forwarded-proto
    x-forwarded-port x-forwarded-scheme x-forwarded-ssl x-forwarded-server x-forwarded-tlsversion
    x-original-forwarded-for x-original-for x-original-proto x-original-url x-original-uri x-scheme x-real-ip
    x-real-port *client-ip *clientip *client-port *connecting-ip x-request-start x-queue-start x-varnish
    surrogate-capability connect-time total-route-time cf-ray cf-visitor cf-connecting-ipv6 cf-pseudo-ipv4 cf-ew-via
    cf-ip* cf-region cf-region-code cf-metro-code cf-postal-code cf-timezone cf-device-type cf-bot-score cf-threat-score
    cf-ja3-hash cf-ja4 x-amz-cf-id x-amzn-tls-version x-amzn-tls-cipher-suite cloudfront-forwarded-proto
    cloudfront-is-*-viewer cloudfront-viewer-address cloudfront-viewer-asn cloudfront-viewer-city
    cloudfront-viewer-country* cloudfront-viewer-l*itude cloudfront-viewer-metro-code cloudfront-viewer-postal-code
    cloudfront-viewer-time-zone cloudfront-viewer-tls cloudfront-viewer-ja?-fingerprint cloudfront-viewer-http-version
    cloudfront-viewer-header-* x-azure-ref x-azure-socketip x-azure-requestchain x-azure-ja4-fingerprint x-arr-log-id
    x-appservice-proto fastly-ff fastly-ssl fastly-orig-accept-encoding x-timer akamai-origin-hop akamai-grn
    x-akamai-edgescape x-akamai-config-log-detail x-appengine-country x-appengine-region x-appengine-city*
    x-appengine-user-ip x-appengine-request-log-id x-appengine-timeout-ms function-execution-id x-vercel-id
    x-vercel-ip-* x-vercel-forwarded-for x-vercel-proxied-for x-vercel-ja?-digest x-vercel-proxy-signature*
    x-nf-client-connection-ip x-nf-geo fly-region fly-forwarded-* rndr-id render-proxy-ttl x-railway-edge
    x-envoy-expected-rq-timeout-ms x-envoy-is-timeout-retry x-envoy-external-address x-envoy-internal
    x-envoy-original-path x-envoy-decorator-operation x-envoy-force-trace x-envoy-peer-metadata* x-envoy-upstream-*
    x-envoy-retry-* x-envoy-max-retries l5d-ctx-* l5d-dst-* l5d-reqid l5d-remote-ip
"""
_HARMLESS_COOKIES = """
    *csrf* *xsrf* .aspnetcore.antiforgery.* __requestverificationtoken* awsalb awsalbcors awsalbtg awsalbtgcors
    awsalbapp-? awselb awselbcors gclb gcilb arraffinity* applicationgatewayaffinity* aslbsa aslbsacors bigipserver*
    ingresscookie serverid routeid __cflb heroku-session-affinity __cf_bm _cfuvid __cfruid __cfseq cf_clearance
    aws-waf-token ak_bmsc bm_sv bm_sz bm_mi _abck datadome incap_ses_* visid_incap_* nlbi_* _px? _pxhd _pxvid pxcts
    __stripe_mid __stripe_sid _ga _ga_* _gat _gat_* _gac_* _gali _gaexp _gid _gcl_* __utm? __gads __gpi __eoi _dc_gtm_*
    _fbp _fbc _uetsid _uetvid _clck _clsk _ttp _tt_enable_cookie ttcsid* _pin_unauth _scid _scid_r _rdt_uuid _pk_id*
    _pk_ses* _pk_ref* _hj* __hstc __hssc __hssrc hubspotutk ajs_anonymous_id ajs_user_id ajs_group_id
    analytics_session_id* amp_* amplitude_id* mp_*_mixpanel ph_*_posthog _hp2_* _sp_id* _sp_ses* fs_uid fs_lua
    intercom-id-* intercom-session-* intercom-device-id-* optimizelyenduserid _vwo_* _vis_opt_* amcv_* amcvs_* s_cc s_sq
    s_vi s_fid mbox utag_main* _ym_* _mkto_trk __kla_id sbjs_* _shopify_s _shopify_y _dd_s _dd_s_v? dtcookie* dtpc*
    dtsa* dtlatc* rxvt* rxvisitor* ai_session ai_user adrum* optanonconsent optanonalertboxclosed cookieconsent
    cookieyes-consent euconsent-v2 usprivacy
"""
_RECOGNISED_HEADERS = """
    *auth* *token* *secret* *session* *key* *jwt* *cert* *password* x-amzn-oidc-data *user* *email* *consumer* *tenant*
    *account* *org* *client* *customer* *principal* *subject* *workspace* *identity* *-dn x-amzn-mtls-*
"""
_RECOGNISED_COOKIES = """
    *sess* *auth* *token* *jwt* *secret* sid *[._-]sid sid[._-]* *remember* *logged_in_* .aspnetcore.cookies*
    .aspnetcore.identity.* .aspnet.applicationcookie *_identity* _pomerium vouchcookie *user* *login* *account* *tenant*
    *customer* *workspace* uid
"""
_HARMLESS = {"header": compiled(_HARMLESS_HEADERS, "cookie"), "cookie": compiled(_HARMLESS_COOKIES)}
_RECOGNISED = {"header": compiled(_RECOGNISED_HEADERS), "cookie": compiled(_RECOGNISED_COOKIES)}


def rule_digest(rule: CallerRule) -> bytes:
    fields = [(rule.asks[1], rule.asks[0].encode())] if rule.kind == "auth" else sorted(set(rule.fields))
    return digest(rule.kind, fields)[:8]


def caller_in(version: int, request: Request, rule: CallerRule, today: Caller) -> Caller:
    """`today` stands in where only a token or the API can name the caller."""
    if rule.kind == "credentials":
        return default_caller_in(version, request, rule)
    if rule.kind in ("jwt", "auth"):
        audience = {label: value for label, value in today.fields.items() if label == b"taud"}
        return Caller(today.older_name or today.name, audience)
    values = {field: field.values(request) for field in sorted(set(rule.fields))}
    if version == 3 and (mesh := FieldName("header", CLIENT_CERTIFICATE)) in values:
        values[mesh] = list(map(workloads, values[mesh]))
    return Caller(list(values.values()), {field.label: b"\n".join(value) for field, value in values.items()})


def guest_digest(request: Request, salt: bytes) -> bytes:
    """What format 3 told two guests apart by."""
    sent = [request.fields.get(name, ()) for name in (b"x-forwarded-for", b"x-real-ip", b"user-agent")]
    return sha256(salt + msgspec.msgpack.encode((request.peer.address, request.untrusted_addresses, sent))).digest()[:8]


def default_caller_in(version: int, request: Request, rule: CallerRule) -> Caller:
    return {1: _in_format_1, 2: _in_format_2, 3: _in_format_3}[version](request, rule)


def _in_format_1(request: Request, rule: CallerRule) -> Caller:
    """It kept no fields."""
    headers = sorted(
        (name, values)
        for name, values in request.fields.items()
        if _FORMAT_1_CREDENTIAL.search(name)
        and not name.endswith(b"user-agent")
        and (FieldName("header", name) not in rule.harmless or FieldName("header", name) in rule.ignored)
    )
    pairs = (pair.strip().partition(b"=") for line in request.fields.get(b"cookie", ()) for pair in line.split(b";"))
    jar = [
        (name, value) for name, _, value in pairs if (name or value) and not _FORMAT_1_VOLATILE_COOKIE.fullmatch(name)
    ]
    return Caller((headers, sorted(jar, key=itemgetter(0))), {})


def _in_format_3(request: Request, rule: CallerRule) -> Caller:
    """The lists of names were no part of this format. It kept a hidden cookie with the open one of the same name."""
    today, fields = rule.default_caller(request), dict[bytes, bytes]()
    for label, value in today.fields.items():
        label = b"c" + label[1:] if label.startswith(b"i") else label
        fields[label] = fields.get(label, b"") + value
    assert isinstance(today.name, list)
    return Caller(sorted((*FieldName.of(label), value) for label, value in today.name), fields)


def _in_format_2(request: Request, rule: CallerRule) -> Caller:
    """A label starts with a capital if its name was recognised, and those come first."""
    recognised: list[tuple[str, bytes, bytes]] = []
    others: list[tuple[str, bytes, bytes]] = []
    for place, fields in places(request):
        for name, values in fields.items():
            too_long = len(name) > LONGEST_NAME
            if (place, name) not in rule.harmless and (too_long or not _HARMLESS[place].match(name)):
                (recognised if too_long or _RECOGNISED[place].match(name) else others).append(
                    (place, name, b"\n".join(values))
                )
    recognised.sort()
    labelled = {LETTERS[place].upper() + name: value for place, name, value in recognised}
    return Caller(recognised, labelled | {LETTERS[place] + name: value for place, name, value in sorted(others)})
