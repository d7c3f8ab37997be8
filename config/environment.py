"""Reading settings from the environment. A wrong value is refused at the start, by name."""

import math
import os
import warnings
from pathlib import Path
from typing import Any

import environ
from django.core.exceptions import ImproperlyConfigured

from apps.engine.programs.catalog import Programs, load_programs

SQLITE = "django.db.backends.sqlite3"


def read_seconds(variable: str, default: float) -> float:
    try:
        seconds = float(os.environ.get(variable) or default)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ImproperlyConfigured(f"{variable} must be a number of seconds above zero, such as {default:g}.")
    return seconds


def parse_database_url(url: str) -> dict[str, Any]:
    """No message quotes the URL, which may hold a password."""
    try:
        with warnings.catch_warnings(action="ignore"):
            database = dict(environ.Env.db_url_config(url))
    except ValueError:
        database = {}
    if database.get("ENGINE") not in (SQLITE, "django.db.backends.postgresql"):
        raise ImproperlyConfigured(
            "DATABASE_URL must look like postgresql://user:password@host:5432/database, with any / ? or # "
            "in the password percent-encoded. Leave it unset to use the embedded database."
        )
    return database


def read_programs(path: Path, *, required: bool) -> Programs:
    if required and not path.is_file():
        raise ImproperlyConfigured(f"TOWPATH_PROGRAMS_FILE names {path}, which is not a file.")
    try:
        return load_programs(path)
    except ValueError as error:
        raise ImproperlyConfigured(str(error)) from None
