"""Database servers whose certificates come from a private CA."""

import ssl
from dataclasses import replace

import pytest

from apps.engine.connectors import check_connection
from apps.engine.errors import StepError


@pytest.fixture(params=["maria", "house"])
def secured(request, monkeypatch):
    """An endpoint with its CA certificate, under the defaults of Python 3.13."""
    create = ssl.create_default_context

    def create_strict(**options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)
    endpoint = request.getfixturevalue(request.param).endpoint
    server = request.getfixturevalue("mysql_server" if request.param == "maria" else "chdb")
    port = getattr(server, "tls_port", server.port)
    return replace(endpoint, port=port, options={"ca_certificate": server.certificate})


def test_the_ca_is_enough_and_nothing_less_is(secured):
    assert check_connection(secured).startswith(("MariaDB", "ClickHouse"))

    for change in ({"host": "localhost"}, {"options": {"sslmode": "verify-full", "secure": "true"}}):
        with pytest.raises(StepError, match="certificate") as caught:
            check_connection(replace(secured, **change))
        assert not caught.value.transient
