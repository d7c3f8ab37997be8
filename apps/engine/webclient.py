"""Sends all HTTP requests. It uses no proxies, .netrc or cookies, and asks the guard at every hop."""

import asyncio
import io
import threading
from base64 import b64encode
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

import httpx

from apps.engine import guard
from apps.engine.compression import BadGzip, GunzipReader
from apps.engine.endpoints import Access, Endpoint, scrub
from apps.engine.errors import StepError, Stopped
from apps.engine.monitor import Monitor
from apps.engine.tls import get_shared_tls_context

MAX_BYTES = 16 * 1024 * 1024
MAX_REDIRECTS = 10
CONNECT_SECONDS = 10.0
POLL_SECONDS = 0.05
OWN_HEADERS = {"User-Agent": "Towpath", "Accept": "*/*", "Accept-Encoding": "gzip"}


@dataclass(frozen=True)
class Call:
    method: str
    url: httpx.URL
    headers: Mapping[str, str] = field(default_factory=dict)
    content: bytes = b""
    seconds: float = 60
    max_bytes: int = MAX_BYTES  # of the response, once decompressed
    follow_redirects: bool = True


@dataclass(frozen=True)
class WebClient:
    """Sends requests. The credentials and trust of `connection` apply only to its scheme, host and port."""

    access: Access
    monitor: Monitor
    connection: Endpoint | None = None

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
            return _check_url(httpx.URL(address))
        except (httpx.InvalidURL, UnicodeError):
            raise _refuse_url() from None

    def mask(self, text: str) -> str:
        """Hide the credentials, which a server may echo."""
        if not self.connection:
            return text
        sent = {name: value.removeprefix("Basic ") for name, value in self._make_credentials().items()}
        return scrub(text, [self.connection, replace(self.connection, secrets=sent)])

    def send(self, call: Call) -> httpx.Response:
        """Follow redirects and return the last response, read whole. Raises StepError or Stopped."""
        self.monitor.check()
        if len(call.content) > MAX_BYTES:
            raise StepError("request_too_large", f"A request may carry {MAX_BYTES // 2**20} MB at most.")
        abandoned = threading.Event()
        # Only an async call can be ended at any point. Its loop gets a thread, as the caller may run one too.
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(asyncio.run, self._watch(call, abandoned)).result()
            finally:
                abandoned.set()

    async def _watch(self, call: Call, abandoned: threading.Event) -> httpx.Response:
        loop = asyncio.get_running_loop()
        task, deadline = loop.create_task(self._follow(call)), loop.time() + call.seconds
        while not (await asyncio.wait([task], timeout=POLL_SECONDS))[0]:
            if self.monitor.stopped.is_set() or abandoned.is_set():
                raise Stopped
            if loop.time() > deadline:
                message = f"{call.url.host} did not finish answering within {call.seconds:g} seconds."
                raise StepError("http_timeout", f"{message} It may still have acted on the request.")
        return task.result()

    async def _follow(self, call: Call) -> httpx.Response:
        first = call.url
        for _ in range(MAX_REDIRECTS + 1):
            try:
                response = await self._exchange(call)
            except httpx.HTTPError as error:
                raise self._explain(error, call.url) from None
            # After these two a client may only repeat a POST as a GET, which would pass for its success.
            unsure = response.status_code in (301, 302) and call.method not in ("GET", "HEAD")
            if not (call.follow_redirects and response.has_redirect_location) or unsure:
                return response
            try:
                url = _check_url(call.url.join(response.headers["Location"]))
            except (httpx.InvalidURL, ValueError, StepError):
                message = f"{call.url.host} redirects to something that is not a plain http or https URL."
                raise StepError("bad_redirect", message) from None
            if (call.url.scheme, url.scheme) == ("https", "http"):
                raise StepError("bad_redirect", f"{call.url.host} redirects from https to unencrypted http.")
            if response.status_code == 303 and call.method != "HEAD":
                call = replace(call, method="GET", content=b"")
            if _origin(url) != _origin(first):
                # Any header may be a key.
                kept = {name: value for name, value in call.headers.items() if name.lower() == "content-type"}
                call = replace(call, headers=kept)
            call = replace(call, url=url)
        raise StepError("bad_redirect", f"{first.host} redirects more than {MAX_REDIRECTS} times.")

    async def _exchange(self, call: Call) -> httpx.Response:
        url, host = call.url, call.url.raw_host.decode()
        is_own_origin = self.connection is not None and _origin(url) == _origin(self.locate(""))
        access = self.access if is_own_origin else replace(self.access, trusted=False)
        headers = httpx.Headers(OWN_HEADERS, encoding="utf-8")
        for name, value in (
            *call.headers.items(),
            *(self._make_credentials().items() if is_own_origin else ()),
        ):
            if not value.isprintable():
                raise StepError("bad_header", f"The header {name} holds a line break or a control character.")
            headers[name] = value.strip()
        request = httpx.Request(call.method, url, headers=headers, content=call.content)
        request.extensions = {"sni_hostname": host, "timeout": {"connect": CONNECT_SECONDS}}
        addresses = await _resolve(Endpoint("", url.scheme, host, url.port, access=access))
        authority = (
            self.connection.options.get("ca_certificate") if self.connection and is_own_origin else None
        )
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

    def _make_credentials(self) -> dict[str, str]:
        assert self.connection
        user, password = self.connection.username, self.connection.secrets.get("password", "")
        if header := self.connection.options.get("header"):
            return {header: password}
        if user:
            return {"Authorization": f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"}
        return {"Authorization": f"Bearer {password}"} if password else {}

    def _explain(self, error: httpx.HTTPError, url: httpx.URL) -> StepError:
        # A URL's path and query may hold a key, so messages name only the host.
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            message = f"The certificate of {url.host} is expired, for another name or from an unknown issuer."
            return StepError("bad_certificate", message)
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            message = f"No connection could be made to {url.host}. Check the URL, and that the server is up."
            return StepError("connection_failed", message, transient=True)
        message = f"The exchange with {url.host} broke off ({type(error).__name__})."
        return StepError("http_failed", f"{message} It may still have acted on the request.")


def _origin(url: httpx.URL) -> tuple[str, bytes, int | None]:
    return url.scheme, url.raw_host, url.port


def _refuse_url() -> StepError:
    message = "The URL must look like https://host/path. Credentials belong in a connection."
    return StepError("bad_url", message)


def _check_url(url: httpx.URL) -> httpx.URL:
    bad_port = url.port is not None and not 0 < url.port < 65536
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or bad_port:
        raise _refuse_url()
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
