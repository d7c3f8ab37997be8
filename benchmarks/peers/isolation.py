"""Keeps a benchmark, and the peers that it starts, off every network but loopback."""

import os
import subprocess
import sys

MARKER = "TOWPATH_BENCHMARK_ISOLATED"


def leave_network() -> None:
    """Start this program again in a network namespace of its own. Install the peers first."""
    if os.environ.get(MARKER):
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return
    as_user = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    command = ["unshare", "--net", *as_user, sys.executable, *sys.orig_argv[1:]]
    os.execvpe("unshare", command, {**os.environ, MARKER: "1"})
