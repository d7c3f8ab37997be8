"""Tunnels through a connection's bastion. Each is a relay process that listens on a loopback address."""

import json
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from hashlib import sha256
from typing import Any

from apps.engine import guard
from apps.engine.catalogue.builtin import SFTP
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.monitor import Closable

LOGIN_SECONDS = 45
SILENT_SECONDS = 30
# A step connects several times, and so does the next table's. Firewalls limit how often one may sign in.
IDLE_SECONDS = 2
POLL_SECONDS = 0.5
# A server that has been quiet for this long is probed, and is given up after as long again.
QUIET_SECONDS = 30
# paramiko can do without `invoke`, which takes a third of the relay's time to start.
RELAY = "import sys; sys.modules['invoke'] = None; from apps.engine.ssh.relay import main; main()"

# The last tunnel of each endpoint. One that has ended stays, to say why.
_shared: dict[bytes, "Tunnel"] = {}
# Tunnels that a step has begun to open, and has not asked for yet.
_ahead: dict[bytes, Future[None]] = {}


def check_installed() -> None:
    replace(SFTP, title="SSH bastions").check_installed()


class Tunnel:
    """Leads from `address` and `port` to an endpoint's server, for the one process that it has admitted."""

    def __init__(self, endpoint: Endpoint, *, seconds: float | None = None) -> None:
        check_installed()
        self._subject = _name_bastion(endpoint)
        # So many addresses that a driver which connects again, after the tunnel has gone, finds no other.
        self.address = str(guard.TUNNELS[1 + secrets.randbelow(guard.TUNNELS.num_addresses - 2)])
        settings = _make_settings(endpoint, self._subject) | {"listen": self.address}
        self.probe: Callable[[], Closable] | None = None  # connects to the server, through this tunnel
        self._owner: dict[str, Any] = {}
        self._status: dict[str, Any] = {}
        self._lock = threading.RLock()
        self._holds, self._used_at = 1, time.monotonic()  # It begins as held by whoever made it.
        self._control, theirs = socket.socketpair()
        needed = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", RELAY],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=needed | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._replies = self._control.makefile("rb")
        self._exchange(settings, seconds or LOGIN_SECONDS)
        if self._status["has_ended"]:
            raise self.find_failure() or AssertionError
        self.port: int = self._status["port"]

    def admit(self, pid: int, *, with_descendants: bool = False) -> None:
        self._owner = {"pid": pid, "with_descendants": with_descendants}
        self._refresh()

    def find_failure(self) -> StepError | None:
        """Return why the tunnel has failed, or why the last connection did not get through it."""
        if failure := self._refresh()["failure"]:
            return StepError(failure[0], failure[1], transient=failure[2])
        return None

    def close(self) -> None:
        with self._lock:
            self._status |= {"has_ended": True, "is_working": False}
            self._process.kill()
            self._process.wait()
            self._replies.close()
            self._control.close()

    def hold(self) -> bool:
        """Keep the tunnel open until `release`, though nothing has connected. Return False if it is gone."""
        with self._lock:
            is_working: bool = self._refresh()["is_working"]
            self._holds += is_working
            return is_working

    def release(self) -> None:
        with self._lock:
            self._holds, self._used_at = self._holds - 1, time.monotonic()

    def watch(self) -> None:
        """Close the tunnel when it is idle. When its server is quiet, give the relay a chance to miss it.

        sshd sends that server no keep-alives. A bare TCP probe would do, but MySQL bans a host for those.
        """
        probed_at = 0.0
        while not self._status["has_ended"]:
            time.sleep(POLL_SECONDS)
            with self._lock:
                if self._refresh()["is_used"] or self._holds:
                    self._used_at = time.monotonic()
                elif time.monotonic() - self._used_at >= IDLE_SECONDS:
                    self.close()
                is_quiet = self._status["is_working"] and self._status["is_used"] and self._status["is_quiet"]
            if is_quiet and self.probe and time.monotonic() - probed_at >= QUIET_SECONDS / 6:
                probed_at = time.monotonic()
                with suppress(Exception):  # of any driver
                    self.probe().close()
        self.probe = None  # It holds the connection's secrets.

    def _refresh(self) -> dict[str, Any]:
        with self._lock:
            if self._owner and not self._status["has_ended"]:
                self._exchange(self._owner, SILENT_SECONDS)
            return self._status

    def _exchange(self, message: dict[str, Any], seconds: float) -> None:
        self._control.settimeout(seconds)
        with suppress(OSError):  # A relay that has ended has left its last status to be read.
            self._control.sendall(json.dumps(message).encode() + b"\n")
        try:
            self._status = json.loads(self._replies.readline())
        except (OSError, ValueError) as error:
            if isinstance(error, TimeoutError):
                cause = f"did not answer in {seconds:g} seconds. Check the bastion."
            else:
                cause = "ended, since its process on the worker was killed or failed."
            failure = ["bastion_failed", f"The tunnel to {self._subject} {cause}", True]
            self._status = {"has_ended": True, "is_used": False, "failure": failure}
        if self._status["has_ended"]:
            self.close()


@contextmanager
def open_tunnel(
    endpoint: Endpoint, *, seconds: float | None = None, probe: Callable[[], Closable] | None = None
) -> Iterator[Tunnel]:
    """Yield this process's tunnel to an endpoint. Connect inside the block.

    The tunnel stays for as long as a connection through it is open, and closes by itself afterwards.
    """
    if opening := _ahead.pop(_identify(endpoint), None):
        opening.result()
    tunnel = _hold(endpoint, seconds)
    tunnel.probe = probe or tunnel.probe
    try:
        yield tunnel
    finally:
        tunnel.release()


@contextmanager
def open_ahead(endpoint: Endpoint | None) -> Iterator[None]:
    """Sign in to an endpoint's bastion, if it has one, while the block goes on with other work."""
    if not (endpoint and endpoint.bastion):
        yield
        return
    key, opening = _identify(endpoint), Future[None]()

    def sign_in() -> None:
        try:
            _hold(endpoint).release()
            opening.set_result(None)
        except BaseException as error:
            opening.set_exception(error)

    threading.Thread(target=sign_in, name="towpath-connect", daemon=True).start()
    _ahead[key] = opening
    try:
        yield
    finally:
        _ahead.pop(key, None)


def _hold(endpoint: Endpoint, seconds: float | None = None) -> Tunnel:
    key = _identify(endpoint)
    if not ((tunnel := _shared.get(key)) and tunnel.hold()):
        tunnel = _shared[key] = Tunnel(endpoint, seconds=seconds)
        tunnel.admit(os.getpid())
        threading.Thread(target=tunnel.watch, name="towpath-tunnel", daemon=True).start()
    return tunnel


def open_socket(
    endpoint: Endpoint, *, seconds: float | None = None, probe: Callable[[], Closable] | None = None
) -> socket.socket:
    """Connect to an endpoint's server through its bastion."""
    with open_tunnel(endpoint, seconds=seconds, probe=probe) as tunnel:
        opened = socket.create_connection((tunnel.address, tunnel.port), seconds or LOGIN_SECONDS)
    opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return opened


def blame_hop(endpoint: Endpoint, error: StepError) -> StepError:
    """Given the error for a connection that failed or was lost, return one that says at which hop."""
    if not endpoint.bastion or not (tunnel := _shared.get(_identify(endpoint))):
        return error
    if failure := tunnel.find_failure():
        return failure
    message = f"{error.message} The bastion works, so the fault is at {endpoint.host} or on the way there."
    return StepError(error.code, message.replace(tunnel.address, endpoint.host), transient=error.transient)


def is_lost(endpoint: Endpoint) -> bool:
    """Return whether the endpoint has a bastion, and its tunnel has been cut or gone silent."""
    tunnel = _shared.get(_identify(endpoint)) if endpoint.bastion else None
    return bool(tunnel and (failure := tunnel.find_failure()) and failure.code == "bastion_failed")


def _identify(endpoint: Endpoint) -> bytes:
    """A tunnel is shared only where the guard's verdict and the login would be the same."""
    hidden = dict(endpoint.secrets), endpoint.access.portal_urls
    return sha256(repr((os.getpid(), endpoint, hidden)).encode()).digest()


def _name_bastion(endpoint: Endpoint) -> str:
    assert endpoint.bastion
    return f"the bastion {endpoint.bastion.host} of connection {endpoint.name}"


def _make_settings(endpoint: Endpoint, subject: str) -> dict[str, Any]:
    bastion = endpoint.bastion
    assert bastion
    login = {"subject": subject, "host": bastion.host, "port": bastion.port, "username": bastion.username}
    return {
        "login": {**login, **bastion.options, **bastion.secrets},
        "addresses": guard.resolve_bastion(endpoint),
        "host": endpoint.host,
        "port": endpoint.port or endpoint.kind.port,
        # Before the driver gives up, which would not know at which hop.
        "connect_seconds": int(endpoint.options.get("connect_timeout", 10)) * 0.9,
        "silent_seconds": SILENT_SECONDS,
        "quiet_seconds": QUIET_SECONDS,
    }
