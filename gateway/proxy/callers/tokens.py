"""`caller: {jwt: ...}`: the caller is who a verified bearer token says."""

import time
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from gateway.config.caller_schema import Jwt
from gateway.config.certificates import public_key
from gateway.core.callers.rule import Caller, CallerRule, FieldName, unverified
from gateway.core.errors import messages
from gateway.core.http.request import Request
from gateway.proxy.callers.jwks import KeySet

# An issuer's clock may be a little ahead of ours.
_CLOCK_SKEW = 60


class JwtCallers:
    def __init__(self, settings: Jwt, rule: CallerRule, key_set: KeySet | None) -> None:
        self._rule = rule
        self._settings = settings
        self._key_set = key_set
        self._key = public_key(settings.public_key_file) if settings.public_key_file else settings.secret

    async def identify(self, request: Request) -> Caller:
        try:
            claims = await self._verify(self._rule.jwt_in(request))
            if not float(claims.get("nbf", 0)) <= time.time() + _CLOCK_SKEW:
                raise jwt.ImmatureSignatureError
        except jwt.ExpiredSignatureError:
            raise unverified("The token has expired") from None
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError):
            raise unverified("The token is not valid here") from None
        name = claims.get(self._settings.claim)
        if type(name) not in (str, int) or name == "":
            raise unverified(f"The token has no {self._settings.claim!r} claim")
        issued = ascii(claims.get("iss")), ascii(name)  # one key may sign for several issuers
        fields = {self._rule.fields[0].label: " ".join(issued).encode()}
        if self._settings.audience is None:
            # A token that the caller gave to another service must not fetch our responses.
            audience = claims.get("aud")
            audiences = sorted(map(ascii, audience if isinstance(audience, list) else [audience]))
            fields[FieldName("claim", b"aud").label] = " ".join(audiences).encode()
        return Caller(issued, fields)

    async def _verify(self, token: bytes) -> dict[str, Any]:
        if self._key_set is None:
            return self._decode(token, self._key)
        keys = await self._key_set.find(jwt.get_unverified_header(token).get("kid"))
        if not keys and not self._key_set.healthy:
            raise messages.auth_unavailable("The issuer's keys can't be fetched")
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


def _algorithms(key: object) -> list[str]:
    """By the key's type, never by what the token asks for."""
    if isinstance(key, str):
        return ["HS256", "HS384", "HS512"]
    if isinstance(key, rsa.RSAPublicKey):
        return ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"]
    return ["ES256", "ES256K", "ES384", "ES512"] if isinstance(key, ec.EllipticCurvePublicKey) else ["EdDSA"]
