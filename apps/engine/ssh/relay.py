"""The process that holds one tunnel, as `ssh -L` would. In the worker, it would slow a load by the GIL.

Its standard input is a socket that only the worker holds, so it ends when the worker does. Each message is a
line of JSON. The first gives the settings, and any other says whose connections to accept. Each is answered
with the tunnel's status, which is also the last thing sent.
"""

import json
import os
import random
import re
import resource
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import paramiko
from paramiko.common import MSG_CHANNEL_CLOSE, OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED

from apps.engine.errors import StepError, cite
from apps.engine.ssh import peers
from apps.engine.ssh.login import Login, sign_in

CONNECT_SECONDS = 10
# The time that the bastion may be silent is counted in ticks, so none passes while this process is frozen.
TICKS, TICKS_PER_KEEPALIVE, TICKS_OF_DOUBT = 30, 5, 8
POLL_SECONDS = 0.5
# Past MaxStartups, sshd hangs up on a share of new clients, at first 30%. These are the longest pauses.
RETRY_SECONDS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
TURNED_AWAY = re.compile(rb"$|Exceeded MaxStartups|Not allowed at this time")
WINDOW_BYTES, PACKET_BYTES = 4 * 1024 * 1024, 128 * 1024
# paramiko would buffer all that a bastion sends beyond the window.
MAX_MEMORY_BYTES = 1024**3
STACK_BYTES = 1024 * 1024
LOST = (paramiko.SSHException, EOFError, OSError)


class WatchedSocket(socket.socket):
    silent_ticks = 0
    greeting = b""

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        received = super().recv(size, flags)
        self.silent_ticks, self.greeting = 0, self.greeting or received
        # sshd holds a small packet back until its last is acknowledged, which Linux would delay by 40 ms.
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return received


class Transport(paramiko.Transport):  # type: ignore[misc]
    # paramiko's own thread would confirm a close at once. That can overtake data which another thread is
    # sending, and hangs during a key exchange. Either ends the whole tunnel, so the sender confirms it.
    _channel_handler_table = {
        **paramiko.Transport._channel_handler_table,
        MSG_CHANNEL_CLOSE: paramiko.Channel._handle_eof,
    }
    refusal = (0, "")  # the code and the words with which the bastion last refused a channel

    def _parse_channel_open_failure(self, message: paramiko.Message) -> None:
        copy = paramiko.Message(message.get_remainder())
        copy.get_int()
        self.refusal = copy.get_int(), re.sub(r"[^ -~]", "", copy.get_string().decode("latin-1"))[:100]
        super()._parse_channel_open_failure(message)


class Relay:
    def __init__(self, control: socket.socket, settings: dict[str, Any]) -> None:
        self.control, self.login = control, Login(**settings["login"])
        self.addresses: list[str] = settings["addresses"]  # the bastion's, as the guard passed them
        self.target: tuple[str, int] = (settings["host"], settings["port"])
        self.connect_seconds: float = settings["connect_seconds"]
        self.silent_seconds: float = settings["silent_seconds"]
        self.max_quiet_seconds: float = settings["quiet_seconds"]
        self.listener = socket.create_server((settings["listen"], 0))
        self.owner: dict[str, Any] = {}  # the arguments of `peers.list_sockets`
        self.has_owner = threading.Event()
        self.clients: set[str] = set()
        self.failure: StepError | None = None  # of the last connection through it
        self.socket: WatchedSocket | None = None
        self.quiet_seconds = 0.0  # since the last sign of life from the server behind the bastion
        self._sending = threading.Lock()

    def run(self) -> NoReturn:
        try:
            transport = self._sign_in()
        except StepError as error:
            self._end(error)
        except LOST as error:
            is_late = isinstance(error.__context__ or error, TimeoutError)
            cause = getattr(error, "strerror", None) or ("no answer" if is_late else "no SSH server answered")
            advice = "Check its host and port, and that its firewall lets this worker in."
            self._end(self._explain(f"could not be reached: {cause}. {advice}"))
        assert self.socket
        self.report()
        _start(self._accept, transport)
        _start(self._send_keepalives, transport)
        while self.socket.silent_ticks < TICKS:
            transport.join(self.silent_seconds / TICKS)
            if not transport.is_active():
                self._end_as_cut()
            self.socket.silent_ticks += 1
            self.quiet_seconds += self.silent_seconds / TICKS
        self._end(self._explain_silence())

    def _sign_in(self) -> paramiko.Transport:
        for seconds in (*RETRY_SECONDS, 0):
            try:
                return sign_in(self.login, self._open_transport)
            except LOST as error:
                has_hung_up = isinstance(error.__context__ or error, EOFError | ConnectionResetError)
                if not (has_hung_up and TURNED_AWAY.match(self.socket.greeting if self.socket else b"")):
                    raise
            time.sleep(seconds * random.uniform(0.5, 1))
        advice = "Check its MaxStartups, and that it has not banned this worker."
        raise self._explain(f"hung up before the login, {len(RETRY_SECONDS) + 1} times. {advice}")

    def _open_transport(self) -> Transport:
        for address in self.addresses:
            try:
                opened = socket.create_connection((address, self.login.port), CONNECT_SECONDS)
                break
            except OSError:
                if address == self.addresses[-1]:
                    raise
        self.socket = WatchedSocket(fileno=opened.detach())
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        transport = Transport(self.socket, WINDOW_BYTES, PACKET_BYTES)
        transport.banner_timeout = CONNECT_SECONDS
        options = transport.get_security_options()
        # These need no separate MAC, and so take the least time.
        options.ciphers = sorted(options.ciphers, key=lambda name: "gcm" not in name)
        return transport

    def _send_keepalives(self, transport: Transport) -> None:
        """paramiko's own ask for no reply, so they could not show that the bastion has gone."""
        with suppress(*LOST):
            while True:
                time.sleep(self.silent_seconds * TICKS_PER_KEEPALIVE / TICKS)
                transport.global_request("keepalive@openssh.com", wait=True)

    def _accept(self, transport: Transport) -> None:
        self.has_owner.wait()
        while True:
            client = self.listener.accept()[0]
            with suppress(OSError):
                # Any process on this machine can connect. Checked here, strangers cost no threads.
                peer = peers.find_peer_socket(client)
                if peer in peers.list_sockets(**self.owner):
                    _start(self._serve, transport, client, peer)
                    continue
            client.close()

    def _serve(self, transport: Transport, client: socket.socket, peer: str) -> None:
        self.clients.add(peer)
        with client:
            try:
                channel = transport.open_channel(
                    "direct-tcpip", self.target, ("127.0.0.1", 0), timeout=self.connect_seconds
                )
            except LOST as error:
                self._check_not_cut(transport)
                self._note_refusal(*((0, "") if "Timeout" in str(error) else transport.refusal))
            else:
                self.failure, self.quiet_seconds = None, 0
                channel.settimeout(POLL_SECONDS)
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                receiver = _start(self._copy_to_client, channel, client)
                with suppress(*LOST):
                    self._copy_to_channel(client, channel, receiver)
                with suppress(*LOST):
                    channel.close()
                receiver.join()
        self.clients.discard(peer)

    def _copy_to_channel(
        self, client: socket.socket, channel: paramiko.Channel, receiver: threading.Thread
    ) -> None:
        while chunk := client.recv(PACKET_BYTES):
            # Once the server has hung up, the rest is dropped, so that the client can read its last words.
            while chunk and not channel.eof_received:
                with suppress(TimeoutError):
                    if not (receiver.is_alive() and (sent := channel.send(chunk))):
                        return
                    chunk, self.quiet_seconds = chunk[sent:], 0

    def _copy_to_client(self, channel: paramiko.Channel, client: socket.socket) -> None:
        with suppress(*LOST):
            while True:
                with suppress(TimeoutError):
                    if not (chunk := channel.recv(WINDOW_BYTES)):
                        break
                    self.quiet_seconds = 0
                    client.sendall(chunk)
        if not channel.eof_received:
            self._check_not_cut(channel.get_transport())
        with suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)

    def _check_not_cut(self, transport: Transport) -> None:
        """Tell the worker why the tunnel has ended, before its driver finds the connection closed."""
        transport.join(POLL_SECONDS / 10)  # paramiko closes its channels a moment before it counts as ended.
        if not transport.is_active():
            self._end_as_cut()

    def _note_refusal(self, code: int, words: str) -> None:
        self.failure = self._explain_refusal(code, words)
        if code and not re.search("timed out|no route|unreachable", words, re.IGNORECASE):
            self.quiet_seconds = 0
        elif self.quiet_seconds >= 2 * self.max_quiet_seconds and not self._is_silent:
            message = f"{self.login.title} works, but has lost touch with {self.target[0]}."
            self._end(StepError("connection_failed", f"{message} Check that server.", transient=True))

    def _explain(self, what: str, *, transient: bool = True) -> StepError:
        return StepError("bastion_failed", f"{self.login.title} {what}", transient=transient)

    def _explain_silence(self) -> StepError:
        return self._explain("has stopped answering. Check the bastion, and the network that leads to it.")

    def _explain_refusal(self, code: int, words: str) -> StepError:
        host, port = self.target
        if code == OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED:
            advice = "Its owner can allow that, with AllowTcpForwarding and PermitOpen."
            return self._explain(f"may not forward to port {port} of {host}. {advice}", transient=False)
        return StepError(
            "connection_failed",
            f"{self.login.title} works, but could not reach port {port} of {host}"
            f"{cite(words) if code else ', which gave no answer'}. "
            "Check that host and port as the bastion sees them, and that the server is up.",
            transient=not re.search("not known|resolve", words),
        )

    @property
    def _is_silent(self) -> bool:
        return bool(self.socket and self.socket.silent_ticks >= TICKS_OF_DOUBT)

    def report(self, last: StepError | None = None) -> None:
        is_silent = self._is_silent
        failure = last or (self._explain_silence() if is_silent else self.failure)
        status = {
            "port": self.listener.getsockname()[1],
            "is_working": not (last or is_silent),
            "has_ended": bool(last),
            "is_quiet": self.quiet_seconds >= self.max_quiet_seconds,
            # A connection that its owner has closed may yet wait here for a server that reads nothing.
            "is_used": bool(self.clients and not peers.list_sockets(**self.owner).isdisjoint(self.clients)),
            "failure": failure and [failure.code, failure.message, failure.transient],
        }
        with self._sending, suppress(OSError):
            self.control.sendall(json.dumps(status).encode() + b"\n")
            if last:
                os._exit(0)

    def _end_as_cut(self) -> NoReturn:
        self._end(self._explain("closed the tunnel, or the network did. Check the bastion's log."))

    def _end(self, failure: StepError) -> NoReturn:
        self.report(failure)
        os._exit(0)


def _start(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def main() -> None:
    # A signal to the worker's whole group must leave its steps the time to roll back.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with suppress(ValueError):  # A lower limit may be set already.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    # With a thread missing, the tunnel would hang where it should fail.
    threading.excepthook = lambda failure: os._exit(1)
    control = socket.socket(fileno=0)
    try:
        messages = map(json.loads, control.makefile("rb"))
        relay = Relay(control, next(messages))
        _start(relay.run)
        for relay.owner in messages:
            relay.has_owner.set()
            relay.report()
    finally:
        os._exit(0)
