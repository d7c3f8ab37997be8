import ssl
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from django.core.exceptions import ImproperlyConfigured
from django.core.mail import get_connection, send_mail

from config.site import read_mail
from tests.support.programs import free_port
from tests.support.web import make_certificate

pytestmark = pytest.mark.filterwarnings("ignore:Session.login_data", "ignore:Requiring AUTH")


def read(monkeypatch, url):
    monkeypatch.setenv("EMAIL_URL", url)
    return read_mail("https://etl.example.com")


@pytest.fixture
def serve(tmp_path, settings, monkeypatch):
    """Start a server that wants a password over TLS, and point the site's mail at it."""
    certificate, key = make_certificate(tmp_path / "mail")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    seen = []

    async def take(server, session, envelope):
        seen.append(envelope.rcpt_tos)
        return "250 OK"

    def check(server, session, envelope, mechanism, login):
        seen.append(login.password)
        return AuthResult(success=True)

    def start(scheme, *, trusted):
        port = free_port()
        tls = {"tls_context": context} if scheme == "smtp+tls" else {"ssl_context": context}
        handler = SimpleNamespace(handle_DATA=take)
        server = Controller(handler, "127.0.0.1", port, authenticator=check, auth_require_tls=False, **tls)
        server.start()
        stack.callback(server.stop)
        if trusted:
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        for name, value in read(monkeypatch, f"{scheme}://ana:p%2Fw@127.0.0.1:{port}").items():
            setattr(settings, name, value)
        return seen

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize("scheme", ["smtps", "smtp+tls"])
def test_mail_goes_over_tls(serve, scheme):
    seen = serve(scheme, trusted=True)
    send_mail("Hello", "", None, ["bo@example.com"])
    assert seen == [b"p/w", ["bo@example.com"]]


@pytest.mark.parametrize("scheme", ["smtps", "smtp+tls"])
def test_a_server_with_an_unknown_certificate_gets_no_password(serve, scheme):
    seen = serve(scheme, trusted=False)
    with pytest.raises(ssl.SSLCertVerificationError):
        send_mail("Hello", "", None, ["bo@example.com"])
    assert seen == []


@pytest.mark.parametrize(("port", "starts_with_tls"), [("", True), (":465", True), (":587", False)])
def test_smtps_suits_the_port(settings, monkeypatch, port, starts_with_tls):
    for name, value in read(monkeypatch, f"smtps://mail.example.com{port}").items():
        setattr(settings, name, value)
    backend = get_connection()
    assert (backend.use_ssl, backend.use_tls) == (starts_with_tls, not starts_with_tls)


def test_a_password_that_breaks_the_address_is_not_quoted(monkeypatch):
    with pytest.raises(ImproperlyConfigured, match="percent-encoded") as refusal:
        read(monkeypatch, "smtps://ana:hush/hush@mail.example.com")
    assert "hush" not in str(refusal.value)
