"""Where a connection leads, and what it may reach."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, quote, quote_plus, unquote, urlencode, urlsplit

from apps.engine.errors import StepError

EXAMPLES = {
    "postgresql": "postgresql://user:password@host:5432/database",
    "sqlite": "sqlite:////absolute/path/file.db",
    "file": "file:///absolute/folder",
    "https": "https://user:password@host/base/path",
    "http": "http://host:8080/base/path",
}
WEB_SCHEMES = ("http", "https")
ALIASES = {"postgres": "postgresql", "sqlite3": "sqlite"}
# Each option that a URL may carry, with its allowed values as a pattern. A driver's other options can name
# files and credentials of the server.
OPTIONS = {
    "postgresql": {
        "sslmode": "disable|allow|prefer|require|verify-ca|verify-full",
        "channel_binding": "disable|prefer|require",
        "connect_timeout": "[1-9][0-9]?",
    },
    **{scheme: {"header": "[A-Za-z][A-Za-z0-9_-]*"} for scheme in WEB_SCHEMES},
}
MASK = "***"
# Masking a shorter secret wherever its letters occur would make logs unreadable, and so give it away.
SHORT_SECRET_LENGTH = 4


@dataclass(frozen=True)
class Access:
    """What the guard lets a connection reach."""

    # A site admin or the command line gave this very address, so it may be a private one, or any folder.
    trusted: bool = False
    networks: tuple[str, ...] = ()  # private ranges that are allowed all the same, such as 10.1.0.0/16
    folders: tuple[Path, ...] = ()
    max_database_bytes: int | None = None  # of a SQLite file that the site keeps for a tenant
    # These two are refused even to a trusted connection.
    portal_urls: tuple[str, ...] = field(default=(), repr=False)
    private_paths: tuple[Path, ...] = ()
    # What the site keeps for this tenant. The folders beside it are other tenants', and always refused.
    home: Path | None = None


@dataclass(frozen=True)
class Endpoint:
    name: str
    scheme: str
    host: str = ""  # a name, an address, or the folder of a unix socket
    port: int | None = None
    database: str = ""  # or a web service's base path, spelled as in its URL
    username: str = ""
    path: str = ""
    options: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    access: Access = field(default_factory=Access)

    @property
    def is_web(self) -> bool:
        return self.scheme in WEB_SCHEMES

    @property
    def display_url(self) -> str:
        """The URL without its secrets. `parse_url` reads it back."""
        if self.path:
            root = "/" if self.scheme == "sqlite" else ""
            return f"{self.scheme}://{root}{quote(self.path)}"
        user = f"{quote(self.username, safe='')}@" if self.username else ""
        host = f"[{self.host}]" if ":" in self.host else quote(self.host, safe="")
        port = f":{self.port}" if self.port else ""
        query = f"?{urlencode(self.options)}" if self.options else ""
        if self.is_web and ":" not in self.host:
            host = self.host
        tail = self.database if self.is_web else quote(self.database, safe="")
        return f"{self.scheme}://{user}{host}{port}/{tail}{query}"


def parse_url(name: str, url: str) -> Endpoint:
    """Take a URL apart. No message quotes it, since a mistyped password can end up in any part."""
    url = url.strip()
    scheme = url.partition("://")[0].lower().partition("+")[0]
    scheme = ALIASES.get(scheme, scheme)
    if "://" not in url or scheme not in EXAMPLES:
        raise StepError("bad_url", f"The URL must look like one of these: {', '.join(EXAMPLES.values())}.")
    if re.search(r"[\x00-\x1f]|%00", url):
        raise _refuse(scheme, "holds a control character")
    if scheme in ("sqlite", "file"):
        return Endpoint(name, scheme, path=_parse_path(scheme, url.partition("://")[2]))
    try:
        return _parse_server(name, scheme, urlsplit(url))
    except ValueError:
        raise _refuse(scheme, f"has a host or port that cannot be read. {_ESCAPING}") from None


_ESCAPING = "In a password, write / as %2F, ? as %3F, # as %23, [ as %5B and ] as %5D"


def _refuse(scheme: str, cause: str) -> StepError:
    return StepError("bad_url", f"The URL {cause}. It should look like {EXAMPLES[scheme]}.")


def _parse_path(scheme: str, rest: str) -> str:
    if "?" in rest:
        raise _refuse(scheme, "takes no options. Write a ? in a name as %3F")
    if not rest.startswith("//" if scheme == "sqlite" else "/"):
        slashes = "four" if scheme == "sqlite" else "three"
        raise _refuse(scheme, f"needs an absolute path, and so {slashes} slashes")
    return str(Path("/" + unquote(rest).lstrip("/")))


def _parse_server(name: str, scheme: str, parts: SplitResult) -> Endpoint:
    if parts.fragment or "@" in parts.path:
        raise ValueError
    # Unlike in a form, a + here is not a space.
    pairs = (pair.partition("=") for pair in parts.query.split("&") if pair)
    options = {unquote(key): unquote(value) for key, _, value in pairs}
    host = options.pop("host", "") or unquote(parts.hostname or "")
    port = int(options.pop("port")) if "port" in options else parts.port
    username = options.pop("user", "") or unquote(parts.username or "")
    password = options.pop("password", "") or unquote(parts.password or "")
    database = unquote(parts.path.removeprefix("/"))
    if port is not None and not 0 < port < 65536:
        raise ValueError
    if not host or "," in host:
        raise _refuse(scheme, "must name one host")
    if scheme in WEB_SCHEMES:
        database = parts.path.removeprefix("/")
        if not re.fullmatch(r"[\w.:-]+", host):
            raise ValueError
    elif not database:
        raise _refuse(scheme, "names no database")
    allowed = OPTIONS[scheme]
    for key, value in options.items():
        if key not in allowed:
            raise _refuse(scheme, f"has an option that is not allowed. The options are {', '.join(allowed)}")
        if not re.fullmatch(allowed[key], value):
            raise _refuse(scheme, f"has a value for {key} that is not of the form {allowed[key]}")
    secrets = {"password": password} if password else {}
    return Endpoint(name, scheme, host, port, database, username, options=options, secrets=secrets)


def scrub(text: str, endpoints: Mapping[str, Endpoint] | Iterable[Endpoint]) -> str:
    """Mask the endpoints' secrets, as they are and as a URL or a traceback would spell them."""
    every = endpoints.values() if isinstance(endpoints, Mapping) else endpoints
    secrets = {secret for endpoint in every for secret in endpoint.secrets.values() if secret}
    for secret in sorted(secrets, key=len, reverse=True):
        letters = "".join(_spell(letter) for letter in secret)
        if len(secret) < SHORT_SECRET_LENGTH:
            letters = rf"(?<=:){letters}(?=@)|(?:(?<=password=)|(?<=password=['\"])){letters}(?!\w)"
        text = re.sub(letters, MASK, text)
    return text


def _spell(letter: str) -> str:
    plain = {letter, quote_plus(letter), repr(letter)[1:-1]}
    if letter in "'\"":
        plain.add("\\" + letter)
    encoded = "".join(f"%{byte:02x}" for byte in letter.encode(errors="replace"))
    spellings = [f"(?i:{encoded})", *map(re.escape, sorted(plain - {encoded.upper()}, key=len, reverse=True))]
    return f"(?:{'|'.join(spellings)})"
