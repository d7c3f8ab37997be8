"""A rediss:// broker is verified."""

import os
import signal
import subprocess
import sys

import pytest
from django.core.exceptions import ImproperlyConfigured
from kombu import Connection

from config.redis_url import read_redis_url
from tests.support.programs import find_program, free_port, is_listening
from tests.support.servers import ServerProcess
from tests.support.web import make_certificate


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    certificate, key = make_certificate(tmp_path_factory.mktemp("tls") / "redis")
    port = free_port()
    options = f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no"
    command = [find_program("redis-server"), *options.split(), "--save", ""]
    command += ["--tls-cert-file", certificate, "--tls-key-file", key]
    with ServerProcess(command, lambda: is_listening(port), signal.SIGKILL):
        yield port, certificate


def count_messages(url):
    settings = read_redis_url(url)
    limits = {"max_retries": 0}
    with Connection(
        settings["broker_url"], ssl=settings["broker_use_ssl"], transport_options=limits
    ) as broker:
        return broker.default_channel.queue_declare("work").message_count


def test_the_sites_broker_refuses_an_unknown_certificate(redis, tmp_path):
    script = "from config.celery import app; app.connection_for_write().ensure_connection(max_retries=0)"
    variables = {"REDIS_URL": f"rediss://127.0.0.1:{redis[0]}/0", "TOWPATH_HOME": str(tmp_path)}
    variables |= {"DJANGO_SETTINGS_MODULE": "config.settings"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True
    )
    assert "certificate verify failed" in done.stderr


def test_a_private_ca_is_trusted_only_for_its_own_name(redis):
    port, certificate = redis
    assert count_messages(f"rediss://127.0.0.1:{port}/0?ssl_ca_certs={certificate}") == 0
    with pytest.raises(Exception, match="mismatch"):
        count_messages(f"rediss://localhost:{port}/0?ssl_ca_certs={certificate}")


def test_verifying_is_switched_off_only_explicitly(redis):
    assert count_messages(f"rediss://127.0.0.1:{redis[0]}/0?ssl_cert_reqs=CERT_NONE") == 0
    with pytest.raises(ImproperlyConfigured, match="ssl_cert_reqs"):
        read_redis_url("rediss://127.0.0.1/0?ssl_cert_reqs=requierd")
