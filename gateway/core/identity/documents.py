"""JSON bodies by value: a canonical form, and JSON pointers (RFC 6901)."""

import json
import re
from collections.abc import Callable, Iterable
from mmap import mmap
from typing import Any

import msgspec

Body = bytes | mmap
Pointer = tuple[str, ...]

# Fixed, so that a body gets the same fingerprint on every interpreter and stack depth.
MAX_DEPTH = 128
# Commas and opening brackets outside strings. Bounds the memory of a parsed body, which is about 150 bytes a value.
MAX_VALUES = 1_000_000

AMBIGUOUS = object()  # stands for a member that is repeated with different values
# In a pointer to ignore, what `*` becomes. It is no valid text, so no member has this name.
EACH = chr(0xD800) + "*"

_NUMBER = re.compile(rb"(-?)([0-9]++)(?:\.([0-9]++))?(?:[eE]([-+]?)0*+([0-9]{0,18}+))?")
_SPELT_OUT = 20  # zeros
_INDEX = re.compile(r"0|[1-9][0-9]{0,9}")
_quick_decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode
_encode_in_order = msgspec.json.Encoder().encode
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'[]{}"')
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_MINUS_ZERO = re.compile(rb"-0[\s,\]}]|-0$")  # the one integer that is not written as it is read


class TooComplex(ValueError):
    """Possibly valid, but past a limit on the work that it may cost."""


def _refuse_ambiguous(_: object) -> None:
    raise ValueError("it repeats a member")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        raise KeyError
    return members


def _object_with_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if members.setdefault(name, value) != value:
            members[name] = AMBIGUOUS
    return members


def _decoder(hook: Any) -> json.JSONDecoder:
    # Raw keeps a number as written: 1.0 and 1.00 can be different amounts to the upstream.
    raw = msgspec.Raw
    return json.JSONDecoder(object_pairs_hook=hook, parse_int=raw, parse_float=raw, parse_constant=raw)


_encode = msgspec.json.Encoder(order="sorted", enc_hook=_refuse_ambiguous).encode
_decode = _decoder(_object).decode
_decode_with_repeats = _decoder(_object_with_repeats).decode


def parse(body: Body) -> tuple[Any, bool]:
    """Returns the value, and whether it repeats a member. Raises ValueError if it isn't JSON."""
    text = str(body, "utf-8").removeprefix("\ufeff")
    brackets = text.count("{") + text.count("[")
    if len(text) > MAX_VALUES and brackets + text.count(",") > MAX_VALUES and _has_too_many_values(text):
        raise TooComplex(f"has more than {MAX_VALUES:,} values")
    try:
        try:
            value, repeats = _decode(text), False
        except KeyError:
            value, repeats = _decode_with_repeats(text), True
        if brackets > MAX_DEPTH and _too_deep(value):
            raise RecursionError
    except RecursionError:
        raise TooComplex(f"nests more than {MAX_DEPTH} deep") from None
    return value, repeats


def _has_too_many_values(text: str) -> bool:
    """In slices, so that millions of strings take little memory and are found out early."""
    text = text.replace("\\\\", "").replace('\\"', "")
    values = quotes = 0
    for start in range(0, len(text), MAX_VALUES):
        pieces = text[start : start + MAX_VALUES].split('"')
        outside = "".join(pieces[quotes % 2 :: 2])
        values += sum(map(outside.count, ",[{"))
        quotes += len(pieces) - 1
        if values > MAX_VALUES or quotes > 4 * MAX_VALUES + 4:  # a member has two strings at most
            return True
    return False


def was_too_complex(body: Body) -> bool:
    """Formats 1 to 3 also counted the commas and brackets inside strings, and keys made from content still do."""
    return len(body) > MAX_VALUES and sum(map(bytes(body).count, b",[{")) > MAX_VALUES


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def quick_canonical(body: Body) -> bytes | None:
    """What `parse` and `canonical` would give, at half the cost, or None unless it is sure to be the same."""
    return _quickly(body, _encode)[1]


def parse_quickly(body: Body) -> Any:
    """Like `parse`, but integers are ints. None unless it is sure that the body is JSON and repeats no member."""
    return _quickly(body, _encode_in_order)[0]


def _quickly(whole: Body, encoder: Callable[[Any], bytes]) -> tuple[Any, bytes | None]:
    """The value, and its encoding. This parser drops a repeated member without a word, so that has to be ruled out."""
    if was_too_complex(body := bytes(whole)):
        return None, None
    try:
        encoded = encoder(value := _quick_decode(body))
    except (ValueError, RecursionError):
        return None, None
    # With no escapes nothing grows, so nothing has been dropped from a body that keeps its length.
    if b"\\" in body or len(encoded) != len(body):
        # And every colon comes through, unless a member was dropped. An escaped one could make up for that.
        has_all_colons = encoded.count(b":") == body.count(b":") and b"\\u003a" not in body and b"\\u003A" not in body
        if not has_all_colons or _MINUS_ZERO.search(body):
            return None, None
    may_be_too_deep = body.count(b"{") + body.count(b"[") > MAX_DEPTH
    return (None, None) if may_be_too_deep and _nests_too_deep(encoded) else (value, encoded)


def _nests_too_deep(text: bytes) -> bool:
    """Of valid JSON. It looks at its brackets alone, since a walk through the value would cost more than parsing."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = text.translate(_ONE_KIND_OF_BRACKET, _NOT_STRUCTURE).replace(b'""', b"")
    if b'"' in brackets:  # some are inside strings
        brackets = b"".join(brackets.split(b'"')[::2])
    for levels_left in range(MAX_DEPTH, 0, -1):
        if len(brackets) <= 2 * levels_left:
            return False
        brackets = brackets.replace(b"[]", b"")  # which takes one level off
    return bool(brackets)


def canonical(value: Any, ignore: Iterable[Pointer], *, by_value: bool = False) -> bytes:
    """Encodes `value` one way, after removing the ignored members from it. `by_value` is for its numbers.

    Raises ValueError if it repeats a member or holds a lone surrogate.
    """
    remove(value, ignore)
    return _encode(_with_plain_numbers(value) if by_value else value)


def remove(value: Any, pointers: Iterable[Pointer]) -> None:
    for pointer in pointers:
        _remove(value, pointer)


def _remove(value: Any, pointer: Pointer) -> None:
    step, rest = pointer[0], pointer[1:]
    if step == EACH and rest:
        for member in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            _remove(member, rest)
    elif rest:
        _remove(lookup(value, (step,)), rest)
    elif isinstance(value, dict):
        value.clear() if step == EACH else value.pop(step, None)
    elif isinstance(value, list) and step == EACH:
        value[:] = [None] * len(value)
    elif isinstance(value, list) and lookup(value, pointer) is not None:
        value[int(step)] = None  # blanked, so that later elements keep their place


def _with_plain_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_plain_numbers(member) for name, member in value.items()}
    if isinstance(value, list):
        return [_with_plain_numbers(item) for item in value]
    if type(value) is int:
        return msgspec.Raw(_plain_number(b"%d" % value))
    return msgspec.Raw(_plain_number(bytes(value))) if isinstance(value, msgspec.Raw) else value


def _plain_number(written: bytes) -> bytes:
    """The one spelling of its value, which for ordinary numbers is the usual one. Nothing is multiplied out."""
    if not (parts := _NUMBER.fullmatch(written)):
        return written  # NaN, or an exponent of over 18 digits: it equals only itself
    sign, whole, fraction, exponent_sign, exponent = parts.groups(b"")
    padded = (whole + fraction).lstrip(b"0")
    if not (digits := padded.rstrip(b"0")):
        return b"0"
    power = int(exponent_sign + (exponent or b"0")) - len(fraction) + len(padded) - len(digits)
    if abs(power) > _SPELT_OUT:
        return b"%b%be%d" % (sign, digits, power)
    if power >= 0:
        return sign + digits + b"0" * power
    digits = digits.rjust(1 - power, b"0")
    return b"%b%b.%b" % (sign, digits[:power], digits[power:])


def encode(value: Any, encoder: Callable[[Any], bytes] = msgspec.json.encode) -> bytes:
    """JSON with members in their order. A lone surrogate, which UTF-8 can't hold, is escaped."""
    try:
        return encoder(value)
    except UnicodeEncodeError:
        if isinstance(value, dict):
            members = (encode(name, encoder) + b":" + encode(member, encoder) for name, member in value.items())
            return b"{%b}" % b",".join(members)
        if isinstance(value, list | tuple):
            return b"[%b]" % b",".join(encode(item, encoder) for item in value)
        return json.dumps(str(value)).encode()


def lookup(value: Any, pointer: Pointer) -> Any:
    """The value at `pointer`, or None."""
    for step in pointer:
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and _INDEX.fullmatch(step) and int(step) < len(value):
            value = value[int(step)]
        elif value is not AMBIGUOUS:
            return None
    return value


def parse_pointer(text: str) -> Pointer:
    if not text.startswith("/") or re.search(r"~(?![01])", text):
        raise ValueError(f"{text!r} is not a JSON pointer: write it like /order/id (~1 for '/', ~0 for '~')")
    return tuple(step.replace("~1", "/").replace("~0", "~") for step in text[1:].split("/"))
