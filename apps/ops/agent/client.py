"""The agent's end of the wire: verified HTTPS to one portal, and repeating the calls that get no reply."""

import ipaddress
import random
import ssl
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

import httpx

from apps.core.errors import Invalid
from apps.engine.tls import make_tls_context
from apps.engine.worker import wire
from apps.engine.worker.portal import PortalUnreachable
from apps.engine.worker.wire import Code, Failure

CONNECT_SECONDS = 5
REPLY_SECONDS = 30
# Short, since a lease runs while a step cannot reach the portal, and work waits while the agent cannot.
MAX_BACKOFF_SECONDS = 5.0

T = TypeVar("T")


class Unreachable(PortalUnreachable):
    """The portal did not answer, or could not do the call for now. It may have acted on it all the same."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class Misdirected(Unreachable):
    """What answers is not the portal, or cannot prove it. Unless it once was, a setting is wrong."""


def parse_portal_url(text: str) -> httpx.URL:
    """Return the address under which the agents' API lies. No error quotes the text, which may be a token."""
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    has_extras = url.userinfo or url.query or url.fragment or not 0 <= (url.port or 0) < 65536
    if url.scheme not in ("http", "https") or not url.host or has_extras:
        raise Invalid("--url must look like https://etl.example.com.")
    if url.scheme == "http" and not _is_loopback(url.host):
        raise Invalid(
            "Plain HTTP would expose the token and the passwords, so it is only for loopback. Use https."
        )
    return url.copy_with(path=url.path.rstrip("/") + wire.ROOT)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def load_authorities(ca_file: Path | None) -> ssl.SSLContext:
    """Trust the certificates in the file, or else the system's."""
    context = make_tls_context(None) if ca_file is None else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_file:
        try:
            context.load_verify_locations(ca_file)
        except OSError as error:
            cause = (
                "it holds no certificate in PEM form" if isinstance(error, ssl.SSLError) else error.strerror
            )
            raise Invalid(f"Cannot use {ca_file}: {cause}.") from None
    return context


def choose_backoff(failures: int, error: Unreachable) -> float:
    """Return the seconds to wait. The first repeat is at once, as a kept connection may just have closed."""
    seconds = min(0.25 * 2 ** min(failures - 2, 10), MAX_BACKOFF_SECONDS) if failures > 1 else 0
    # At random, so that a portal that comes back is not met by all its agents at once.
    return max(seconds * random.uniform(0.5, 1), min(error.retry_after, 60))


def persist(call: Callable[[], T], *, seconds: float, is_over: Callable[[], bool] = lambda: False) -> T:
    """Repeat a call until the portal answers it, the seconds have passed, or `is_over`."""
    deadline, failures = time.monotonic() + seconds, 0
    while True:
        try:
            return call()
        except Unreachable as error:
            failures += 1
            next_try = time.monotonic() + choose_backoff(failures, error)
            while time.monotonic() < next_try and not is_over():
                time.sleep(0.05)
            if failures > 1 and (time.monotonic() > deadline or is_over()):
                raise


class Client:
    """Each call is tried once, and raises Failure if the portal refuses it, or else Unreachable."""

    def __init__(self, url: httpx.URL, token: str, authorities: ssl.SSLContext) -> None:
        self.url, self._token, self._authorities = url, token, authorities
        self._http = self._open()

    def _open(self) -> httpx.Client:
        headers = {
            "Authorization": f"Bearer {self._token}",
            "Content-Type": "application/json",
            "User-Agent": f"towpath-agent/{wire.get_version()}",
        }
        try:
            # A proxy could read plain HTTP, so only HTTPS goes through one.
            return httpx.Client(
                base_url=self.url,
                headers=headers,
                verify=self._authorities,
                trust_env=self.url.scheme == "https",
            )
        except (ValueError, ImportError, httpx.InvalidURL):
            raise Invalid("HTTPS_PROXY and ALL_PROXY must look like http://proxy.example.com:3128.") from None

    def reconnect(self) -> None:
        """Let go of the connections, which a forked process must not share. Its parent's stay open."""
        self._http.close()
        self._http = self._open()

    def post(self, path: str, body: bytes, *, seconds: float = REPLY_SECONDS) -> bytes:
        with self._exchange(path, body, seconds) as response:
            return response.read()

    def download(self, path: str, body: bytes, *, seconds: float = REPLY_SECONDS) -> IO[bytes]:
        """Return the reply in a temporary file, which the caller closes."""
        file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            with self._exchange(path, body, seconds) as response:
                file.writelines(response.iter_bytes())
        except BaseException:
            file.close()
            raise
        file.seek(0)
        return file

    @contextmanager
    def _exchange(self, path: str, body: bytes, seconds: float) -> Iterator[httpx.Response]:
        if len(body) > wire.MAX_BODY_BYTES:
            raise Failure(Code.TOO_LARGE, f"A message may have {wire.MAX_BODY_BYTES // 2**20} MB at most.")
        timeout = httpx.Timeout(seconds, connect=min(seconds, CONNECT_SECONDS))
        try:
            with self._http.stream("POST", path, content=body, timeout=timeout) as response:
                if response.status_code != 200:
                    raise _read_refusal(response)
                yield response
        except httpx.HTTPError as error:
            raise _explain(error) from None


def _read_refusal(response: httpx.Response) -> Exception:
    status = response.status_code
    try:
        failure: Failure = wire.decode(Failure, response.read())
    except Failure:  # Something in front of the portal answered, or another site did.
        if status == 413:
            return Failure(Code.TOO_LARGE, "A proxy in front of the portal refuses a message of this size.")
        if response.has_redirect_location:
            return Misdirected("it redirects, and an agent follows no redirect. Check --url")
        if status >= 500 or status in (408, 429):
            return Unreachable(f"it answers with status {status}")
        return Misdirected(f"it answers with status {status}. Check --url, and any proxy on the way")
    if failure.code == Code.INSECURE:
        return Misdirected(failure.detail.rstrip("."))
    if failure.may_retry or status >= 500:
        return Unreachable(failure.detail.rstrip("."), failure.retry_after)
    return failure


def _explain(error: httpx.HTTPError) -> Unreachable:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return Misdirected(
            "its certificate is expired, for another name or from an unknown issuer. See --ca-file"
        )
    if "WRONG_VERSION_NUMBER" in str(error) or "record layer failure" in str(error):
        return Misdirected("it does not speak HTTPS at this address. Check --url")
    if isinstance(error, httpx.ProxyError):
        return Unreachable(f"the proxy answers {error}")
    if isinstance(error, httpx.TimeoutException):
        return Unreachable("it does not answer in time")
    return Unreachable(str(error).rpartition("] ")[2].rstrip(".") or "the connection broke")
