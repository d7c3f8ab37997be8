"""An OAuth 2 provider on loopback, made with oauthlib, and a web service that wants its tokens."""

import threading
from base64 import b64decode
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import unquote_plus

from oauthlib.oauth2 import RequestValidator, Server

from tests.support.web import serve_pages

CLIENT, SECRET, FIRST_TOKEN = "towpath", "hush+hush/=", "first-refresh-token"


class Provider(RequestValidator):
    """Each refresh token works once. Using it again revokes them all, as strict providers do."""

    def __init__(self):
        self.ways = {"basic", "body"}
        self.refresh_tokens, self.access_tokens, self.issued = {FIRST_TOKEN}, set(), []
        self.before_answer = lambda: None
        self.answer = lambda query: [{"id": 1}]
        self.server, self.lock = Server(self), threading.Lock()

    def authenticate_client(self, request):
        sent = b64decode(request.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        pair = tuple(sent.split(":"))
        given = {
            "basic": tuple(map(unquote_plus, pair)),
            "unescaped": pair,
            "body": (request.client_id, request.client_secret),
        }
        request.client = SimpleNamespace(client_id=CLIENT)
        return any(given[way] == (CLIENT, SECRET) for way in self.ways)

    def validate_refresh_token(self, refresh_token, *rest):
        if refresh_token not in self.refresh_tokens:
            self.refresh_tokens.clear()
        return bool(self.refresh_tokens)

    def validate_grant_type(self, *arguments):
        return True

    def validate_scopes(self, client_id, scopes, *rest):
        return set(scopes) <= {"read", "write"}

    def get_default_scopes(self, *arguments):
        return ["read", "write"]

    get_original_scopes = get_default_scopes

    def save_bearer_token(self, token, request):
        self.issued.append(token)
        self.access_tokens.add(token["access_token"])
        if "refresh_token" in token:
            self.refresh_tokens = {token["refresh_token"]}

    def issue(self, query):
        sent = self.login.current
        with self.lock:
            headers, body, status = self.server.create_token_response(
                "https://provider/token", "POST", sent.text, dict(sent.headers)
            )
        self.before_answer()
        return body, status, headers

    def serve(self, query):
        token = self.api.current.headers.get("Authorization", "").removeprefix("Bearer ")
        return self.answer(query) if token in self.access_tokens else ("", 401, {})


@contextmanager
def serve_oauth():
    provider = Provider()
    with serve_pages() as provider.login, serve_pages() as provider.api:
        provider.login.answer, provider.api.answer = provider.issue, provider.serve
        provider.parts = {"token_url": provider.login.url, "client_id": CLIENT, "client_secret": SECRET}
        provider.rotating = provider.parts | {"refresh_token": FIRST_TOKEN}
        yield provider
