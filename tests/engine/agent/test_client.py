"""The agent's HTTP client, against a stand-in for the portal on loopback."""

import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from apps.core.errors import Invalid
from apps.engine.worker import wire
from apps.engine.worker.wire import Code, Failure
from apps.ops.agent.client import (
    Client,
    Misdirected,
    Unreachable,
    choose_backoff,
    load_authorities,
    parse_portal_url,
    persist,
)
from tests.support.certificates import make_certificates


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.seen.append((self.path, self.headers["Authorization"]))
        status, body = self.server.replies.pop(0) if self.server.replies else (200, b"{}")
        self.send_response(status)
        self.send_header("Location", "/moved")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_CONNECT(self):
        self.server.seen.append((self.path, self.headers["Authorization"]))
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as portal:
            self.send_response(200)
            self.end_headers()
            threading.Thread(target=pass_on, args=(self.connection, portal), daemon=True).start()
            pass_on(portal, self.connection)

    def log_message(self, *arguments):
        pass


def pass_on(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)


@contextmanager
def serve(*replies, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.seen, server.replies = [], list(replies)
        server.url = f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in "http_proxy", "https_proxy", "all_proxy", "no_proxy":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def secure(tmp_path):
    make_certificates(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with serve(tls=context) as server:
        server.ca_file = tmp_path / "ca.pem"
        yield server


def poll(url, ca_file=None):
    return Client(parse_portal_url(url), "tpa_x", load_authorities(ca_file)).post(wire.POLL, b"{}")


@pytest.mark.parametrize("host", ["portal.test", "10.0.0.1", "127.0.0.1.portal.test", "localhost.test"])
def test_plain_http_is_only_for_loopback(host):
    assert parse_portal_url(f"https://{host}/") == f"https://{host}/agent/v1/"
    with pytest.raises(Invalid, match="only for loopback"):
        parse_portal_url(f"http://{host}")


@pytest.mark.parametrize(
    "url", ["portal.test", "https://", "https://a:b@portal.test", "https://portal.test:x"]
)
def test_a_mistyped_url_is_refused(url):
    with pytest.raises(Invalid, match="must look like"):
        parse_portal_url(url)


def test_the_token_goes_only_to_a_portal_that_proves_its_name(secure):
    for url, ca_file in (secure.url, None), (secure.url.replace("127.0.0.1", "localhost"), secure.ca_file):
        with pytest.raises(Misdirected, match="certificate"):
            poll(url, ca_file)
    assert secure.seen == []

    assert poll(secure.url, secure.ca_file) == b"{}"
    assert secure.seen == [("/agent/v1/poll", "Bearer tpa_x")]


def test_a_proxy_tunnels_https_and_never_sees_the_token(secure, monkeypatch):
    with serve() as proxy, serve() as plain:
        for name in "HTTPS_PROXY", "HTTP_PROXY":
            monkeypatch.setenv(name, proxy.url)

        assert poll(secure.url, secure.ca_file) == poll(plain.url) == b"{}"

    assert proxy.seen == [(f"127.0.0.1:{secure.server_port}", None)]


def test_a_redirect_is_not_followed():
    with serve((307, b"")) as server, pytest.raises(Misdirected, match="follows no redirect"):
        poll(server.url)

    assert len(server.seen) == 1


def test_https_to_a_plain_port_says_so():
    with serve() as server, pytest.raises(Misdirected, match="does not speak HTTPS"):
        poll(server.url.replace("http", "https"))


def test_a_call_is_repeated_while_the_portal_fails_but_not_once_it_refuses():
    busy, lost = (wire.encode(Failure, Failure(code, "No.")) for code in (Code.UNAVAILABLE, Code.CLAIM_LOST))
    with serve((502, b"<html>"), (503, busy), (410, lost)) as server, pytest.raises(Failure) as refused:
        persist(lambda: poll(server.url), seconds=60)

    assert (refused.value.code, len(server.seen)) == (Code.CLAIM_LOST, 3)


def test_repeating_ends_when_the_time_is_up():
    with serve(*[(500, b"")] * 9) as server, pytest.raises(Unreachable, match="status 500"):
        persist(lambda: poll(server.url), seconds=0)

    assert len(server.seen) == 2


def test_the_wait_grows_to_a_limit_and_heeds_the_portal():
    first, second, late = (choose_backoff(failures, Unreachable("")) for failures in (1, 2, 10**6))

    assert first == 0 < second <= 0.25 < 2.5 <= late <= 5
    assert choose_backoff(1, Unreachable("", retry_after=30)) == 30
