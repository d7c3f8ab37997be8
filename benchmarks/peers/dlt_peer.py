"""Runs dlt_load.py in dlt's own environment."""

import json
import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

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


def load_with_dlt(source: str, target: str, table: str, mode: str) -> Measurement:
    """`source` is a CSV file's path, or the URL of a database with the table `source`."""
    command = [install_dlt(), "-I", Path(__file__).with_name("dlt_load.py"), source, target, table, mode]
    with TemporaryDirectory(prefix="towpath-dlt-") as home:
        quiet = {"RUNTIME__DLTHUB_TELEMETRY": "false", "RUNTIME__LOG_LEVEL": "ERROR", "DLT_DATA_DIR": home}
        environment = {"PATH": os.environ["PATH"], "HOME": home, **quiet}
        done = subprocess.run(command, cwd=home, env=environment, stdout=subprocess.PIPE)
    if done.returncode:
        raise SystemExit(f"dlt failed to load {table}.")
    seconds, peak_mb = json.loads(done.stdout.splitlines()[-1])
    return Measurement(seconds, peak_mb, {})
