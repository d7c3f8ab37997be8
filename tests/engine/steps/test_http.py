"""Every call here goes to a server that the test itself started."""

import gzip
import json
import socket
import ssl
import subprocess
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from apps.engine.connectors import check_connection
from apps.engine.definition.http import HttpSpec
from apps.engine.endpoints import Access, parse_url
from apps.engine.errors import StepError, Stopped
from apps.engine.steps import http
from apps.engine.webclient import exchange
from tests.support.waiting import wait_for

LOCAL = Access(networks=("127.0.0.1/32",))


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self)
        status, headers, body = self.server.reply
        self.send_response(status)
        for pair in headers.items():
            self.send_header(*pair)
        self.end_headers()
        while body is None and not self.server.closing.wait(0.02):
            self.wfile.write(b".")
        self.wfile.write(body or b"")

    do_GET = do_POST = do_HEAD = answer


@pytest.fixture
def serve():
    servers = []

    def start(body=b"", status=200, headers=None, tls=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.reply, server.seen, server.closing = (status, headers or {}, body), [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.closing.set()
        server.shutdown()
        server.server_close()


@pytest.fixture
def call(steps):
    return lambda access=LOCAL, **spec: steps.do(http, HttpSpec.model_validate(spec), access=access)


def connect(steps, server, user, rest="/v1", access=LOCAL):
    endpoint = parse_url("api", server.url.replace("//", f"//{user}@") + rest)
    assert parse_url("api", endpoint.display_url) == replace(endpoint, secrets={})
    steps.endpoints["api"] = replace(endpoint, access=access)


def test_a_call_sends_text_as_text_and_gives_exact_json(serve, call, monkeypatch):
    server, proxy = serve(b'{"id": 9007199254740993, "a": 1.5, "b": 0.10000000000000000001}'), serve()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    outputs = call(url=f"{server.url}/x?k=1", query={"q": "a&b=c d"}, json={"n": [1]}, headers={"X-A": "é"})
    assert outputs == {
        "status": 200,
        "json": {"id": 9007199254740993, "a": 1.5, "b": "0.10000000000000000001"},
    }
    [seen] = server.seen
    assert (seen.command, seen.path, json.loads(seen.body)) == ("POST", "/x?k=1&q=a%26b%3Dc%20d", {"n": [1]})
    assert not proxy.seen
    with pytest.raises(StepError, match="line break"):
        call(url=server.url, headers={"X-A": "a\r\nX-B: b"})


def test_only_expected_statuses_succeed(steps, serve, call):
    server = serve(b"no such order", 404)
    with pytest.raises(StepError, match="404 Not Found"):
        call(url=server.url)
    assert "no such order" in steps.log
    assert call(url=server.url, expect=404) == {"status": 404, "text": "no such order"}


@pytest.mark.parametrize(
    ("user", "rest", "header", "value"),
    [
        ("ann:hunter22", "/v1", "Authorization", "Basic YW5uOmh1bnRlcjIy"),
        (":hunter22", "/v1/", "Authorization", "Bearer hunter22"),
        (":hunter22", "/v1?header=X-Key", "X-Key", "hunter22"),
    ],
)
def test_credentials_go_to_their_own_server_only(steps, serve, call, user, rest, header, value):
    other = serve(value.encode())
    home = serve(status=307, headers={"Location": other.url})
    connect(steps, home, user, rest)
    outputs = call(connection="api", path="/orders", headers={"X-Own": "key"})
    assert (home.seen[0].path, home.seen[0].headers[header]) == ("/v1/orders", value)
    assert not {header, "X-Own"} & set(other.seen[0].headers)
    assert outputs["text"].endswith("***")
    with pytest.raises(StepError, match="stay under"):
        call(connection="api", path="%2e%2e/admin")
    assert "200 OK" in check_connection(steps.endpoints["api"])


def test_the_guard_judges_the_url_and_every_redirect(steps, serve, call):
    private = serve()
    with pytest.raises(StepError, match="private address"):
        call(Access(), url=private.url)
    with pytest.raises(StepError, match="own broker"):
        call(replace(LOCAL, portal_urls=(private.url.replace("http", "redis"),)), url=private.url)
    home = serve(status=302, headers={"Location": private.url})
    connect(steps, home, "ann", access=Access(trusted=True))
    with pytest.raises(StepError, match="private address"):
        call(connection="api")
    assert (len(home.seen), private.seen) == (1, [])


def test_a_redirect_neither_loops_nor_turns_a_post_into_a_success(serve, call):
    server = serve(status=301, headers={"Location": "/again"})
    with pytest.raises(StepError, match="URL that it redirects to"):
        call(url=server.url, body="x")
    with pytest.raises(StepError, match="more than 10"):
        call(url=server.url)


def test_a_name_is_looked_up_once_and_its_certificate_checked(serve, call, tmp_path, monkeypatch):
    pem = tmp_path / "both.pem"
    options = [
        "req",
        "-x509",
        "-newkey",
        "ed25519",
        "-nodes",
        "-subj",
        "/CN=a",
        "-addext",
        "subjectAltName=DNS:api.test",
    ]
    subprocess.run(["openssl", *options, "-keyout", pem, "-out", pem], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    server, asked, look_up = serve(b"hello", tls=tls), [], socket.getaddrinfo

    def fake_dns(host, *rest, **options):
        asked.append(host)
        return look_up("127.0.0.1", *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", fake_dns)
    monkeypatch.setattr(exchange, "get_shared_tls_context", lambda _: ssl.create_default_context(cafile=pem))
    assert call(url=f"https://api.test:{server.server_port}")["text"] == "hello"
    assert asked == ["api.test"]
    assert server.seen[0].headers["Host"] == f"api.test:{server.server_port}"
    with pytest.raises(StepError, match="certificate"):
        call(url=f"https://other.test:{server.server_port}")


def test_sizes_are_limited_after_unpacking(serve, call):
    packed = {"Content-Encoding": "gzip"}
    assert call(url=serve(gzip.compress(b"[1]"), headers=packed).url)["json"] == [1]
    assert call(url=serve(b"x" * 70_000).url) == {"status": 200}
    large = bytes(exchange.MAX_BYTES + 1)
    for server in (serve(large), serve(gzip.compress(large), headers=packed)):
        with pytest.raises(StepError, match="is over"):
            call(url=server.url)
    with pytest.raises(StepError, match="may carry"):
        call(url=server.url, body=large.decode())


def test_an_endless_answer_ends_with_the_time_limit_or_stop(steps, serve, call, background):
    server = serve(None)
    with pytest.raises(StepError, match=r"within 0\.2 seconds"):
        call(url=server.url, wait_seconds=0.2)
    server = serve(None)
    running = background(call, url=server.url)
    wait_for(lambda: server.seen)
    steps.job.monitor.stop()
    with pytest.raises(Stopped):
        running.result(5)
