"""What is particular to S3 and to SFTP."""

import os
import socket
import ssl
import threading
import tracemalloc
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import paramiko
import pytest

from apps.engine.connectors import check_connection, connect
from apps.engine.connectors.files import remote
from apps.engine.connectors.s3 import store as s3
from apps.engine.connectors.sftp import store as sftp
from apps.engine.endpoints import Access
from apps.engine.errors import StepError
from tests.support.web import make_certificate

on_s3 = pytest.mark.parametrize("outbox", ["s3"], indirect=True)
on_sftp = pytest.mark.parametrize("outbox", ["sftp"], indirect=True)
on_both = pytest.mark.parametrize("outbox", ["s3", "sftp"], indirect=True)


@pytest.fixture
def endpoint(steps, outbox):
    return steps.endpoints["outbox"]


@on_both
def test_a_private_address_needs_a_site_admin(endpoint):
    with pytest.raises(StepError, match="private address"):
        check_connection(replace(endpoint, access=Access()))


@on_sftp
def test_short_reads_do_not_keep_the_file_in_memory(endpoint, outbox, monkeypatch):
    # OpenSSH returns at most 256 kB a request, and other servers less than the usual request.
    monkeypatch.setattr(sftp, "REQUEST_BYTES", 300_000)
    monkeypatch.setattr(remote, "LARGEST_CHUNK_BYTES", 900_000)
    (outbox / "a").write_bytes(content := os.urandom(12_000_000))
    with connect(endpoint) as store, store.open("a") as stream:
        tracemalloc.start()
        try:
            is_same = stream.read() == content
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    assert is_same
    assert held < 3_000_000


@on_both
def test_a_large_file_is_sent_moved_and_read_in_chunks(endpoint, outbox, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 * 2**20)
    content = os.urandom(5 * 2**20 + 70_000)
    (outbox / "big").write_text("old")
    with connect(endpoint) as store:
        with store.create("draft") as stream:
            stream.write(content)
        store.move("draft", "big")
        with store.open("big") as stream:
            assert stream.read() == content
            stream.seek(-5, os.SEEK_END)
            assert stream.read(9) == content[-5:]
        assert store.stat("draft") is None
        assert endpoint.scheme == "sftp" or store.stat("big").version.endswith("-2")


@on_s3
def test_a_listing_goes_past_a_thousand_keys(endpoint, outbox):
    for number in range(1001):
        (outbox / f"{number}.csv").write_text("")
    with connect(endpoint) as store:
        assert len(store.list_files("*.csv")) == 1001


@on_s3
def test_an_object_that_is_replaced_while_open_is_not_spliced(endpoint, outbox):
    (outbox / "a").write_text("a" * 400_000)
    with connect(endpoint) as store, store.open("a") as stream:
        stream.read(10)
        (outbox / "a").write_text("b" * 400_000)
        with pytest.raises(StepError, match="changed while"):
            stream.read()


@on_s3
def test_a_server_that_ignores_conditions_is_no_target(export, outbox, monkeypatch):
    monkeypatch.setattr(s3, "IF_ABSENT", {})
    with pytest.raises(StepError, match="lacks conditional writes"):
        export("id\n1\n", "a.csv")
    assert not outbox.glob("a.csv")


@on_s3
def test_a_put_that_had_to_be_repeated_knows_that_it_won(endpoint):
    with connect(endpoint) as store:
        assert store.put_if_absent("first", b"")
        real = store._client.put_object
        store._client.put_object = lambda **request: real(**request) and real(**request)
        assert store.put_if_absent("second", b"")
        assert not store.put_if_absent("second", b"")


@on_s3
def test_the_workers_own_keys_and_settings_are_not_used(endpoint, monkeypatch, tmp_path):
    (tmp_path / "config").write_text("[broken")
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "PROFILE"):
        monkeypatch.setenv(f"AWS_{name}", "workers-own")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    sent = []
    for given in (endpoint, replace(endpoint, username="", secrets={})):
        with connect(given) as store:
            store._client.meta.events.register(
                "before-send", lambda request, **_: sent.append(request.headers)
            )
            store.describe()
    assert [bool(headers.get("Authorization")) for headers in sent] == [True, False]
    assert "workers-own" not in str(sent)


@on_s3
def test_tls_is_verified_against_the_connections_ca(endpoint, tmp_path):
    class Empty(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 19\r\n\r\n<ListBucketResult/>")

    certificate, key = make_certificate(tmp_path / "s3")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with HTTPServer(("127.0.0.1", 0), Empty) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        secure = replace(endpoint, port=server.server_port, options={})
        try:
            assert check_connection(replace(secure, options={"ca_certificate": certificate.read_text()}))
            with pytest.raises(StepError, match="could not verify"):
                check_connection(secure)
        finally:
            server.shutdown()


@on_sftp
def test_a_key_may_have_a_passphrase_and_any_host_key_may_be_pinned(endpoint, sftp_server):
    secrets = {"private_key": sftp_server.read("locked"), "passphrase": "open sesame"}
    assert check_connection(
        replace(endpoint, secrets=secrets, options={"host_key": sftp_server.read("host_ecdsa.pub")})
    )
    with pytest.raises(StepError, match="Check its passphrase"):
        check_connection(replace(endpoint, secrets=secrets | {"passphrase": "wrong"}))


@on_sftp
@pytest.mark.parametrize("path", ["link.csv", "*.csv", "away/a.csv", "away/*.csv"])
def test_a_link_does_not_lead_out_of_the_folder(endpoint, outbox, sftp_server, path):
    other = sftp_server.make_folder("other")[0]
    (other / "a.csv").write_text("id\n1\n")
    (outbox / "link.csv").symlink_to(other / "a.csv")
    (outbox / "away").symlink_to(other)
    with connect(endpoint) as store, pytest.raises(StepError, match="leads outside"):
        store.list_files(path)


@on_sftp
def test_a_password_goes_only_to_the_pinned_server(endpoint, sftp_server):
    """OpenSSH checks passwords only against the machine's accounts, so the library's own server stands in."""
    key, offered = paramiko.ECDSAKey.generate(), []

    class Server(paramiko.ServerInterface):
        def check_auth_password(self, username, password):
            offered.append(password)
            return paramiko.AUTH_SUCCESSFUL if password == "right" else paramiko.AUTH_FAILED

        def check_channel_request(self, kind, number):
            return paramiko.OPEN_SUCCEEDED

    class EmptyFolder(paramiko.SFTPServerInterface):
        def stat(self, path):
            return paramiko.SFTPAttributes.from_stat(sftp_server.home.stat())

        def list_folder(self, path):
            return []

    def attempt(host_key, password="hush"):
        with socket.create_server(("127.0.0.1", 0)) as listener:

            def serve():
                transport = paramiko.Transport(listener.accept()[0])
                transport.add_server_key(key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, EmptyFolder)
                transport.start_server(threading.Event(), Server())

            threading.Thread(target=serve, daemon=True).start()
            parts = {"options": {"host_key": host_key}, "secrets": {"password": password}}
            try:
                return check_connection(replace(endpoint, port=listener.getsockname()[1], **parts))
            except StepError as error:
                return error.code, key.fingerprint in error.message

    assert attempt("") == ("host_key_unpinned", True)
    assert attempt(sftp_server.read("host.pub")) == ("host_key_changed", True)
    assert not offered
    assert (attempt(key.fingerprint), offered) == (("login_failed", False), ["hush"])
    assert attempt(key.fingerprint, "right") == "An SFTP folder with 0 entries"
