import pytest

from config.site import read_providers
from tests.support.provider import CLIENT, SECRET, Provider


@pytest.fixture
def provider(settings, monkeypatch):
    with Provider() as server:
        for name, value in {"ISSUER": server.url, "CLIENT_ID": CLIENT, "CLIENT_SECRET": SECRET}.items():
            monkeypatch.setenv(f"TOWPATH_OIDC_{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        settings.SOCIALACCOUNT_PROVIDERS = read_providers()
        yield server
        server.shutdown()


@pytest.fixture
def mail(settings, mailoutbox):
    settings.TOWPATH_URL, settings.TOWPATH_MAIL = "http://etl.example.com", {"EMAIL_HOST": "localhost"}
    return mailoutbox
