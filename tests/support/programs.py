"""Finds the programs that tests need, and a port to run them on."""

import atexit
import os
import shutil
import socket
from contextlib import suppress

import pytest

# Below the ports that the system hands out by itself, to outgoing connections and to servers on port 0.
PORTS = range(20_000, 32_768)


def find_program(*names, also_in=()):
    """Return the first of `names` that is installed. Without one the test is skipped, or fails in CI."""
    folders = os.pathsep.join([*map(str, also_in), *os.get_exec_path()])
    for name in names:
        if found := shutil.which(name, path=folders):
            return found
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return give_up(f"{names[0]} is not installed")


def free_port():
    """Return a port that stays free for the caller, however late its server starts or restarts.

    Holding the UDP port of the same number keeps other test processes from choosing it.
    """
    for port in PORTS:
        with suppress(OSError), socket.socket() as probe, socket.socket(type=socket.SOCK_DGRAM) as claim:
            claim.bind(("127.0.0.1", port))
            probe.bind(("127.0.0.1", port))
            atexit.register(claim.dup().close)
            return port
    raise OSError(f"No port in {PORTS} is free.")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
