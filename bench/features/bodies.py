"""Seeded bodies of a given size, shaped like those of real APIs."""

import json
import random
from urllib.parse import urlencode

# load.lua puts each request's own key wherever this stands.
KEY = "@" * 36
PAYMENT = {
    "amount": 1999, "currency": "eur", "customer": "cus_9s6XKzkNRiz8i3", "description": "Order 1042, two items",
    "capture": True, "source": "card_1NqXyz2eZvKYlo2C", "receipt_email": "buyer@example.com", "fee_rate": 0.029,
    "statement": "EXAMPLE SHOP", "return_url": "https://shop.example/done", "metadata": {"order": 1042},
    "tags": ["web", "eu"],
}  # fmt: skip
_WORDS = ["lamp", "desk", "oak", "blue", "größe", "large", "gift: wrapped", "set of 2", '12" shade', "spare"]


def _lines(rng):
    while True:
        yield {
            "sku": f"sku_{rng.getrandbits(40):x}", "name": " ".join(rng.sample(_WORDS, 3)),
            "quantity": rng.randint(1, 9), "price": round(rng.uniform(1, 500), 2), "tags": rng.sample(_WORDS, 2),
            "shipping": {"express": rng.random() < 0.5, "after": f"2027-01-{rng.randint(10, 28)}T09:00:00Z"},
        }  # fmt: skip


def _up_to(size, items, encode):
    """As many of the items as make about that many bytes."""
    taken, length = [], 0
    while length < size:
        taken.append(next(items))
        length += len(encode(taken[-1])) + 1
    return taken


def order(size):
    return json.dumps({**PAYMENT, "lines": _up_to(size, _lines(random.Random(size)), json.dumps)}).encode()


def form(size, **more):
    lines = enumerate(_lines(random.Random(size)))
    fields = ({f"lines[{n}][{name}]": line[name] for name in ("sku", "name", "price")} for n, line in lines)
    return "&".join(map(urlencode, [*_up_to(size, fields, urlencode), *([more] if more else [])])).encode()


def noise(size):
    return random.Random(size).randbytes(size).replace(b"@", b".")


def multipart(size):
    head = b'--b0undary\r\nContent-Disposition: form-data; name="%b"\r\n\r\n'
    return head % b"title" + b"Receipt\r\n" + head % b'file"; filename="a.pdf' + noise(size) + b"\r\n--b0undary--\r\n"


def tool_call(name):
    params = {"name": name, "arguments": {**PAYMENT, "reference": KEY}, "_meta": {"progressToken": 1}}
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).encode()
