"""A private CA that lacks the extensions which Python 3.13 demands is still trusted."""

import ssl
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from apps.engine.connectors import check_connection
from apps.engine.endpoints import Access, parse_url
from tests.support.web import serve_pages

PEM = serialization.Encoding.PEM


def issue(name, key, signer, extension):
    now = datetime.now(UTC)
    subject, issuer = (x509.Name.from_rfc4514_string(f"CN={one}") for one in (name, "authority"))
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), 1 + (key is signer))
    builder = builder.not_valid_before(now - timedelta(1)).not_valid_after(now + timedelta(1))
    return builder.add_extension(extension, critical=False).sign(signer, hashes.SHA256()).public_bytes(PEM)


@pytest.mark.parametrize("url", ["https://127.0.0.1:{}/v1", "s3://key:secret@127.0.0.1:{}/bucket"])
def test_a_server_with_a_plain_certificate_is_reached(url, tmp_path, monkeypatch):
    real = ssl.create_default_context

    def as_in_python_313(**options):
        context = real(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_313)
    signer, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    authority = issue("authority", signer, signer, x509.BasicConstraints(True, None))
    own = issue("server", key, signer, x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]))
    secret = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "server.pem").write_bytes(own + secret)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem")
    with serve_pages(tls) as server:
        server.answer = lambda query: "<ListBucketResult/>"
        endpoint = parse_url("private", url.format(server.server_port))
        options = {"ca_certificate": authority.decode()}
        assert check_connection(replace(endpoint, options=options, access=Access(trusted=True)))
