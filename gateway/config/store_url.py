"""The `store.url` setting."""

import re
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

RedisAddress = tuple[str, int]

_MODES = {"": "standalone", "sentinel": "sentinel", "cluster": "cluster"}
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*_TLS_FILES, "ssl_server_name")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")


@dataclass(frozen=True, repr=False)
class Login:
    username: str | None
    password: str | None
    db: int
    tls: dict[str, str] | None
    password_file: Path | None = None


@dataclass(frozen=True, repr=False)
class RedisUrl:
    mode: str
    addresses: tuple[RedisAddress, ...]
    login: Login
    service: str
    sentinel_login: Login | None
    shown: str  # without credentials


@dataclass(frozen=True, repr=False)
class PostgresUrl:
    dsn: str
    shown: str  # without credentials
    has_password: bool = False
    password_file: Path | None = None


def parse_store_url(url: str) -> Path | RedisUrl | PostgresUrl:
    """Its errors never quote the URL, which may hold a password."""
    scheme, separator, rest = url.partition("://")
    family, _, mode = scheme.lower().partition("+")
    if scheme.lower() == "sqlite":
        if not rest.startswith("/") or rest in ("/", "/:memory:") or "?" in rest:
            raise ValueError("name a file: sqlite:///relative.db, or sqlite:////absolute/path.db")
        return Path(rest[1:]).expanduser().absolute()
    if separator and scheme.lower() in ("postgresql", "postgres"):
        return _postgres(rest)
    if not separator or family not in ("redis", "rediss") or mode not in _MODES:
        raise ValueError(
            "must start with sqlite:///, postgresql://, redis://, rediss://, redis+sentinel:// or redis+cluster://"
        )

    location, _, query = rest.partition("?")
    credentials, _, location = location.rpartition("@")
    hosts, *path = location.rstrip("/").split("/")
    username, _, password = credentials.partition(":")
    options = dict(parse_qsl(query.replace("+", "%2B")))
    allowed = (_TLS_OPTIONS if family == "rediss" else ()) + (_SENTINEL_OPTIONS if mode == "sentinel" else ())
    if set(options) - set(allowed):
        raise ValueError(
            f"the options of {scheme}:// are: {', '.join(allowed) or 'none'} (write ? in a password as %3F)"
        )
    tls = {name: options[name] for name in _TLS_OPTIONS if name in options}
    for name, file in tls.items():
        if name in _TLS_FILES and not Path(file).is_file():
            raise ValueError(f"{name}: there is no file {file}")

    service = unquote(path.pop(0)) if mode == "sentinel" and path else ""
    if mode == "sentinel" and not service:
        raise ValueError("name the service: redis+sentinel://host1:26379,host2:26379/service")
    db = "/".join(path) or "0"
    if not db.isdecimal() or (mode == "cluster" and db != "0"):
        raise ValueError("the path must be a database number, such as /0; a cluster has only 0")
    addresses = tuple(_address(host, 26379 if mode == "sentinel" else 6379) for host in hosts.split(","))
    if len(addresses) > 1 and not mode:
        raise ValueError("several hosts need redis+sentinel:// or redis+cluster://")

    login = Login(unquote(username) or None, unquote(password) or None, int(db), tls if family == "rediss" else None)
    sentinel_login = None
    if mode == "sentinel":
        sentinel_login = replace(
            login, username=options.get("sentinel_username"), password=options.get("sentinel_password"), db=0
        )
    return RedisUrl(_MODES[mode], addresses, login, service, sentinel_login, f"{scheme}://{location}")


def with_password_file(location: Path | RedisUrl | PostgresUrl, file: Path) -> RedisUrl | PostgresUrl:
    if isinstance(location, Path):
        raise ValueError("is for Redis and PostgreSQL, and store.url names a SQLite file")
    if location.login.password if isinstance(location, RedisUrl) else location.has_password:
        raise ValueError("store.url has a password too: take it out of there")
    try:
        password_in(file)
    except OSError as error:
        raise ValueError(str(error)) from None
    if isinstance(location, RedisUrl):
        return replace(location, login=replace(location.login, password_file=file))
    return replace(location, password_file=file)


def password_in(file: Path) -> str:
    """Raises OSError, which never quotes it."""
    try:
        password = file.read_text("utf-8-sig").strip("\r\n")
    except UnicodeError:
        password = ""
    if not password or "\n" in password or "\0" in password:
        raise OSError(f"{file} must hold the password alone, on one line and in UTF-8")
    return password


def _postgres(rest: str) -> PostgresUrl:
    """libpq reads it, as it does for psql."""
    if not find_spec("psycopg"):
        raise ValueError("PostgreSQL needs its driver: install Oncegate with the extra `postgres`")
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    dsn = f"postgresql://{rest}"
    server, _, database = rest.partition("?")[0].partition("/")
    if server.count("@") > 1 or "@" in database:  # libpq would take a part of the password for a name, and show it
        raise ValueError("percent-encode any @ or / in the password")
    try:
        options = {name: str(value) for name, value in conninfo_to_dict(dsn).items()}
    except (ProgrammingError, UnicodeError) as error:
        unknown = re.search(r'invalid URI query parameter: "([a-z_]+)"', str(error))
        why = f"has no option {unknown[1]}" if unknown else "can't read it"
        raise ValueError(f"PostgreSQL's client {why}. Percent-encode any %, @, / or ? in a password") from None
    hosts, ports = options.get("host", "").split(","), options.get("port", "").split(",")
    if not all(port.isdecimal() for port in ports if port) or any("@" in host[1:] for host in hosts):
        raise ValueError("each server must be written as host or host:port. Percent-encode any @ or / in the password")
    shown = ",".join(f"{host}:{port}" if port else host for host, port in zip(hosts, cycle(ports), strict=False))
    return PostgresUrl(dsn, f"postgresql://{shown}/{options.get('dbname', '')}", "password" in options)


def _address(text: str, default_port: int) -> RedisAddress:
    try:
        parts = urlsplit("//" + text)
        if parts.hostname:
            return parts.hostname, parts.port or default_port
    except ValueError:
        pass
    raise ValueError("each server must be written as host or host:port")
