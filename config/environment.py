"""Reads settings from the environment. A wrong value stops start-up with an error that names it."""

import math
import os
import re
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import environ
from django.core.exceptions import ImproperlyConfigured

from apps.engine.programs.catalog import Programs, load_programs

SQLITE = "django.db.backends.sqlite3"
# Without these, every process would wait for many minutes on a database whose host has vanished.
CONNECTION_TIMEOUTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}


def read_seconds(variable: str, default: float) -> float:
    try:
        seconds = float(os.environ.get(variable) or default)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ImproperlyConfigured(f"{variable} must be a number of seconds above zero, such as {default:g}.")
    return seconds


def parse_database_url(url: str) -> dict[str, Any]:
    """Return Django's database settings. No error quotes the URL, which may hold a password."""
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
    if database["ENGINE"] != SQLITE:
        database["OPTIONS"] = CONNECTION_TIMEOUTS | database.get("OPTIONS", {})
    return database


def read_file_storage(default: Path) -> tuple[Path, dict[str, Any]]:
    """Return the folder for stored files and the storage settings. S3 URLs are the same as in connections."""
    on_disk = {"BACKEND": "django.core.files.storage.FileSystemStorage"}
    if not (url := os.environ.get("TOWPATH_FILES_URL", "").strip()):
        return default, on_disk
    wrong = ImproperlyConfigured(
        "TOWPATH_FILES_URL must look like file:///absolute/folder or s3://key:secret@host/bucket/folder, "
        "with any / ? or # in the secret percent-encoded. Its options are region and secure."
    )
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        raise wrong from None
    path, options = unquote(parts.path), dict(parse_qsl(parts.query))
    if parts.scheme == "file" and not parts.netloc and path.startswith("/") and path.strip("/"):
        return Path(path).resolve(), on_disk
    bucket, _, folder = path.strip("/").partition("/")
    secure, region = options.pop("secure", "true").lower(), options.pop("region", None)
    if parts.scheme != "s3" or not parts.hostname or not bucket or options or secure not in ("true", "false"):
        raise wrong
    if not find_spec("storages"):
        raise ImproperlyConfigured("A bucket in TOWPATH_FILES_URL needs Towpath's extra `s3`. Install it.")
    in_host = re.fullmatch(r"s3\.([\w-]+)\.amazonaws\.com", parts.hostname)
    bucket_options = {
        "endpoint_url": f"{'https' if secure == 'true' else 'http'}://{parts.netloc.rpartition('@')[2]}",
        "access_key": unquote(parts.username or "") or None,
        "secret_key": unquote(parts.password or "") or None,
        "region_name": region or (in_host[1] if in_host else "us-east-1"),
        "bucket_name": bucket,
        "location": folder,
    }
    return default, {"BACKEND": "apps.storage.s3.BucketStorage", "OPTIONS": bucket_options}


def read_programs(path: Path, *, required: bool) -> Programs:
    if required and not path.is_file():
        raise ImproperlyConfigured(f"TOWPATH_PROGRAMS_FILE names {path}, which is not a file.")
    try:
        return load_programs(path)
    except ValueError as error:
        raise ImproperlyConfigured(str(error)) from None
