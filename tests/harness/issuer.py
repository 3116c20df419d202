"""An OAuth issuer: it signs tokens, and publishes its keys."""

import json
import time
import uuid

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.harness.upstream import Upstream


class Issuer(Upstream):
    def __init__(self):
        super().__init__()
        self.rotate()

    def rotate(self):
        self.key, self.key_id = rsa.generate_private_key(65537, 2048), uuid.uuid4().hex

    def default(self, exchange):
        published = jwt.algorithms.RSAAlgorithm.to_jwk(self.key.public_key(), as_dict=True)
        exchange.respond(200, json.dumps({"keys": [{**published, "kid": self.key_id, "alg": "RS256"}]}).encode())

    def bearer(self, key_id=None, **claims):
        claims = {"sub": "ann", "exp": time.time() + 600, "jti": uuid.uuid4().hex, **claims}
        return {"Authorization": "Bearer " + jwt.encode(claims, self.key, "RS256", {"kid": key_id or self.key_id})}

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
