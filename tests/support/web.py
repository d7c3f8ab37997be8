"""A web service on loopback whose answers a test decides, and certificates for servers."""

import json
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        query = dict(parse_qsl(urlsplit(self.path).query))
        self.server.asked.append(query)
        self.server.local.request = self
        self.text = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.requests.append(self)
        answer = self.server.answer(query)
        body, status, headers = answer if isinstance(answer, tuple) else (answer, 200, {})
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(content))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_POST = do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    local = threading.local()

    @property
    def current(self):
        """The request being answered, with its `command`, `path`, `headers` and `text`."""
        return self.local.request


@contextmanager
def serve_pages(tls=None):
    """Set `answer` to a function from the query to a body, or to a body, a status and headers."""
    with Server(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.asked, server.url = [], f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}/v1"
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def make_certificate(stem):
    """The files of a certificate for 127.0.0.1 that is self-signed, and of its key."""
    certificate, key = stem.with_suffix(".crt"), stem.with_suffix(".key")
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=test"
    command = ["openssl", "req", *options.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return certificate, key
