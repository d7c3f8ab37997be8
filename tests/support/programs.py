"""Finds the programs that tests need, and a port to run them on."""

import os
import shutil
import socket

import pytest


def find_program(*names, also_in=()):
    """Return the first of `names` that is installed. Without one the test is skipped, or fails in CI."""
    folders = os.pathsep.join([*map(str, also_in), *os.get_exec_path()])
    for name in names:
        if found := shutil.which(name, path=folders):
            return found
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return give_up(f"{names[0]} is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
