"""`caller: {jwt: ...}`: the caller is who a verified bearer token says."""

import time
from hashlib import sha256
from math import inf
from typing import Any, NamedTuple

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from gateway.config.caller_schema import Jwt
from gateway.config.certificates import public_key
from gateway.core.callers.rule import Caller, CallerRule, unverified
from gateway.core.errors import messages
from gateway.core.http.request import Request
from gateway.core.identity.token_claims import caller_in
from gateway.core.problems import Problem
from gateway.proxy.callers.jwks import KeySet

# An issuer's clock may be a little ahead of ours.
_CLOCK_SKEW = 60
# Verified tokens that a worker remembers for each `caller` rule. Each takes about half a KiB.
_REMEMBERED = 10_000
_OWN_KEY = "If these are your users, check that `jwks_url`, `public_key_file` or `secret` is that of their issuer"
# The cause of a refusal, and the advice. The first that fits counts. Anyone can make a token, so none is ever quoted.
_CAUSES: dict[type[Exception], tuple[str, str]] = {
    jwt.ExpiredSignatureError: ("their token had expired", "A client that refreshes it and retries gets its answer"),
    jwt.ImmatureSignatureError: ("their token was not valid yet", "Check the clocks of the issuer and the gateway"),
    jwt.InvalidAudienceError: (
        "their token's `aud` did not hold `caller.jwt.audience`",
        "If these are your users, set that to the `aud` of their tokens",
    ),
    jwt.InvalidIssuerError: (
        "their token's `iss` was not `caller.jwt.issuer`",
        "If these are your users, set that to the `iss` of their tokens. A final slash counts",
    ),
    jwt.InvalidSignatureError: ("their token was not signed with a key that the route has", _OWN_KEY),
    jwt.InvalidAlgorithmError: ("their token was signed with another kind of key than the route has", _OWN_KEY),
    Exception: ("their token was not a well-formed JWT", "If your API has opaque tokens, use `caller.auth` instead"),
}
_IF_MISSING = {
    "aud": "If your issuer gives none, as with Cognito's access tokens, take `caller.jwt.audience` out",
    "iss": "If your issuer gives none, take `caller.jwt.issuer` out",
}


class _Verified(NamedTuple):
    expires: float
    caller: Caller


class JwtCallers:
    """A reload makes a new one, so no token is remembered across it."""

    def __init__(self, settings: Jwt, rule: CallerRule, key_set: KeySet | None) -> None:
        self._rule = rule
        self._settings = settings
        self._key_set = key_set
        self._key = public_key(settings.public_key_file) if settings.public_key_file else settings.secret
        self._verified: dict[bytes, _Verified] = {}  # by the token's digest, the oldest first
        self._verified_with: object = None  # the issuer's keys

    async def identify(self, request: Request) -> Caller:
        token, keys = self._rule.jwt_in(request), self._key_set.keys if self._key_set else None
        if keys is not self._verified_with:
            self._verified, self._verified_with = {}, keys
        # Held from here on, so that what is verified with old keys is never remembered under new ones.
        verified, name = self._verified, sha256(token).digest()
        if not (known := verified.get(name)) or known.expires <= time.time():
            known = verified[name] = await self._examine(token)
            if len(verified) > _REMEMBERED:
                del verified[next(iter(verified))]
        caller = self._rule.named(known.caller.name, dict(known.caller.fields), request)
        caller.older_name = known.caller.older_name
        return caller

    async def _examine(self, token: bytes) -> _Verified:
        try:
            claims = await self._verify(token)
            expires = float(int(claims["exp"])) if "exp" in claims else inf
            if not float(claims.get("nbf", 0)) <= time.time() + _CLOCK_SKEW:
                raise jwt.ImmatureSignatureError
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError) as error:
            raise _refusal(error) from None
        caller = caller_in(claims, self._rule.fields, compares_audience=self._settings.audience is None)
        return _Verified(expires, caller)

    async def _verify(self, token: bytes) -> dict[str, Any]:
        if self._key_set is None:
            return self._decode(token, self._key)
        keys = await self._key_set.find(jwt.get_unverified_header(token).get("kid"))
        if not keys and self._key_set.trouble:
            raise messages.auth_unavailable(
                "The issuer's keys can't be fetched",
                cause=f"the issuer's keys could not be fetched: {self._key_set.trouble}",
                advice="`caller.jwt.jwks_url` must be the `jwks_uri` in the issuer's /.well-known/openid-configuration",
            )
        for key in keys:
            try:
                return self._decode(token, key.key, key.algorithm)
            except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
                continue
        raise jwt.InvalidSignatureError

    def _decode(self, token: bytes, key: Any, algorithm: str | None = None) -> dict[str, Any]:
        settings = self._settings
        options: Any = {"verify_aud": settings.audience is not None}
        options |= dict.fromkeys(("verify_iat", "verify_nbf", "verify_sub"), False)
        allowed = [name for name in _algorithms(key) if algorithm in (None, name)]
        return jwt.decode(token, key, allowed, options, issuer=settings.issuer, audience=settings.audience)


def _refusal(error: Exception) -> Problem:
    if isinstance(error, jwt.MissingRequiredClaimError):
        cause, advice = f"their token had no `{error.claim}` claim", _IF_MISSING[error.claim]
    else:
        cause, advice = next(words for kind, words in _CAUSES.items() if isinstance(error, kind))
    reason = "The token has expired" if isinstance(error, jwt.ExpiredSignatureError) else "The token is not valid here"
    return unverified(reason, cause=cause, advice=advice)


def _algorithms(key: object) -> list[str]:
    """By the key's type, never by what the token asks for."""
    if isinstance(key, str):
        return ["HS256", "HS384", "HS512"]
    if isinstance(key, rsa.RSAPublicKey):
        return ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"]
    return ["ES256", "ES256K", "ES384", "ES512"] if isinstance(key, ec.EllipticCurvePublicKey) else ["EdDSA"]
