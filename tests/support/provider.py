"""A small OpenID Connect provider on loopback. It vouches for whoever `claims` describes."""

import base64
import hashlib
import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx
import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

CLIENT, SECRET = "towpath", "the client's secret"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        provider, url = self.server, urlsplit(self.path)
        if url.path == "/authorization":
            query, code = dict(parse_qsl(url.query)), secrets.token_hex()
            provider.challenges[code] = query["code_challenge"]
            back = f"{query['redirect_uri']}?{urlencode({'code': code, 'state': query['state']})}"
            self.answer({}, 302, Location=back)
        elif url.path == "/userinfo":
            self.answer(provider.claims)
        else:
            places = {
                f"{one}_endpoint": f"{provider.url}/{one}" for one in ("authorization", "token", "userinfo")
            }
            self.answer({"issuer": provider.url, "jwks_uri": f"{provider.url}/keys", **places})

    def do_POST(self):
        provider = self.server
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
        if (form["client_secret"], proof.decode().rstrip("=")) != (
            SECRET,
            provider.challenges.pop(form["code"]),
        ):
            return self.answer({"error": "invalid_grant"}, 400)
        now = int(time.time())
        claims = {"iss": provider.url, "aud": CLIENT, "iat": now, "exp": now + 60, **provider.claims}
        return self.answer({"access_token": "granted", "id_token": jwt.encode(claims, provider.key, "RS256")})

    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


class Provider(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key = rsa.generate_private_key(65537, 2048)
        self.claims, self.challenges = {}, {}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def sign_in(self, client, form=None, **claims):
        self.claims = claims
        there = client.post("/sign-in/sso/start/", form).url
        return client.get(httpx.get(there, trust_env=False).headers["Location"], follow=True)
