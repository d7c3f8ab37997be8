"""The processes' own logs, as plain lines or as one JSON object a line. Neither shows a secret."""

import json
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

if TYPE_CHECKING:
    from apps.engine.worker.heartbeat import Heartbeat

MASK = "***"
SECRET_VARIABLES = (
    *("SECRET_KEY", "TOWPATH_ENCRYPTION_KEYS", "TOWPATH_METRICS_TOKEN", "TOWPATH_OIDC_CLIENT_SECRET"),
    *("TOWPATH_HEARTBEAT_URL", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
)
URL_VARIABLES = ("DATABASE_URL", "REDIS_URL", "EMAIL_URL", "TOWPATH_FILES_URL")
# Masking a shorter one everywhere would garble the log, and so reveal it.
MIN_SECRET_LENGTH = 8
URL_PASSWORD = re.compile(r"(://[^\s:/@]*:)([^\s/]+)(?=@)")
# API tokens, and the links that invite someone or reset a password.
CREDENTIAL = re.compile(r"(Bearer |/join/|/password/reset/[\w-]+/)[\w.:-]{16,}")


def is_json() -> bool:
    return os.environ.get("TOWPATH_LOG_FORMAT", "").strip().lower() == "json"


def configure_logging() -> dict[str, Any]:
    """Return the LOGGING setting. Django's default sends errors only to email once DEBUG is off."""
    if not is_json() and os.environ.get("TOWPATH_LOG_FORMAT", "").strip().lower() not in ("", "plain"):
        raise _refuse("TOWPATH_LOG_FORMAT must be plain or json.")
    level = os.environ.get("TOWPATH_LOG_LEVEL", "").strip().upper() or "WARNING"
    if level not in logging.getLevelNamesMapping():
        raise _refuse("TOWPATH_LOG_LEVEL must be DEBUG, INFO, WARNING or ERROR.")
    if is_json():
        _capture_stray_output()
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"line": {"()": JsonFormatter if is_json() else PlainFormatter}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "line"}},
        "root": {"handlers": ["stderr"], "level": level},
        "loggers": {
            "django": {"handlers": [], "level": "ERROR"},
            "django.security.DisallowedHost": {"filters": [_explain_unknown_host]},
            "gunicorn.error": {"filters": [_divert_to_root]},
            "multiprocessing": {"filters": [_divert_to_root]},
            # It logs each URL in full, and an alert channel's URL is a secret.
            "httpx": {"level": "WARNING"},
        },
    }


def _refuse(message: str) -> Exception:
    from django.core.exceptions import ImproperlyConfigured  # late, since a remote agent logs without Django

    return ImproperlyConfigured(message)


def write_json(message: str, level: int = logging.INFO) -> None:
    """Write a command's message as a JSON line, at any log level and even if the settings are wrong."""
    record = logging.LogRecord("towpath", level, "", 0, message, None, None)
    sys.stderr.write(JsonFormatter().format(record) + "\n")


class PlainFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        return _redact(super().format(record))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": _redact(record.getMessage()),
            "pid": record.process,
        }
        if heartbeat := _find_heartbeat():
            order = heartbeat.order
            line |= {
                "tenant_id": order.tenant_id,
                "run": order.run_id,
                "node": order.node,
                "step": order.path,
            }
        if path := getattr(request := getattr(record, "request", None), "path", ""):
            line["path"] = _redact(path)
            member = getattr(request, "member", None) or getattr(request, "auth", None)
            if tenant_id := getattr(member, "tenant_id", None):
                line["tenant_id"] = tenant_id
        if record.exc_info:
            line["exception"] = _redact(self.formatException(record.exc_info))
        return json.dumps(line)


def _find_heartbeat() -> "Heartbeat | None":
    """Return the running node's heartbeat. A process runs one node at a time, so all its logs concern it."""
    module = sys.modules.get("apps.engine.worker.heartbeat")
    kind = getattr(module, "Heartbeat", ())
    found: list[Any] = [thread for thread in threading.enumerate() if isinstance(thread, kind)]
    return found[-1] if found else None


def _redact(text: str) -> str:
    if heartbeat := _find_heartbeat():
        from apps.engine.endpoints import scrub

        text = scrub(text, list(heartbeat.endpoints.values()))
    for secret in _list_site_secrets():
        if len(secret) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, MASK)
    return CREDENTIAL.sub(rf"\1{MASK}", URL_PASSWORD.sub(rf"\1{MASK}", text))


def _list_site_secrets() -> Iterator[str]:
    for name in SECRET_VARIABLES:
        yield from os.environ.get(name, "").replace(",", " ").split()
    for name in URL_VARIABLES:
        if found := URL_PASSWORD.search(os.environ.get(name, "")):
            yield from (found[2], unquote(found[2]))


def _capture_stray_output() -> None:
    """Log warnings and uncaught errors, which Python would print over many lines."""

    def report(kind: Any, error: Any, trace: Any) -> None:
        logging.getLogger("towpath").critical("An error was not caught.", exc_info=(kind, error, trace))

    logging.captureWarnings(True)
    sys.excepthook = report
    threading.excepthook = lambda caught: report(caught.exc_type, caught.exc_value, caught.exc_traceback)
    sys.unraisablehook = lambda caught: report(caught.exc_type, caught.exc_value, caught.exc_traceback)


def _divert_to_root(record: logging.LogRecord) -> bool:
    """Pass a record to the root logger, since gunicorn and Celery's pool turn propagation off."""
    logging.getLogger().handle(record)
    return False


def _explain_unknown_host(record: logging.LogRecord) -> bool:
    """Replace Django's traceback, and its advice to edit a setting, with the variable to set."""
    request = getattr(record, "request", None)
    record.msg = "Refused a request for the host %r. If that is this site, add it to TOWPATH_ALLOWED_HOSTS."
    record.args = (request.META.get("HTTP_HOST", "") if request else "",)
    record.exc_info = None
    return True
