"""`caller: {jwt: ...}`: the caller is who a verified bearer token says."""

from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from gateway.config.certificates import public_key
from gateway.config.rule_schema import Jwt
from gateway.core.callers import bearer_token, unverified
from gateway.core.request import Request
from gateway.proxy.callers.jwks import KeySet


class JwtCallers:
    def __init__(self, settings: Jwt, key_set: KeySet | None) -> None:
        self._settings = settings
        self._key_set = key_set
        self._key = public_key(settings.public_key_file) if settings.public_key_file else settings.secret

    async def identify(self, request: Request) -> tuple[object, object]:
        try:
            claims = await self._verify(bearer_token(request))
        except jwt.ExpiredSignatureError:
            raise unverified("The bearer token has expired") from None
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError):
            raise unverified("The bearer token is not valid here") from None
        name = claims.get(self._settings.claim)
        if type(name) not in (str, int) or name == "":
            raise unverified(f"The bearer token has no {self._settings.claim!r} claim")
        return ascii(claims.get("iss")), ascii(name)  # one key may sign for several issuers

    async def _verify(self, token: bytes) -> dict[str, Any]:
        if self._key_set is None:
            return self._decode(token, self._key)
        keys = await self._key_set.find(jwt.get_unverified_header(token).get("kid"))
        if not keys and not self._key_set.healthy:
            raise unverified("The issuer's keys can't be fetched just now", retry=True)
        for key in keys:
            try:
                return self._decode(token, key.key)
            except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
                continue
        raise jwt.InvalidSignatureError

    def _decode(self, token: bytes, key: Any) -> dict[str, Any]:
        settings = self._settings
        # `iat` only says when it was made, and an issuer's clock may be a little ahead.
        options: Any = {"verify_aud": settings.audience is not None, "verify_iat": False, "verify_sub": False}
        return jwt.decode(token, key, _algorithms(key), options, issuer=settings.issuer, audience=settings.audience)


def _algorithms(key: object) -> list[str]:
    """By the key's type, never by what the token asks for."""
    if isinstance(key, str):
        return ["HS256", "HS384", "HS512"]
    if isinstance(key, rsa.RSAPublicKey):
        return ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"]
    return ["ES256", "ES256K", "ES384", "ES512"] if isinstance(key, ec.EllipticCurvePublicKey) else ["EdDSA"]
