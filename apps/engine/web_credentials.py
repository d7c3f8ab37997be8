"""Reads and checks the parts of a web service's connection. Messages quote none of them."""

import hashlib
import json
import re
from dataclasses import dataclass, field

from apps.engine.endpoints import Endpoint, parse_url
from apps.engine.errors import StepError
from apps.engine.secret_store import MAX_TOKEN_LENGTH

HEADER_NAME = r"[A-Za-z0-9!#$%&'*+.^_`|~-]+"
# These decide where a request goes and where it ends, so only the client writes them.
OWN_HEADERS = frozenset({"host", "content-length", "transfer-encoding", "connection", "accept-encoding"})
OAUTH_PARTS = ("client_id", "client_secret", "refresh_token", "scope", "token_parameters", "client_auth")
SECRET_PARAMETERS = frozenset({"client_secret", "refresh_token", "password", "assertion", "client_assertion"})
MAX_LINES = 50


@dataclass(frozen=True)
class OAuthSettings:
    token_url: str
    server: Endpoint  # the token URL's, for the guard
    client_id: str
    client_auth: str  # basic, body, or empty to try both
    parameters: dict[str, str]  # of the token request, beside the credentials
    client_secret: str = field(repr=False)
    refresh_token: str = field(repr=False)  # as it was entered, and so perhaps long spent

    @property
    def grant(self) -> str:
        """A digest that stays the same for as long as the same tokens apply."""
        if self.refresh_token:
            return _digest(self.token_url, self.client_id, self.refresh_token)
        return self.digest

    @property
    def digest(self) -> str:
        return _digest(self.token_url, self.client_id, self.client_secret, self.parameters)


def read_oauth(endpoint: Endpoint) -> OAuthSettings | None:
    """Return None without a token URL. Secrets are not required, since they may be on an agent's machine."""
    parts = {**endpoint.options, **endpoint.secrets}
    if not (url := parts.get("token_url")):
        if given := [name for name in OAUTH_PARTS if name in parts]:
            raise _refuse(f"{given[0]} is for OAuth 2, which needs a token_url too")
        return None
    if endpoint.username or "password" in parts:
        raise _refuse("OAuth 2 takes no user or password. Give them as client_id and client_secret")
    if not (client_id := parts.get("client_id")):
        raise _refuse("OAuth 2 needs a client_id")
    parameters = _read_parameters(parts.get("token_parameters", ""))
    if scope := parts.get("scope"):
        parameters["scope"] = scope
    return OAuthSettings(
        url,
        _read_server(url, endpoint),
        client_id,
        parts.get("client_auth", ""),
        parameters,
        parts.get("client_secret", ""),
        parts.get("refresh_token", ""),
    )


def read_secret_headers(endpoint: Endpoint) -> dict[str, str]:
    headers: dict[str, str] = {}
    for name, value in _split(endpoint.secrets.get("secret_headers", ""), ":", "secret_headers"):
        if not re.fullmatch(HEADER_NAME, name) or not value.isprintable():
            raise _refuse("A line of secret_headers has a character that a header cannot have")
        if name.lower() in OWN_HEADERS:
            raise _refuse(f"Towpath sets the header {name} itself. Remove it from secret_headers")
        headers[name.lower()] = value
    signs_in = endpoint.username or "password" in endpoint.secrets or "token_url" in endpoint.options
    if signs_in and (taken := endpoint.options.get("header", "Authorization")).lower() in headers:
        raise _refuse(f"The password or OAuth 2 already sets {taken}. Remove it from secret_headers")
    return headers


def _read_server(url: str, endpoint: Endpoint) -> Endpoint:
    address, _, query = url.partition("?")
    try:
        server = parse_url("", address)
    except StepError:
        server = None
    if not server or not server.is_web or server.username or server.secrets or re.search(r"[\s#]", url):
        raise _refuse("token_url must look like https://host/oauth/token, with no credentials in it")
    if SECRET_PARAMETERS & {pair.partition("=")[0] for pair in query.split("&")}:
        raise _refuse("token_url holds a secret, and others can read it there. Take it out")
    if (endpoint.scheme, server.scheme) == ("https", "http"):
        raise _refuse("token_url must start with https://, as the connection's URL does")
    return Endpoint("", server.scheme, server.host, server.port, access=endpoint.access)


def _read_parameters(text: str) -> dict[str, str]:
    parameters = dict(_split(text, "=", "token_parameters"))
    if secret := sorted(SECRET_PARAMETERS & parameters.keys()):
        raise _refuse(f"token_parameters holds {secret[0]}, and others can read it there. Take it out")
    return parameters


def _split(text: str, separator: str, part: str) -> list[tuple[str, str]]:
    lines = [line.partition(separator) for line in text.split("\n") if line.strip()]
    if len(lines) > MAX_LINES or len(text) > MAX_TOKEN_LENGTH:
        raise _refuse(f"{part} may have {MAX_LINES} lines and {MAX_TOKEN_LENGTH:,} characters")
    pairs = [(name.strip(), value.strip()) for name, _, value in lines]
    if not all(re.fullmatch(r"\S+", name) and value for name, value in pairs):
        raise _refuse(f"Write each line of {part} as name{separator.replace(':', ': ')}value")
    if len({name.lower() for name, _ in pairs}) < len(pairs):
        raise _refuse(f"{part} has a name twice. Keep one")
    return pairs


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _refuse(cause: str) -> StepError:
    return StepError("bad_credentials", f"{cause}.")
