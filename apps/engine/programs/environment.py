"""Builds a program's environment variables. None is inherited from the worker."""

import ssl
import sys
from dataclasses import replace
from pathlib import Path

from apps.engine import guard
from apps.engine.catalogue.builtin import BASTION_PARTS
from apps.engine.endpoints import Endpoint
from apps.engine.programs.catalog import Program
from apps.engine.ssh.tunnel import Tunnel


def build_environment(
    program: Program,
    endpoint: Endpoint | None,
    scratch: str,
    run_id: int | None,
    tunnel: Tunnel | None = None,
) -> dict[str, str]:
    basics = {
        "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        "HOME": scratch,
        "TMPDIR": scratch,
        "LANG": "C.UTF-8",
        "NO_COLOR": "1",
        "PYTHONUNBUFFERED": "1",
        **({} if run_id is None else {"TOWPATH_RUN_ID": str(run_id)}),
    }
    connection = _describe(endpoint, scratch, tunnel) if endpoint else {}
    return basics | program.environment | program.secrets | connection


def _describe(endpoint: Endpoint, scratch: str, tunnel: Tunnel | None) -> dict[str, str]:
    server_name = endpoint.host
    if tunnel:
        # A program that looked the real name up would go round both the bastion and the guard.
        endpoint = replace(endpoint, host=tunnel.address, port=tunnel.port)
    parts = {"NAME": endpoint.name, "SCHEME": endpoint.scheme, "URL": endpoint.display_url}
    if endpoint.path:
        parts["PATH"] = str(guard.resolve_path(endpoint))
    elif endpoint.host:
        parts |= {
            "HOST": endpoint.host,
            "SERVER_NAME": server_name,
            "ADDRESS": tunnel.address if tunnel else next(iter(guard.resolve_server(endpoint)), ""),
            "PORT": str(endpoint.port or endpoint.kind.port or ""),
            "DATABASE": endpoint.database,
            "USER": endpoint.username,
            "PASSWORD": endpoint.secrets.get("password", ""),
        }
    for part in (part for part in endpoint.kind.parts if part not in BASTION_PARTS):
        parts[part.name.upper()] = (endpoint.secrets if part.secret else endpoint.options).get(part.name, "")
    parts.pop("REFRESH_TOKEN", None)  # A program that spent it would leave Towpath with a dead one.
    if authority := parts.get("CA_CERTIFICATE"):
        # Most clients take only a file.
        file = Path(scratch, ".towpath-ca.pem")
        file.write_text(authority, "utf-8")
        parts["CA_FILE"] = str(file)
    variables = {f"TOWPATH_CONNECTION_{name}": value for name, value in parts.items()}
    if endpoint.scheme == "postgresql":
        # With PGHOSTADDR, libpq connects to the address that the guard passed, even if DNS has changed.
        libpq = {f"PG{name}": parts[name] for name in ("PORT", "DATABASE", "USER", "PASSWORD")}
        sslmode = endpoint.options.get("sslmode", "verify-full" if parts["CA_CERTIFICATE"] else "")
        libpq |= {"PGHOST": server_name, "PGHOSTADDR": parts["ADDRESS"], "PGSSLMODE": sslmode}
        if authority or sslmode.startswith("verify"):
            # By itself libpq looks only in HOME, which is empty.
            libpq["PGSSLROOTCERT"] = parts.get("CA_FILE") or ssl.get_default_verify_paths().cafile or "system"
        variables |= {name: value for name, value in libpq.items() if value}
    return variables
