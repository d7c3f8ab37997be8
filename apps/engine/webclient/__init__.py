"""Sends all HTTP requests. It uses no proxies, .netrc or cookies, and asks the guard at every hop."""

from base64 import b64encode
from dataclasses import dataclass, replace
from urllib.parse import unquote

import httpx

from apps.engine.endpoints import Access, Endpoint, scrub
from apps.engine.errors import StepError
from apps.engine.monitor import Monitor
from apps.engine.web_credentials import read_oauth, read_secret_headers
from apps.engine.webclient.exchange import MAX_BYTES, Call, check_url, get_origin, refuse_url, send_once
from apps.engine.webclient.oauth import OAuthSession

__all__ = ["MAX_REDIRECTS", "Call", "WebClient"]

MAX_REDIRECTS = 10
# The first token that replaces a refused one may be another step's, and have been revoked as well.
MAX_NEW_TOKENS = 2
SCHEMES = frozenset({"basic", "bearer", "token", "apikey", "key"})


@dataclass
class WebClient:
    """Sends requests. The credentials and trust of `connection` apply only to its scheme, host and port."""

    access: Access
    monitor: Monitor
    connection: Endpoint | None = None
    oauth: OAuthSession | None = None  # a field, so that a copy with another monitor shares the tokens

    def __post_init__(self) -> None:
        self._credentials: dict[str, str] = {}
        if not (connection := self.connection):
            return
        self._credentials = read_secret_headers(connection) | _make_credentials(connection)
        for value in self._credentials.values():
            # A secret may be echoed without its scheme, as in "Basic ..." and "Token ...".
            scheme, _, rest = value.partition(" ")
            connection.note_secret(rest if scheme.lower() in SCHEMES and rest else value)
        if not self.oauth and (settings := read_oauth(connection)):
            self.oauth = OAuthSession(settings, connection, self.monitor)

    def locate(self, address: str) -> httpx.URL:
        """Resolve a whole URL or, with a connection, a path under its base URL."""
        if self.connection:
            path = unquote(address.partition("?")[0]).replace("\\", "/").replace(";", "/")
            if ".." in path.split("/") or "://" in path:
                raise StepError("bad_url", "`path` must stay under the connection's base URL, with no `..`.")
            base = replace(self.connection, username="", options={}).display_url
            address = (
                f"{base.rstrip('/')}/{address.lstrip('/')}" if address[:1] not in "?" else base + address
            )
        try:
            return check_url(httpx.URL(address))
        except (httpx.InvalidURL, UnicodeError):
            raise refuse_url() from None

    def mask(self, text: str) -> str:
        """Hide the credentials, which a server may echo."""
        return scrub(text, [self.connection]) if self.connection else text

    def send(self, call: Call) -> httpx.Response:
        """Follow redirects and return the last response, read whole. Raises StepError or Stopped."""
        self.monitor.check()
        if len(call.content) > MAX_BYTES:
            raise StepError("request_too_large", f"A request may carry {MAX_BYTES // 2**20} MB at most.")
        first = call.url
        for _ in range(MAX_REDIRECTS + 1):
            response = self._send_one(call)
            # After these two a client may only repeat a POST as a GET, which would pass for its success.
            unsure = response.status_code in (301, 302) and call.method not in ("GET", "HEAD")
            if not (call.follow_redirects and response.has_redirect_location) or unsure:
                return response
            try:
                url = check_url(call.url.join(response.headers["Location"]))
            except (httpx.InvalidURL, ValueError, StepError):
                message = f"{call.url.host} redirects to something that is not a plain http or https URL."
                raise StepError("bad_redirect", message) from None
            if (call.url.scheme, url.scheme) == ("https", "http"):
                raise StepError("bad_redirect", f"{call.url.host} redirects from https to unencrypted http.")
            if response.status_code == 303 and call.method != "HEAD":
                call = replace(call, method="GET", content=b"")
            if get_origin(url) != get_origin(first):
                # Any header may be a key.
                kept = {name: value for name, value in call.headers.items() if name.lower() == "content-type"}
                call = replace(call, headers=kept)
            call = replace(call, url=url, spent=call.spent + response.elapsed.total_seconds())
        raise StepError("bad_redirect", f"{first.host} redirects more than {MAX_REDIRECTS} times.")

    def _send_one(self, call: Call) -> httpx.Response:
        connection = self.connection
        if not connection or get_origin(call.url) != get_origin(self.locate("")):
            return send_once(call, replace(self.access, trusted=False), self.monitor)
        authority = connection.options.get("ca_certificate")

        def send(token: str = "") -> httpx.Response:
            headers = {**call.headers, **self._credentials, **_carry_token(connection, token)}
            return send_once(replace(call, headers=headers), self.access, self.monitor, authority)

        if not self.oauth:
            return send()
        tokens = self.oauth.obtain()
        response = send(tokens.access_token)
        for _ in range(MAX_NEW_TOKENS):
            if response.status_code != 401:
                break
            tokens = self.oauth.obtain(refused=tokens)
            response = send(tokens.access_token)
        return response


def _make_credentials(connection: Endpoint) -> dict[str, str]:
    user, password = connection.username, connection.secrets.get("password", "")
    if user and "header" not in connection.options:
        return {"Authorization": f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"}
    return _carry_token(connection, password)


def _carry_token(connection: Endpoint, token: str) -> dict[str, str]:
    if not token:
        return {}
    header = connection.options.get("header")
    return {header: token} if header else {"Authorization": f"Bearer {token}"}
