"""Sends botocore's requests, to checked addresses only and over TLS that Towpath verifies."""

import io
import ssl
from typing import Any
from urllib.parse import urlsplit

import urllib3
from botocore.awsrequest import AWSResponse
from botocore.exceptions import HTTPClientError
from urllib3.connection import HTTPConnection

from apps.engine.connectors.files.remote import RESPONSE_SECONDS, RemoteStore
from apps.engine.errors import StepError
from apps.engine.tls import get_shared_tls_context

# Objects are read in smaller chunks than this.
MAX_RESPONSE_BYTES = 64 * 1024 * 1024


class Transport:
    """A handler for botocore's `before-send` event, which replaces botocore's own HTTP client."""

    def __init__(self, store: RemoteStore, *, secure: bool) -> None:
        endpoint, addresses = store.endpoint, store.find_addresses()
        tls = get_shared_tls_context(endpoint.options.get("ca_certificate")) if secure else None

        class Connection(HTTPConnection):
            # The Host header leaves this port out, as the signature does.
            default_port = 443 if secure else 80  # type: ignore[misc]

            def connect(self) -> None:
                self.sock = store.open_socket(addresses)
                if tls:
                    self.sock = tls.wrap_socket(
                        self.sock, server_hostname=endpoint.host, do_handshake_on_connect=False
                    )
                    store.track_socket(self.sock)
                    _handshake(self.sock, endpoint.name)
                self.sock.settimeout(RESPONSE_SECONDS)

        class Pool(urllib3.HTTPConnectionPool):
            ConnectionCls = Connection

        self._pool = Pool(endpoint.host, store.port, timeout=RESPONSE_SECONDS, retries=False)

    def send(self, request: Any, **event: Any) -> AWSResponse:
        url = urlsplit(request.url)
        headers = {name: value for name, value in request.headers.items() if name.lower() != "expect"}
        try:
            response = self._pool.urlopen(
                request.method,
                f"{url.path}?{url.query}" if url.query else url.path,
                body=request.body,
                headers=headers,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
            content = response.read(MAX_RESPONSE_BYTES)
            if response.read(1):
                response.close()
                raise StepError("server_error", "The server sent far more than it was asked for. Check it.")
            response.release_conn()
        except urllib3.exceptions.HTTPError as error:
            raise HTTPClientError(error=error) from None  # botocore retries this error.
        body = urllib3.HTTPResponse(io.BytesIO(content), preload_content=False)
        return AWSResponse(request.url, response.status, response.headers, body)

    def close(self) -> None:
        self._pool.close()


def _handshake(sock: ssl.SSLSocket, connection: str) -> None:
    try:
        sock.do_handshake()
    except ssl.SSLEOFError:
        raise  # The connection dropped, which says nothing about the certificate.
    except ssl.SSLError:
        raise StepError(
            "tls_failed",
            f"Connection {connection} could not verify the server. Give it the CA certificate, or add "
            "?secure=false to its URL if the server has no TLS.",
        ) from None
