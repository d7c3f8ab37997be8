"""OpenSSH's server on loopback, with its own settings and keys. It runs as the one user who signs in."""

import getpass
import os
import shutil
import signal
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from apps.engine.endpoints import Access, parse_url
from tests.support.programs import find_program, free_port, is_listening
from tests.support.servers import ServerProcess

SETTINGS = """\
ListenAddress 127.0.0.1:{port}
HostKey {home}/host
HostKey {home}/host_ecdsa
AuthorizedKeysFile {home}/authorized
PidFile none
StrictModes no
UsePAM no
Subsystem sftp internal-sftp
"""


class SftpServer:
    def __init__(self, home):
        self.home, self.port = Path(home), free_port()
        # As root it would need a folder under /run, and would let root sign in.
        # Not nobody, whose made-up entry under systemd has a lock that the server can see.
        self.user = "daemon" if os.geteuid() == 0 else getpass.getuser()
        keys = {"host": "ed25519", "host_ecdsa": "ecdsa", "plain": "ed25519", "locked": "rsa"}
        for name, kind in keys.items():
            options = ["-b", "2048", "-a", "1", "-N", "open sesame"] if name == "locked" else ["-N", ""]
            command = [find_program("ssh-keygen"), "-q", "-t", kind, *options, "-f", self.home / name]
            subprocess.run(command, check=True)
        (self.home / "authorized").write_text(self.read("plain.pub") + self.read("locked.pub"))
        (self.home / "settings").write_text(SETTINGS.format(port=self.port, home=home))
        self.hand_over(self.home)

    def make_process(
        self, settings="settings", is_ready=None, wrap=lambda command, **options: (command, options)
    ):
        """`wrap` may change how it is started."""
        options = {"user": self.user, "group": self.user, "extra_groups": []} if os.geteuid() == 0 else {}
        command = [find_program("sshd", also_in=["/usr/sbin"]), "-D", "-e", "-f", str(self.home / settings)]
        command, options = wrap(command, cwd=self.home, **options)
        return ServerProcess(
            command, is_ready or (lambda: is_listening(self.port)), signal.SIGTERM, **options
        )

    def read(self, name):
        return (self.home / name).read_text()

    def hand_over(self, folder):
        for path in (folder, *folder.rglob("*")):
            if not path.is_symlink():
                shutil.chown(path, self.user)

    def make_folder(self, name):
        """An empty folder, and an endpoint that leads to it."""
        folder = Path(tempfile.mkdtemp(dir=self.home))
        self.hand_over(folder)
        endpoint = parse_url(name, f"sftp://{self.user}@127.0.0.1:{self.port}{folder}")
        parts = {
            "options": {"host_key": self.read("host.pub")},
            "secrets": {"private_key": self.read("plain")},
        }
        return folder, replace(endpoint, access=Access(trusted=True), **parts)


@pytest.fixture(scope="session")
def sftp_server():
    with tempfile.TemporaryDirectory(prefix="towpath-sftp-") as home:
        server = SftpServer(home)
        with server.make_process():
            yield server
