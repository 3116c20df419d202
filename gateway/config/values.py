"""The kinds of value that settings hold. Each arrives as text, from the file, a variable or a flag."""

import base64
import difflib
import ipaddress
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PlainValidator,
    Tag,
    ValidationInfo,
    WithJsonSchema,
)
from pydantic.fields import FieldInfo


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, hide_input_in_errors=True)


def setting(default: Any, description: str) -> Any:
    """A default is written as a user would write it."""
    return Field(default=default, description=description)


def settings_of(model: type[BaseModel]) -> dict[str, FieldInfo]:
    """By their names in the file, some of which are reserved words in Python."""
    return {field.alias or name: field for name, field in model.model_fields.items()}


def _shape(value: object) -> str:
    return "<mapping>" if isinstance(value, dict) else "<list>" if isinstance(value, list | tuple) else "<value>"


# Chooses among a union's members by the YAML's shape, so that a mistake gets one message and not three.
BY_SHAPE = Discriminator(_shape, custom_error_type="shape", custom_error_message="can't be written in this form")
VALUE, LIST, MAPPING = Tag("<value>"), Tag("<list>"), Tag("<mapping>")
NOT_EMPTY = Field(min_length=1)


_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
HOST = r"[A-Za-z0-9_.-]+|\[[0-9a-fA-F:.]+\]"
_TIME_PART = r"([0-9]{1,12}(?:\.[0-9]+)?) *(ms|s|m|h|d) *"
_METHODS = (
    "GET HEAD POST PUT PATCH DELETE OPTIONS TRACE QUERY PURGE LINK UNLINK SEARCH REPORT MERGE "
    "COPY MOVE LOCK UNLOCK MKCOL MKCALENDAR PROPFIND PROPPATCH"
)


class Listen(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"


def suggest(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower().replace("-", "_"), list(choices), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def text(value: object) -> str:
    if value is None:
        raise ValueError("has no value")
    if isinstance(value, list | dict):
        raise ValueError("must be a single value, not a list or a mapping")
    return str(value)


def parsed(parse: Callable[[str], Any], schema: dict[str, Any] | None = None) -> PlainValidator:
    kind = Annotated[str, WithJsonSchema(schema or {"type": "string"})]
    return PlainValidator(lambda value: parse(text(value)), json_schema_input_type=kind)


def checked(check: Callable[[str], object], schema: dict[str, Any] | None = None) -> PlainValidator:
    """Keeps the text, once `check` has accepted it."""

    def keep(value: str) -> str:
        check(value)
        return value

    return parsed(keep, schema)


def _or_variable(schema: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [schema, {"type": "string", "pattern": r"\$\{"}]}


def one_of(*words: str) -> PlainValidator:
    def parse(value: str) -> str:
        if value.lower() not in words:
            raise ValueError(f"{value!r} is not one of {', '.join(words)}{suggest(value, words)}")
        return value.lower()

    return parsed(parse, _or_variable({"enum": list(words)}))


def listed(item: Any) -> BeforeValidator:
    """A list may also be written as one value, with commas."""

    def split(value: object) -> object:
        if value == "":
            raise ValueError("is empty")
        return [part.strip() for part in value.split(",")] if isinstance(value, str) else value

    return BeforeValidator(split, json_schema_input_type=list[item] | item)


def parse_duration(value: str) -> float:
    if value != "0" and not re.fullmatch(f"(?:{_TIME_PART})+", value):
        raise ValueError(f"{value!r} is not a duration: write a number and a unit, as in 500ms, 10s, 5m, 24h or 30d")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_TIME_PART, value))


def show_duration(seconds: float) -> str:
    unit = next((unit for unit in "dhms" if seconds >= _SECONDS[unit] and not seconds % _SECONDS[unit]), "s")
    return f"{seconds / _SECONDS[unit]:.12g}{unit}"


def duration(least: str = "1ms", most: str = "3650d") -> PlainValidator:
    def parse(value: str) -> float:
        seconds = parse_duration(value)
        if not parse_duration(least) <= seconds <= parse_duration(most):
            raise ValueError(f"must be from {least} to {most}")
        return seconds

    return parsed(parse, _or_variable({"type": ["string", "integer"], "pattern": f"^(0|({_TIME_PART})+)$"}))


def _parse_size(value: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *([a-z]*)", value.lower())
    if not match or match[2] not in _BYTES:
        raise ValueError(f"{value!r} is not a size: write it as in 512B, 64KiB, 8MiB or 1GB")
    return int(float(match[1]) * _BYTES[match[2]])


def show_size(count: int) -> str:
    unit = next((unit for unit in ("GiB", "MiB", "KiB") if count and not count % _BYTES[unit.lower()]), "B")
    return f"{count // _BYTES[unit.lower()]}{unit}"


def size(least: str, most: str) -> PlainValidator:
    def parse(value: str) -> int:
        count = _parse_size(value)
        if not _parse_size(least) <= count <= _parse_size(most):
            raise ValueError(f"must be from {least} to {most}")
        return count

    return parsed(parse, {"type": ["string", "integer"]})


def whole(least: int, most: int, word: str | None = None) -> PlainValidator:
    def parse(value: str) -> int | str:
        if value.lower() == word:
            return value.lower()
        if not re.fullmatch(r"[0-9]{1,9}", value) or not least <= int(value) <= most:
            raise ValueError(
                f"{value!r} is not a whole number from {least} to {most}" + (f", or {word}" if word else "")
            )
        return int(value)

    number = {"type": "integer", "minimum": least, "maximum": most}
    return parsed(parse, _or_variable({"anyOf": [number, {"const": word}]} if word else number))


def matching(pattern: str, wanted: str) -> PlainValidator:
    def check(value: str) -> None:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"must be {wanted}")

    return checked(check)


def _flag(value: str) -> bool:
    if value.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"{value!r} is neither true nor false")
    return value.lower() in ("true", "yes", "on", "1")


def parse_listen(value: str) -> Listen:
    match = re.fullmatch(r"(?:(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):)?([0-9]{1,5})", value)
    if not match or int(match[3]) > 65535:
        raise ValueError(f"{value!r} is not an address: write host:port, as in 127.0.0.1:8080 or [::]:8080")
    return Listen(match[1] or match[2] or ("0.0.0.0" if ":" in value else "127.0.0.1"), int(match[3]))


def check_http_url(value: str) -> None:
    """Its errors never quote the URL, which may hold a password."""
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"[\x00-\x20]", value):
        raise ValueError("must be an http:// or https:// URL, as in http://127.0.0.1:3000")
    try:
        parts.hostname.encode("idna")
        if parts.port == 0:
            raise ValueError
    except ValueError:
        raise ValueError("the URL's host or port is not valid") from None


def check_endpoint(value: str) -> None:
    if not value.startswith("/"):
        try:
            check_http_url(value)
        except ValueError:
            raise ValueError("must be a path, as in /me, or an http:// or https:// URL") from None
    if value.startswith("//") or not re.fullmatch(r"[!-~]+", value) or "#" in value or "@" in urlsplit(value).netloc:
        raise ValueError("may hold no space, '#', user name or password; percent-encode what is not ASCII")


def _method(value: str) -> str:
    if value.upper() not in _METHODS.split():
        raise ValueError(f"{value!r} is not an HTTP method{suggest(value, _METHODS.lower().split())}")
    return value.upper()


def _encryption_key(value: str) -> bytes:
    try:
        if len(key := base64.b64decode(value.strip(), altchars=b"-_", validate=True)) == 32:
            return key
    except ValueError:
        pass
    raise ValueError("must be 32 bytes in base64; make one with: openssl rand -base64 32")


def existing_file(path: Path, info: ValidationInfo) -> Path:
    path = Path((info.context or {}).get("folder", ""), path.expanduser()).absolute()
    try:
        path.open("rb").close()
    except OSError as error:
        raise ValueError(f"can't read {path}: {error.strerror}") from None
    return path


Text = Annotated[str, matching(r"(?s).+", "some text")]
Flag = Annotated[bool, parsed(_flag, _or_variable({"type": "boolean"}))]
Duration = Annotated[float, duration()]
ListenAddress = Annotated[Listen, parsed(parse_listen, {"type": ["string", "integer"]})]
HttpUrl = Annotated[str, checked(check_http_url)]
Endpoint = Annotated[str, checked(check_endpoint)]  # a path means the route's upstream
Method = Annotated[str, parsed(_method)]
Network = Annotated[ipaddress.IPv4Network | ipaddress.IPv6Network, parsed(ipaddress.ip_network)]
EncryptionKey = Annotated[bytes, parsed(_encryption_key)]
File = Annotated[Path, parsed(Path), AfterValidator(existing_file)]
