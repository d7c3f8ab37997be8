"""A virtual environment for each peer, made once and kept outside the repository."""

import fcntl
import hashlib
import os
import subprocess
import sys
from pathlib import Path


def find_cache() -> Path:
    if chosen := os.environ.get("TOWPATH_PEERS_CACHE"):
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "towpath-peers")


def prepare_environment(name: str, *requirements: str) -> Path:
    """The bin folder of an environment that holds `requirements`. Other requirements make another one."""
    digest = hashlib.sha256(repr((sys.version_info[:2], sorted(requirements))).encode()).hexdigest()
    folder = find_cache() / f"{name}-{digest[:8]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Written last, so that an interrupted installation is done again.
    receipt = folder / "requirements.txt"
    with Path(f"{folder}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not receipt.exists():
            print(f"Installing {name} in {folder}", file=sys.stderr)
            _run_uv("venv", "--clear", "--python", sys.executable, str(folder))
            # Compiled now, as pip would, or the peer would pay for it while it is being timed.
            _run_uv("pip", "install", "--compile-bytecode", "--python", str(folder), *requirements)
            receipt.write_text("".join(f"{requirement}\n" for requirement in requirements))
    return folder / "bin"


def _run_uv(*arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "uv", "--quiet", "--no-config", *arguments]).returncode:
        raise SystemExit(f"`uv {' '.join(arguments)}` failed. uv comes with `pip install -e '.[dev]'`.")
