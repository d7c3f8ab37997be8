"""One request and its response, sent to an address that the guard allows."""

import asyncio
import io
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta

import httpx

from apps.engine import guard
from apps.engine.compression import BadGzip, GunzipReader
from apps.engine.endpoints import Access, Endpoint
from apps.engine.errors import StepError, Stopped
from apps.engine.monitor import Monitor
from apps.engine.tls import get_shared_tls_context

MAX_BYTES = 16 * 1024 * 1024
CONNECT_SECONDS = 10.0
POLL_SECONDS = 0.05
DEFAULT_HEADERS = {"User-Agent": "Towpath", "Accept": "*/*", "Accept-Encoding": "gzip"}


@dataclass(frozen=True)
class Call:
    method: str
    url: httpx.URL
    headers: Mapping[str, str] = field(default_factory=dict)
    content: bytes = b""
    seconds: float = 60
    max_bytes: int = MAX_BYTES  # of the response, once decompressed
    follow_redirects: bool = True
    spent: float = 0  # the seconds that earlier redirects took


def send_once(call: Call, access: Access, monitor: Monitor, authority: str | None = None) -> httpx.Response:
    """Return the response, read whole. `authority` is a CA certificate. Raises StepError or Stopped."""
    monitor.check()
    abandoned = threading.Event()

    async def watch() -> httpx.Response:
        loop = asyncio.get_running_loop()
        task, started = loop.create_task(_send(call, access, authority)), loop.time()
        while not (await asyncio.wait([task], timeout=POLL_SECONDS))[0]:
            if monitor.stopped.is_set() or abandoned.is_set():
                raise Stopped
            if loop.time() - started > call.seconds - call.spent:
                message = f"{call.url.host} did not finish answering within {call.seconds:g} seconds."
                raise StepError("http_timeout", f"{message} It may still have acted on the request.")
        response = task.result()
        response.elapsed = timedelta(seconds=loop.time() - started)
        return response

    # Only an async call can be ended at any point. Its loop gets a thread, as the caller may run one too.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(asyncio.run, watch()).result()
        except httpx.HTTPError as error:
            raise _explain(error, call.url) from None
        finally:
            abandoned.set()


async def _send(call: Call, access: Access, authority: str | None) -> httpx.Response:
    url, host = call.url, call.url.raw_host.decode()
    headers = httpx.Headers(DEFAULT_HEADERS, encoding="utf-8")
    for name, value in call.headers.items():
        if not value.isprintable():
            raise StepError("bad_header", f"The header {name} holds a line break or a control character.")
        headers[name] = value.strip()
    request = httpx.Request(call.method, url, headers=headers, content=call.content)
    request.extensions = {"sni_hostname": host, "timeout": {"connect": CONNECT_SECONDS}}
    addresses = await _resolve(Endpoint("", url.scheme, host, url.port, access=access))
    async with httpx.AsyncHTTPTransport(
        verify=get_shared_tls_context(authority), trust_env=False
    ) as transport:
        while True:
            # The address that the guard passed is used. The Host header and certificate keep the name.
            request.url = url.copy_with(host=addresses.pop(0))
            try:
                response = await transport.handle_async_request(request)
                break
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if not addresses:
                    raise
        content = await _read(response, call)
    response.headers.pop("Content-Encoding", None)
    return httpx.Response(response.status_code, headers=response.headers, content=content)


def _explain(error: httpx.HTTPError, url: httpx.URL) -> StepError:
    # A URL's path and query may hold a key, so messages name only the host.
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        message = f"The certificate of {url.host} is expired, for another name or from an unknown issuer."
        return StepError("bad_certificate", message)
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        message = f"No connection could be made to {url.host}. Check the URL, and that the server is up."
        return StepError("connection_failed", message, transient=True)
    message = f"The exchange with {url.host} broke off ({type(error).__name__})."
    return StepError("http_failed", f"{message} It may still have acted on the request.")


def get_origin(url: httpx.URL) -> tuple[str, bytes, int | None]:
    return url.scheme, url.raw_host, url.port


def refuse_url() -> StepError:
    message = "The URL must look like https://host/path. Credentials belong in a connection."
    return StepError("bad_url", message)


def check_url(url: httpx.URL) -> httpx.URL:
    bad_port = url.port is not None and not 0 < url.port < 65536
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or bad_port:
        raise refuse_url()
    return url


async def _resolve(endpoint: Endpoint) -> list[str]:
    # A look-up cannot be cancelled, so nothing waits for this thread.
    thread = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(thread.submit(guard.resolve_server, endpoint))
    finally:
        thread.shutdown(wait=False)


async def _read(response: httpx.Response, call: Call) -> bytes:
    def check_size(size: int) -> None:
        if size > call.max_bytes:
            message = f"The answer of {call.url.host} is over {call.max_bytes:,} bytes. Ask for less."
            raise StepError("response_too_large", message)

    raw = bytearray()
    async for chunk in response.aiter_raw():
        raw += chunk
        check_size(len(raw))
    if not raw or response.headers.get("Content-Encoding", "").lower() in ("", "identity"):
        return bytes(raw)
    try:
        # httpx would decompress a whole chunk at once, however large it became.
        return GunzipReader(io.BytesIO(raw), check_size).readall()
    except BadGzip:
        raise StepError("http_failed", f"The answer of {call.url.host} is packed, but not as gzip.") from None
