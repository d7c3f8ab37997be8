"""Checks a dbt step, and builds its command line, its profile and its environment."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml
from pydantic import JsonValue

from apps.engine.definition.dbt import DbtSpec
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.programs.catalog import DbtProject, Programs, check_arguments

DEFAULT_THREADS = 4
PROFILE = "towpath"
# dbt lets only a profile read a variable with this prefix, and masks its value in logs.
SECRET_PREFIX = "DBT_ENV_SECRET"
PASSWORD = f"{SECRET_PREFIX}_TOWPATH_PASSWORD"
# A last brace would open a tag together with the text that follows it.
JINJA = re.compile(r"\{[{%#]|\{\Z")
NO_FILE = f"{os.devnull}/none"
NO_TELEMETRY = {"DBT_SEND_ANONYMOUS_USAGE_STATS": "false", "DO_NOT_TRACK": "1"}
# A line as each node starts and ends, whatever the project's `flags` say. The site's environment outranks it.
PROGRESS_LOG = {"DBT_LOG_LEVEL": "info", "DBT_LOG_FORMAT": "text", "DBT_DEBUG": "false"}


@dataclass(frozen=True)
class Target:
    """What Towpath learnt from its own session in the database that dbt is about to use."""

    endpoint: Endpoint
    address: str  # of those that the guard passed, the one that answered
    user: str
    schema: str
    tag: str  # the application name of dbt's sessions
    notices_disconnects: bool  # the server can end a statement whose client has gone


def check_step(spec: DbtSpec, programs: Programs, scheme: str | None, *, filled: bool = False) -> DbtProject:
    """Return the step's project, or raise StepError. `scheme` is that of its connection, if it is known."""
    project = programs.find_project(spec.project)
    if spec.writes and not spec.connection:
        raise StepError("bad_argument", "`writes` needs the `connection` that those tables are in.")
    if project.profiles and spec.schema_:
        raise StepError("bad_argument", f"{spec.project} has its own profile, which sets the `schema`.")
    if not project.profiles and not spec.connection:
        raise StepError("bad_argument", f"{spec.project} needs the `connection` that it is to run in.")
    if not project.profiles and scheme not in (None, "postgresql"):
        message = (
            f"Towpath writes dbt profiles only for PostgreSQL, which connection `{spec.connection}` is not. "
            "A site admin can register the project with `profiles` of its own."
        )
        raise StepError("bad_argument", message)
    # With its own profile, a var could put a tenant's SQL into a session of the site's.
    if project.vars is not None or project.profiles:
        check_arguments(spec.project, spec.vars, project.vars or {}, for_command=True, filled=filled)
    if filled:
        given: dict[str, JsonValue] = {
            "select": list(spec.select),
            "exclude": list(spec.exclude),
            "schema": spec.schema_,
            "full_refresh": spec.full_refresh,
            "vars": spec.vars,
        }
        for key, value in given.items():
            if any(map(JINJA.search, _list_texts(value))):
                message = f"`{key}` holds Jinja, which dbt would run. Remove each {{{{, {{% and {{#."
                raise StepError("bad_argument", message)
    return project


def _list_texts(value: JsonValue) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _list_texts(part)


def build_command(spec: DbtSpec, project: DbtProject, scratch: Path) -> list[str]:
    """Options outrank both the project's flags and the environment, so all that Towpath needs is here."""
    options = {
        "project-dir": project.folder,
        "profiles-dir": project.profiles or scratch,
        "profile": None if project.profiles else PROFILE,
        "target": project.target,
        "target-path": scratch / "target",
        "log-path": scratch / "logs",
        "log-format-file": "json",
        "log-level-file": "debug",
        "log-file-max-bytes": 0,
        "threads": spec.threads,
        # dbt reads this as YAML 1.1, which takes some of JSON's numbers and escapes for something else.
        "vars": yaml.safe_dump(spec.vars, default_flow_style=True, width=2**30) if spec.vars else None,
    }
    command = [project.program, *spec.command.split()]
    command += ["--write-json", "--no-send-anonymous-usage-stats", "--no-use-colors", "--no-use-colors-file"]
    command += [f"--{name}={value}" for name, value in options.items() if value is not None]
    for option, selectors in (("--select", spec.select), ("--exclude", spec.exclude)):
        if selectors:
            command += [option, " ".join(" ".join(selectors).split())]
    return command + ["--full-refresh"] * (spec.full_refresh is True)


def prepare_environment(
    environment: Mapping[str, str], project: DbtProject, target: Target | None, scratch: Path
) -> dict[str, str]:
    """Return dbt's environment. With a target, also write the profile, which holds no text of a tenant's."""
    variables = {**PROGRESS_LOG, **environment, **NO_TELEMETRY}
    if target is None:
        return variables
    endpoint = target.endpoint
    # dbt renders a profile once, so what `env_var` returns stays text.
    texts = {"host": endpoint.host, "user": target.user, "dbname": endpoint.database, "schema": target.schema}
    for key, text in texts.items():
        if JINJA.search(text) or SECRET_PREFIX in text:
            message = f"The {key} of connection {endpoint.name} holds Jinja or {SECRET_PREFIX}."
            raise StepError("bad_argument", f"{message} dbt would not take it as text.")
        variables[f"TOWPATH_DBT_{key.upper()}"] = text
    output = {
        "type": "postgres",
        **{key: f"{{{{ env_var('TOWPATH_DBT_{key.upper()}') }}}}" for key in texts},
        "password": f"{{{{ env_var('{PASSWORD}') }}}}",
        "port": endpoint.port or endpoint.kind.port,
        "threads": DEFAULT_THREADS,
        "connect_timeout": int(endpoint.options.get("connect_timeout", 10)),
        "application_name": target.tag,
    }
    name = project.target or PROFILE
    (scratch / "profiles.yml").write_text(
        yaml.safe_dump({PROFILE: {"target": name, "outputs": {name: output}}})
    )

    # A model could read these, and dbt would write the compiled SQL to disk.
    for unneeded in ("PGPASSWORD", "TOWPATH_CONNECTION_PASSWORD"):
        variables.pop(unneeded, None)
    variables |= {PASSWORD: endpoint.secrets.get("password", ""), "PGHOSTADDR": target.address}
    # As for Towpath's own sessions, nothing of the worker's user may serve as a credential.
    variables |= dict.fromkeys(("PGPASSFILE", "PGSSLCERT", "PGSSLKEY"), NO_FILE)
    variables |= {"PGGSSENCMODE": "disable", "PGREQUIREAUTH": "!gss,!sspi"}
    if binding := endpoint.options.get("channel_binding"):
        variables["PGCHANNELBINDING"] = binding
    if target.notices_disconnects:
        variables["PGOPTIONS"] = f"{variables.get('PGOPTIONS', '')} -c client_connection_check_interval=1000"
    return variables
