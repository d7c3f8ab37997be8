"""Sling and reladiff, which are run as commands."""

import os
import platform
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.peers.environments import prepare_environment

SLING = f"sling-linux-{'arm64' if platform.machine() == 'aarch64' else 'amd64'}"
QUIET = {"SLING_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1", "SLING_LOADED_AT_COLUMN": "false"}


def install_sling() -> Path:
    return next(prepare_environment("sling", f"{SLING}==1.4.11").parent.rglob(f"bin/{SLING}"))


def install_reladiff() -> Path:
    return prepare_environment("reladiff", "reladiff==0.6.0", "psycopg2-binary==2.9.10") / "reladiff"


def load_with_sling(source: str, table: str, target: str, copy: str, *options: str) -> float:
    """`source` is a file's path, or the URL of the database that has `table`. The target is PostgreSQL."""
    if source.startswith("/"):
        reading = [
            "--src-stream",
            f"file://{source}",
            "--src-options",
            '{"flatten": true, "empty_as_null": true}',
        ]
    else:
        reading = ["--src-conn", _convert_url(source), "--src-stream", table]
    writing = ["--tgt-conn", _convert_url(target), "--tgt-object", copy]
    return _run(install_sling(), "run", *reading, *writing, *options)[0]


def _convert_url(url: str) -> str:
    return (
        f"{url}?sslmode=disable" if url.startswith("postgres") else url.replace("sqlite:////", "sqlite:///")
    )


def compare_with_reladiff(source: str, table: str, target: str, copy: str) -> tuple[float, int]:
    """Return the seconds taken, and how many rows only one side has."""
    options = ["--key-columns", "id", "--columns", "%", "--threads", str(os.cpu_count())]
    seconds, printed = _run(install_reladiff(), source, table, target, copy, *options)
    return seconds, sum(line.startswith(("+", "-")) for line in printed.splitlines())


def _run(program: Path, *arguments: str) -> tuple[float, str]:
    with TemporaryDirectory(prefix="towpath-peer-") as home:
        environment = {"PATH": os.environ["PATH"], "HOME": home, **QUIET}
        started = time.monotonic()
        done = subprocess.run(
            [program, *arguments], cwd=home, env=environment, capture_output=True, text=True
        )
        seconds = time.monotonic() - started
    if done.returncode:
        raise SystemExit(f"{program.name} failed: {done.stderr}")
    return seconds, done.stdout
