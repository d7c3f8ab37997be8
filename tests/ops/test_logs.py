import json
import logging
import subprocess
import sys

import pytest
from django.core.exceptions import ImproperlyConfigured

from config.logs import JsonFormatter, PlainFormatter, configure_logging

NOISY = """
import logging.config, threading, warnings
from gunicorn.config import Config
from gunicorn.glogging import Logger
from config.logs import configure_logging
logging.config.dictConfig(configure_logging())
Logger(Config()).error("Worker %s was killed", 7)
warnings.warn("Two\\nlines")
thread = threading.Thread(target=lambda: 1 / 0)
thread.start(), thread.join()
raise KeyError("last")
"""


def make_record(message, **extra):
    return logging.makeLogRecord({"msg": message, "levelname": "ERROR", "name": "test", **extra})


def test_gunicorn_warnings_and_uncaught_errors_are_json_too(monkeypatch):
    monkeypatch.setenv("TOWPATH_LOG_FORMAT", "json")

    output = subprocess.run([sys.executable, "-c", NOISY], capture_output=True, text=True).stderr

    server, warning, in_thread, last = map(json.loads, output.splitlines())
    assert (server["logger"], server["message"]) == ("gunicorn.error", "Worker 7 was killed")
    assert "Two\nlines" in warning["message"]
    assert "ZeroDivisionError" in in_thread["exception"]
    assert "KeyError" in last["exception"]


@pytest.mark.parametrize("formatter", [JsonFormatter(), PlainFormatter()])
@pytest.mark.parametrize(
    "text",
    [
        "password=hunter2/hunter2",
        "mysql://etl:hunter2@example.test/shop",
        "Authorization: Bearer tp_hunter2hunter2hunter2",
        "Internal Server Error: /join/hunter2hunter2hunter2/",
        "Internal Server Error: /password/reset/MQ/hunter2-hunter2hunter2/",
    ],
)
def test_secrets_are_masked_in_messages_and_tracebacks(formatter, text, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgresql://towpath:hunter2%2Fhunter2@db/towpath")

    line = formatter.format(make_record(text, exc_info=(ValueError, ValueError(text), None)))

    assert "hunter2" not in line
    assert line.count("***") == 2


def test_a_failed_request_names_its_tenant(viewer, client):
    client.force_login(viewer.user)
    request = client.get("/t/acme/").wsgi_request

    line = json.loads(JsonFormatter().format(make_record("Failed", request=request)))

    assert (line["tenant_id"], line["path"]) == (viewer.tenant_id, "/t/acme/")


@pytest.mark.parametrize("variable", ["TOWPATH_LOG_FORMAT", "TOWPATH_LOG_LEVEL"])
def test_a_wrong_setting_is_named(variable, monkeypatch):
    monkeypatch.setenv(variable, "loud")

    with pytest.raises(ImproperlyConfigured, match=variable):
        configure_logging()
