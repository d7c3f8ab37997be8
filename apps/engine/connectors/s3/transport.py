"""Sends botocore's requests, to checked addresses only and over TLS that Towpath verifies."""

import io
import ssl
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import urllib3
from botocore.awsrequest import AWSResponse
from botocore.exceptions import HTTPClientError
from urllib3.connection import HTTPConnection

from apps.engine.connectors.files.remote import ANSWER_SECONDS, RemoteStore
from apps.engine.errors import StepError
from apps.engine.tls import make_tls_context

# Objects are read in smaller pieces than this.
MAX_ANSWER_BYTES = 64 * 1024 * 1024
# Reading the system's authorities takes longer than most steps' requests.
_make_tls_context = lru_cache(maxsize=32)(make_tls_context)


class Transport:
    """A handler for botocore's `before-send` event, which takes the place of its own HTTP client."""

    def __init__(self, store: RemoteStore, *, secure: bool) -> None:
        endpoint, addresses = store.endpoint, store.find_addresses()
        tls = _make_tls_context(endpoint.options.get("ca_certificate")) if secure else None

        class Connection(HTTPConnection):
            # The Host header leaves this port out, as the signature does.
            default_port = 443 if secure else 80  # type: ignore[misc]

            def connect(self) -> None:
                self.sock = store.dial(addresses)
                if tls:
                    self.sock = tls.wrap_socket(
                        self.sock, server_hostname=endpoint.host, do_handshake_on_connect=False
                    )
                    store.watch(self.sock)
                    _shake_hands(self.sock, endpoint.name)
                self.sock.settimeout(ANSWER_SECONDS)

        class Pool(urllib3.HTTPConnectionPool):
            ConnectionCls = Connection

        self._pool = Pool(endpoint.host, store.port, timeout=ANSWER_SECONDS, retries=False)

    def send(self, request: Any, **event: Any) -> AWSResponse:
        url = urlsplit(request.url)
        headers = {name: value for name, value in request.headers.items() if name.lower() != "expect"}
        try:
            answer = self._pool.urlopen(
                request.method,
                f"{url.path}?{url.query}" if url.query else url.path,
                body=request.body,
                headers=headers,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
            content = answer.read(MAX_ANSWER_BYTES)
            if answer.read(1):
                answer.close()
                raise StepError("server_error", "The server sent far more than it was asked for. Check it.")
            answer.release_conn()
        except urllib3.exceptions.HTTPError as error:
            raise HTTPClientError(error=error) from None  # botocore tries again after this one.
        body = urllib3.HTTPResponse(io.BytesIO(content), preload_content=False)
        return AWSResponse(request.url, answer.status, answer.headers, body)

    def close(self) -> None:
        self._pool.close()


def _shake_hands(line: ssl.SSLSocket, connection: str) -> None:
    try:
        line.do_handshake()
    except ssl.SSLEOFError:
        raise  # The connection was cut, which says nothing about the certificate.
    except ssl.SSLError:
        raise StepError(
            "tls_failed",
            f"Connection {connection} could not verify the server. Give it the CA certificate, or add "
            "?secure=false to its URL if the server has no TLS.",
        ) from None
