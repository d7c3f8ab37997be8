"""Asks an OAuth 2 token URL for tokens, and reads the answers that providers really give."""

import json
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, quote_plus, urlencode

import httpx

from apps.engine.secret_store import MAX_TOKEN_LENGTH, TURN_SECONDS
from apps.engine.web_credentials import OAuthSettings
from apps.engine.webclient.exchange import Call

# A request ends well within its turn, so that nobody else starts to spend the same token.
REQUEST_SECONDS = TURN_SECONDS / 2
MAX_ANSWER_BYTES = 256_000
# Salesforce states no lifetime, and its shortest is 15 minutes.
ASSUMED_SECONDS = 600
MAX_SECONDS = 86_400
MARGIN_SECONDS = 60
# The standard's code, then GitHub's, Slack's and Zoho's.
DEAD_TOKEN = frozenset({"invalid_grant", "bad_refresh_token", "invalid_refresh_token", "invalid_code"})


@dataclass(frozen=True)
class TokenAnswer:
    response: httpx.Response = field(repr=False)
    values: dict[str, Any] = field(repr=False)

    @classmethod
    def parse(cls, response: httpx.Response) -> "TokenAnswer":
        try:
            values = json.loads(response.content)
        except (ValueError, RecursionError):
            values = dict(parse_qsl(response.text.strip()))
        return cls(response, values if isinstance(values, dict) else {})

    def get_token(self, name: str) -> str:
        token = self.values.get(name) if self.response.is_success else None
        is_valid = isinstance(token, str) and len(token) <= MAX_TOKEN_LENGTH and token.isprintable()
        return str(token).strip() if is_valid else ""

    @property
    def usable_seconds(self) -> float:
        """The access token's lifetime, less a margin for slow requests and for clocks that differ."""
        with suppress(TypeError, ValueError, OverflowError):
            if (seconds := float(self.values.get("expires_in", ""))) > 0:
                return min(max(seconds - MARGIN_SECONDS, 0.9 * seconds), MAX_SECONDS)
        return ASSUMED_SECONDS

    @property
    def reason(self) -> str:
        """The provider's own words, which may echo a secret."""
        texts = (self.values.get(key) for key in ("error", "error_description", "message"))
        return ": ".join(" ".join(text.split()) for text in texts if isinstance(text, str) and text)

    @property
    def is_dead_token(self) -> bool:
        return str(self.values.get("error")) in DEAD_TOKEN

    @property
    def may_refuse_client(self) -> bool:
        """Whether the client's credentials might be accepted if they were sent in another way."""
        if self.get_token("access_token") or self.get_token("refresh_token") or self.is_dead_token:
            return False
        status = self.response.status_code
        return status in (400, 401, 403, 404, 422) or (status == 200 and "error" in self.values)


def make_calls(settings: OAuthSettings, url: httpx.URL, refresh_token: str) -> Iterator[Call]:
    """Yield the token request once for each way of authenticating the client, the standard's first."""
    form = {"grant_type": "client_credentials", **settings.parameters}
    if refresh_token:
        form |= {"grant_type": "refresh_token", "refresh_token": refresh_token}

    def make(more: dict[str, str], basic: str = "") -> Call:
        headers = {"Accept": "application/json", "Content-Type": "application/x-www-form-urlencoded"}
        if basic:
            headers["Authorization"] = f"Basic {b64encode(basic.encode()).decode()}"
        return Call("POST", url, headers, urlencode(form | more).encode(), REQUEST_SECONDS, MAX_ANSWER_BYTES)

    client, secret, way = settings.client_id, settings.client_secret, settings.client_auth
    if not secret and way != "basic":
        yield make({"client_id": client})
        return
    escaped, plain = f"{quote_plus(client)}:{quote_plus(secret)}", f"{client}:{secret}"
    if way != "body":
        yield make({}, escaped)
    if way != "basic":
        yield make({"client_id": client, "client_secret": secret})
    # The standard escapes both inside Basic, and many servers do not undo that.
    if way != "body" and plain != escaped:
        yield make({}, plain)
