"""A customer's network: a namespace that nothing enters or leaves, except by the ports that a test opens.

It adds no interface, route or rule to the machine. An open port is relayed by threads of the test's process.
"""

import os
import pwd
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.programs import find_program
from tests.support.servers import Postgres, ServerProcess

HOLDER = Path(__file__).with_name("network_holder.py")
DATABASE_HOST, PORTAL_HOST = "db.customer.test", "portal.towpath.test"  # known only inside


class PrivateNetwork:
    @contextmanager
    def running(self):
        """Skips the test where namespaces are not allowed, in CI too."""
        self._asking = threading.Lock()
        with ExitStack() as self._stack:
            self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="towpath-net-")))
            self.folder.chmod(0o1777)
            (hosts := self.folder / "hosts").write_text(
                f"127.0.0.1 localhost {DATABASE_HOST} {PORTAL_HOST}\n"
            )
            hosts.chmod(0o644)
            self._control, theirs = socket.socketpair()
            with theirs:
                self._holder = subprocess.Popen([sys.executable, "-I", "-S", HOLDER, hosts], stdin=theirs)
            self._stack.enter_context(self._holder)
            self._stack.enter_context(self._control)
            if (said := self._control.recv(1000).decode()) != "ready":
                pytest.skip(f"Network namespaces are not allowed here ({said})")
            yield self

    def wrap(self, command, *, cwd=None, user=None, group=None, extra_groups=None):
        """Return a command that runs this one inside, with the same process id, and its options for Popen."""
        enter = [find_program("nsenter"), f"--target={self._holder.pid}", "--net", "--mount"]
        enter += [f"--wd={cwd or Path.cwd()}"]
        if os.geteuid():
            enter += ["--user", "--preserve-credentials"]
        elif user:
            enter += [f"--setuid={pwd.getpwnam(user).pw_uid}", f"--setgid={pwd.getpwnam(user).pw_gid}"]
        return [*enter, *map(str, command)], {}

    def make_socket(self):
        with self._asking:
            self._control.sendall(b".")
            return socket.socket(fileno=socket.recv_fds(self._control, 1, 1)[1][0])

    def is_listening(self, port):
        with self.make_socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def let_in(self, port):
        """127.0.0.1 at this port leads from outside to the same address inside, as for a bastion."""
        self._forward(port, socket.socket(), self.make_socket)

    def let_out(self, port):
        """127.0.0.1 at this port leads from inside to the same address outside, as for an agent's portal."""
        self._forward(port, self.make_socket(), socket.socket)

    def _forward(self, port, listener, make_socket):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        listener.listen()
        self._stack.enter_context(listener)
        self._stack.callback(listener.shutdown, socket.SHUT_RDWR)

        def serve(client):
            with client, suppress(OSError), make_socket() as server:
                server.connect(("127.0.0.1", port))
                answers = _start(_copy, server, client)
                _copy(client, server)
                answers.join()

        def accept():
            with suppress(OSError):
                while True:
                    _start(serve, listener.accept()[0])

        _start(accept)


class VanishingRoute(ExitStack):
    """Leads from its `port` to another on loopback, until it goes silent as a machine without power does."""

    def __init__(self, port):
        super().__init__()
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._listener.settimeout(0.02)
        self.port, self.connections, self._is_gone = self._listener.getsockname()[1], 0, False
        self._accepting = _start(self._accept, port)

    def _accept(self, port):
        while not self._is_gone and self._listener.fileno() >= 0:
            with suppress(OSError):
                client = self.enter_context(self._listener.accept()[0])
                server = self.enter_context(socket.create_connection(("127.0.0.1", port)))
                self.callback(_hang_up, server)
                _start(_copy, client, server)
                _start(_copy, server, client)
                self.connections += 1

    def vanish(self):
        """Linux ignores new connections to a listener whose queue is full."""
        self._is_gone = True
        self._accepting.join()
        self._listener.listen(0)
        filler = self.enter_context(socket.socket())
        filler.setblocking(False)
        filler.connect_ex(("127.0.0.1", self.port))


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _copy(source, sink):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := source.recv(2**16):
            sink.sendall(chunk)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


class PrivatePostgres(Postgres):
    """Its port is inside the network. `url` is the test's own way in, by a socket's file."""

    def __init__(self, network):
        super().__init__(unix_socket_directories=network.folder)
        self.network = network

    def url(self, database):
        folder = str(self.network.folder).replace("/", "%2F")
        return f"postgresql://tester:{self.password}@{folder}:{self.port}/{database}"

    def name_inside(self, url, host=DATABASE_HOST):
        """Return the URL by which the customer's own machines reach that database."""
        return f"postgresql://tester:{self.password}@{host}:{self.port}/{url.rpartition('/')[2]}"

    def _make_process(self, command, **options):
        return ServerProcess(self.network.wrap(command, **options)[0], self._answers, signal.SIGQUIT)


@pytest.fixture(scope="session")
def private_network():
    with PrivateNetwork().running() as network:
        yield network


@pytest.fixture(scope="session")
def private_postgres(private_network):
    with PrivatePostgres(private_network).running() as server:
        yield server
