"""OpenSSH's server as a bastion, with the SFTP server's keys. Its sessions can be cut or frozen."""

import os
import signal
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from apps.engine.endpoints import Access, parse_url
from apps.engine.ssh.peers import list_family
from tests.support.programs import free_port, is_listening
from tests.support.sftp import SETTINGS


class Bastion:
    """With a `network`, it runs in there, and is all that can be reached from outside."""

    def __init__(self, keys, *settings, network=None):
        self.keys, self.settings, self.network, self.port = keys, settings, network, free_port()
        self.url = f"ssh://{keys.user}@127.0.0.1:{self.port}"
        self.parts = {
            "via": self.url,
            "via_host_key": keys.read("host.pub"),
            "via_private_key": keys.read("plain"),
        }
        self.arguments = ["--via", self.url, "--part", f"via_host_key={keys.home}/host.pub"]
        self.arguments += ["--part", f"via_private_key={keys.home}/plain"]

    @contextmanager
    def running(self):
        name, network = f"bastion-{self.port}", self.network
        usual = SETTINGS.format(port=self.port, home=self.keys.home)
        (self.keys.home / name).write_text("\n".join([*self.settings, usual]))
        if network:
            self.process = self.keys.make_process(name, lambda: network.is_listening(self.port), network.wrap)
            network.let_in(self.port)
        else:
            self.process = self.keys.make_process(name, lambda: is_listening(self.port))
        with self.process:
            try:
                yield self
            finally:
                self.cut()

    def route(self, endpoint, **parts):
        """Return an endpoint, or that of a URL, as it is reached through this bastion."""
        if isinstance(endpoint, str):
            endpoint = replace(parse_url("shop", endpoint), access=Access(trusted=True))
        secrets = self.parts | parts
        public = {name: secrets.pop(name) for name in ("via", "via_host_key")}
        return replace(endpoint, options=endpoint.options | public, secrets=endpoint.secrets | secrets)

    @property
    def logins(self):
        return self.process.read_log().count("Accepted publickey")

    def list_sessions(self):
        return [pid for pid in list_family(self.process.popen.pid)[1:] if read_command(pid)]

    def cut(self):
        for pid in self.list_sessions():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def freeze(self):
        """Its sessions go silent without hanging up, until they are cut. It still takes new ones."""
        for pid in self.list_sessions():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)


def read_command(pid):
    """Empty for a process that has ended."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text()
    return ""


def list_relays(parent=None):
    return [pid for pid in list_family(parent or os.getpid()) if "ssh.relay" in read_command(pid)]


@pytest.fixture(scope="session")
def bastion_server(sftp_server):
    # So low that any large load must change keys on the way.
    with Bastion(sftp_server, "RekeyLimit 8M").running() as server:
        yield server


@pytest.fixture
def bastion(bastion_server):
    yield bastion_server
    bastion_server.cut()
