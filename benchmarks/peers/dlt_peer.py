"""Runs dlt_load.py and bare_read.py, each in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.harness import Measurement
from benchmarks.peers.environments import prepare_environment

REQUIREMENTS = (
    "dlt[postgres,parquet,sqlalchemy]==1.31.0",
    "adbc-driver-postgresql==1.13.0",
    "connectorx==0.4.6",
    "pyarrow==27.0.0",
    "sqlalchemy==2.1.10",
)


def install_dlt() -> Path:
    return prepare_environment("dlt", *REQUIREMENTS) / "python"


def load_with_dlt(source: str, source_table: str, target: str, table: str, mode: str) -> Measurement:
    """`source` is a CSV file's path, or the URL of the database that has `source_table`."""
    return Measurement(*_run(install_dlt(), "dlt_load.py", source, source_table, target, table, mode))


def read_bare(library: str, source: str, table: str) -> Measurement:
    """Only dlt's environment has connectorx. The other libraries are in Towpath's."""
    python = install_dlt() if library == "connectorx" else Path(sys.executable)
    seconds, cpu_seconds, rows = _run(python, "bare_read.py", library, source, table)
    return Measurement(seconds, cpu_seconds=cpu_seconds, rows={"received": rows})


def _run(python: Path, script: str, *arguments: str) -> Any:
    command = [python, "-I", Path(__file__).with_name(script), *arguments]
    with TemporaryDirectory(prefix="towpath-dlt-") as home:
        quiet = {"RUNTIME__DLTHUB_TELEMETRY": "false", "RUNTIME__LOG_LEVEL": "ERROR", "DLT_DATA_DIR": home}
        environment = {"PATH": os.environ["PATH"], "HOME": home, **quiet}
        done = subprocess.run(command, cwd=home, env=environment, stdout=subprocess.PIPE)
    if done.returncode:
        raise SystemExit(f"{script} failed.")
    return json.loads(done.stdout.splitlines()[-1])
