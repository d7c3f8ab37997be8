"""A connection's address and credentials, how its URL is parsed, and how its secrets are masked."""

import html
import json
import re
from base64 import b64encode
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from urllib.parse import SplitResult, quote, quote_plus, unquote, urlencode, urlsplit

from apps.engine.catalogue import Kind, find_kind, get_kind, list_kinds
from apps.engine.errors import StepError

MASK = "***"
# Masking a shorter secret wherever its letters occur would make logs unreadable, and so give it away.
SHORT_SECRET_LENGTH = 4
# A system's name, and then a port of this machine. A unix socket has no host.
_LOOPBACK_KEY = re.compile(r"\w+:(//)?(localhost|127\.[\d.]+|::1|):\d+(/|$)", re.IGNORECASE)
HOST_PATTERN = r"[\w.:-]{1,255}"
BASTION_PREFIX = "via_"
SSH = "ssh"  # the scheme of a bastion, which is no kind of connection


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
    shared_with: tuple[str, ...] = ()  # the remote agents that may have its secrets, beside `pinned_to`


@dataclass(frozen=True)
class Endpoint:
    name: str
    scheme: str
    host: str = ""  # a name, an address, or the folder of a unix socket
    port: int | None = None
    database: str = ""  # or a folder on the host, a web service's base path as written, or a tap's name
    username: str = ""
    path: str = ""
    options: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    access: Access = field(default_factory=Access)
    agent: str = ""  # the remote agent that opens it, whose own `localhost` and paths it then means
    pinned_to: str = ""  # the one agent, remote or not, that its connection names; it is part of the address
    # Secrets that come to be known in use, such as access tokens, oldest first. `scrub` masks them too.
    obtained: list[str] = field(default_factory=list, repr=False, compare=False)

    def qualify(self, key: str) -> str:
        """Return a table's key, with the remote agent's name if it may mean another table elsewhere."""
        is_private = self.pinned_to and key.startswith(f"{self.scheme}://{self.host.lower()}:")
        is_local = self.path or is_private or (_LOOPBACK_KEY.match(key) and not self.via)
        return f"{self.agent}@{key}" if self.agent and is_local else key

    def note_secret(self, secret: str) -> None:
        if secret and secret not in self.obtained:
            self.obtained.append(secret)

    @property
    def kind(self) -> Kind:
        return find_kind(self.scheme)

    @property
    def is_web(self) -> bool:
        return self.kind.address == "web"

    @property
    def full_address(self) -> str:
        """The URL with its bastion and agent, since one URL leads to different places from each."""
        return self.display_url + self.via + (f" on the agent {self.pinned_to}" if self.pinned_to else "")

    @property
    def bastion(self) -> "Endpoint | None":
        """The SSH server that it is reached through, with the parts that begin with `via_` as its own."""
        if not (url := self.options.get("via")):
            return None
        options, secrets = (
            {
                name.removeprefix(BASTION_PREFIX): text
                for name, text in parts.items()
                if name.startswith(BASTION_PREFIX)
            }
            for parts in (self.options, self.secrets)
        )
        return replace(parse_bastion(self.name, url), options=options, secrets=secrets, access=self.access)

    @property
    def via(self) -> str:
        """What must follow its address to make it unique, since each bastion has its own 10.0.0.5."""
        bastion = self.bastion
        return f" via {replace(bastion, username='').display_url.rstrip('/')}" if bastion else ""

    @property
    def display_url(self) -> str:
        """The URL without its secrets and the parts that are given beside it. `parse_url` reads it back."""
        # A connection is still listed after the package of its connector has been removed.
        kind = get_kind(self.scheme)
        address = kind.address if kind else "server"
        if self.path:
            root = "/" if address == "file" else ""
            return f"{self.scheme}://{root}{quote(self.path)}"
        if address == "tap":
            return f"{self.scheme}://{self.database}"
        user = f"{quote(self.username, safe='')}@" if self.username else ""
        host = f"[{self.host}]" if ":" in self.host else quote(self.host, safe="")
        port = f":{self.port}" if self.port else ""
        options = {key: value for key, value in self.options.items() if kind and key in kind.options}
        query = f"?{urlencode(options, quote_via=quote)}" if options else ""
        tail = quote(self.database, safe="/" if address == "remote_folder" else "")
        if address == "web":
            host, tail = host if ":" in self.host else self.host, self.database
        return f"{self.scheme}://{user}{host}{port}/{tail}{query}"


def parse_url(name: str, url: str) -> Endpoint:
    """Parse a connection URL. No message quotes the URL, since a mistyped password can end up in any part."""
    url = url.strip()
    scheme = url.partition("://")[0].lower()
    kind = get_kind(scheme) or get_kind(scheme.partition("+")[0])
    if "://" not in url or not kind or not kind.example:
        schemes = ", ".join(f"{one.scheme}://" for one in list_kinds())
        example = list_kinds()[0].example
        raise StepError("bad_url", f"The URL must look like {example}, and start with one of {schemes}.")
    if re.search(r"[\x00-\x1f]|%00", url):
        raise _refuse(kind, "holds a control character")
    if kind.is_on_disk:
        return Endpoint(name, kind.scheme, path=_parse_path(kind, url.partition("://")[2]))
    if kind.address == "tap":
        if not (tap := re.fullmatch(r"([\w.-]{1,100})/?", url.partition("://")[2], re.ASCII)):
            raise _refuse(kind, "takes only the name under which the site installed the tap")
        return Endpoint(name, kind.scheme, database=tap[1])
    try:
        return _parse_server(name, kind, urlsplit(url))
    except ValueError:
        raise _refuse(kind, f"has a host or port that cannot be read. {_ESCAPING}") from None


def parse_bastion(name: str, url: str) -> Endpoint:
    """Parse `ssh://user:password@host:22`, of which only the user and the host are needed."""
    scheme, _, rest = url.strip().rpartition("://")
    with suppress(ValueError):
        parts = urlsplit(f"//{rest.removesuffix('/')}")
        user, host = unquote(parts.username or ""), parts.hostname or ""
        is_whole = re.fullmatch(r"[^\s,]+", user) and user.isprintable() and re.fullmatch(HOST_PATTERN, host)
        has_more = parts.path or parts.query or parts.fragment
        if scheme.lower() in ("", SSH) and is_whole and not has_more and parts.port != 0:
            secrets = {"password": unquote(parts.password)} if parts.password else {}
            return Endpoint(name, SSH, host, parts.port or 22, username=user, secrets=secrets)
    message = f"The bastion must look like ssh://user@host:22, with one user and one host. {_ESCAPING}."
    raise StepError("bad_url", message)


_ESCAPING = "In a password, write / as %2F, ? as %3F, # as %23, [ as %5B and ] as %5D"


def _refuse(kind: Kind, cause: str) -> StepError:
    return StepError("bad_url", f"The URL {cause}. It should look like {kind.example}.")


def _parse_path(kind: Kind, rest: str) -> str:
    if "?" in rest:
        raise _refuse(kind, "takes no options. Write a ? in a name as %3F")
    if not rest.startswith("//" if kind.address == "file" else "/"):
        slashes = "four" if kind.address == "file" else "three"
        raise _refuse(kind, f"needs an absolute path, and so {slashes} slashes")
    return str(Path("/" + unquote(rest).lstrip("/")))


def _parse_server(name: str, kind: Kind, parts: SplitResult) -> Endpoint:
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
        raise _refuse(kind, "must name one host")
    if kind.address == "web":
        database = parts.path.removeprefix("/")
        if not re.fullmatch(r"[\w.:-]+", host):
            raise ValueError
    elif not database and kind.address == "server":
        raise _refuse(kind, "names no database")
    allowed = kind.options
    for key, value in options.items():
        if key not in allowed:
            choice = f"The options are {', '.join(allowed)}" if allowed else "It takes none"
            raise _refuse(kind, f"has an option that is not allowed. {choice}")
        if not re.fullmatch(allowed[key], value):
            raise _refuse(kind, f"has a value for {key} that is not of the form {allowed[key]}")
    secrets = {"password": password} if password else {}
    return Endpoint(name, kind.scheme, host, port, database, username, options=options, secrets=secrets)


def scrub(text: str, endpoints: Mapping[str, Endpoint] | Iterable[Endpoint]) -> str:
    """Mask the endpoints' secrets, both plain and as encoded in a URL, JSON, HTML, Base64 or a traceback."""
    every = endpoints.values() if isinstance(endpoints, Mapping) else endpoints
    secrets = {
        secret for endpoint in every for secret in (*endpoint.secrets.values(), *endpoint.obtained) if secret
    }
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > len(text):
            continue  # Compiling the pattern of a long token is slow.
        letters = "".join(_match_encodings(letter) for letter in secret)
        if len(secret) < SHORT_SECRET_LENGTH:
            letters = rf"(?<=:){letters}(?=@)|(?:(?<=password=)|(?<=password=['\"])){letters}(?!\w)"
        else:
            letters += "|" + re.escape(b64encode(secret.encode(errors="replace")).decode().rstrip("=")) + "=*"
        text = re.sub(letters, MASK, text)
    return text


@cache
def _match_encodings(letter: str) -> str:
    plain = {letter, quote_plus(letter), repr(letter)[1:-1], html.escape(letter)}
    plain |= {json.dumps(letter)[1:-1], f"\\u{ord(letter):04x}", f"\\u{ord(letter):04X}", f"&#{ord(letter)};"}
    if letter in "'\"/":
        plain.add("\\" + letter)
    encoded = "".join(f"%{byte:02x}" for byte in letter.encode(errors="replace"))
    patterns = [f"(?i:{encoded})", *map(re.escape, sorted(plain - {encoded.upper()}, key=len, reverse=True))]
    return f"(?:{'|'.join(patterns)})"
