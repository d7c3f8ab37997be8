"""What objects keep, keys that are not paths, and servers that differ from Amazon's."""

import ssl
import threading
from dataclasses import replace
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from botocore.httpsession import URLLib3Session

from apps.engine.connectors import check_connection, connect
from apps.engine.connectors.s3 import store as s3
from apps.engine.definition.file import FileSpec
from apps.engine.errors import StepError
from apps.engine.steps import file, items
from tests.support.web import make_certificate

pytestmark = pytest.mark.parametrize("outbox", ["s3"], indirect=True)

PART = 5 * 2**20
sizes = pytest.mark.parametrize("size", [10, PART + 10], ids=["whole", "in parts"])
KEPT = {
    "ServerSideEncryption": "aws:kms",
    "SSEKMSKeyId": "arn:aws:kms:us-east-1:1:key/ours",
    "StorageClass": "STANDARD_IA",
    "ContentType": "text/csv",
    "ContentLanguage": "de",
    "Metadata": {"owner": "ada"},
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", PART)


class Front(BaseHTTPRequestHandler):
    """Passes requests on to moto, unless the server's `refuse` gives a status."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if status := self.server.refuse(self):
            content = b"<Error><Code>Refused</Code></Error>"
            headers = [("Content-Length", len(content))]
        else:
            behind = HTTPConnection("127.0.0.1", self.server.behind)
            behind.request(self.command, self.path, body, dict(self.headers))
            with behind.getresponse() as answer:
                status, headers, content = answer.status, answer.getheaders(), answer.read()
            behind.close()
        self.send_response_only(status)
        for header in [*headers, *getattr(self.server, "extra", ())]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass


@pytest.fixture
def front(steps, outbox):
    endpoint = steps.endpoints["outbox"]
    with ThreadingHTTPServer(("127.0.0.1", 0), Front) as server:
        server.behind, server.refuse = endpoint.port, lambda request: None
        steps.endpoints["outbox"] = replace(endpoint, port=server.server_port)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def act(steps, operation, path, to=None, **options):
    return steps.do(file, FileSpec(operation=operation, connection="outbox", path=path, to=to, **options))


def put_marked(key, content):
    key.client.put_object(Bucket=key.bucket, Key=key.key, Body=content, Tagging="a%20b=c%2Bd", **KEPT)


def assert_marked(key):
    head = key.client.head_object(Bucket=key.bucket, Key=key.key)
    assert {name: head.get(name) for name in KEPT} == KEPT
    tags = key.client.get_object_tagging(Bucket=key.bucket, Key=key.key)["TagSet"]
    assert tags == [{"Key": "a b", "Value": "c+d"}]


@sizes
@pytest.mark.parametrize("operation", ["move", "copy"])
def test_an_object_keeps_its_key_tags_class_and_metadata(steps, outbox, operation, size):
    put_marked(outbox / "a.csv", b"x" * size)
    act(steps, operation, "a.csv", "done/")
    assert_marked(outbox / "done/a.csv")


def test_headers_beyond_ascii_are_kept(steps, outbox, front):
    name = "Zoë".encode().decode("latin-1")
    sent = []
    front.extra = [("Content-Disposition", name), ("x-amz-meta-owner", name)]
    front.refuse = lambda request: sent.append(request.headers) if "/b.csv" in request.path else None
    (outbox / "a.csv").write_bytes(b"x")
    act(steps, "move", "a.csv", "b.csv")
    [put] = [headers for headers in sent if "Content-MD5" in headers]
    assert (put["Content-Disposition"], put["x-amz-meta-owner"]) == (name, "=?UTF-8?B?Wm/Dqw==?=")


def test_a_move_to_another_bucket_keeps_them_too(steps, outbox, s3_server):
    other, steps.endpoints["other"] = s3_server.make_folder("other")
    put_marked(outbox / "a.csv", b"x")
    act(steps, "move", "a.csv", {"connection": "other", "path": "."})
    assert_marked(other / "a.csv")


@pytest.mark.parametrize("mode", ["append", "replace"])
def test_a_file_that_a_copy_writes_again_keeps_them(export, outbox, mode):
    put_marked(outbox / "a.csv", b"id\n1\n")
    export("id\n2\n", "a.csv", mode)
    assert (outbox / "a.csv").read_text().split()[-1] == "2"
    assert_marked(outbox / "a.csv")


def test_a_replaced_file_keeps_nothing_that_held_only_for_its_old_bytes(export, outbox):
    where = {"Bucket": outbox.bucket, "Key": (outbox / "a.csv").key}
    old = {
        "StorageClass": "GLACIER",
        "ContentEncoding": "gzip",
        "Metadata": {"md5chksum": "x", "owner": "ada"},
    }
    outbox.client.put_object(Body=b"old", **where, **old)
    export("id\n2\n", "a.csv", "replace")
    head = outbox.client.head_object(**where)
    assert [head.get(name) for name in old] == [None, None, {"owner": "ada"}]


def test_tags_that_cannot_be_written_keep_the_object_where_it_is(steps, outbox, front):
    front.refuse = lambda request: "x-amz-tagging" in request.headers and 403
    put_marked(outbox / "a.csv", b"x")
    with pytest.raises(StepError, match="s3:PutObjectTagging"):
        act(steps, "move", "a.csv", "b.csv")
    assert_marked(outbox / "a.csv")


@sizes
def test_a_server_without_tags_or_conditions_on_part_copies_works(steps, outbox, front, size):
    def refuse_as_r2(request):
        lacking = ("x-amz-copy-source-if-match", "x-amz-tagging", "x-amz-server-side-encryption")
        return ("?tagging" in request.path or any(name in request.headers for name in lacking)) and 501

    front.refuse = refuse_as_r2
    (outbox / "a.csv").write_bytes(b"x" * size)
    act(steps, "move", "a.csv", "b.csv")
    assert len((outbox / "b.csv").read_bytes()) == size


def test_an_object_that_is_replaced_between_two_parts_is_not_spliced(steps, outbox, front):
    front.refuse = lambda request: (
        "partNumber=2" in request.path and (outbox / "a").write_bytes(b"y" * (PART + 10))
    )
    (outbox / "a").write_bytes(b"x" * (PART + 10))
    with pytest.raises(StepError, match="changed while"):
        act(steps, "move", "a", "b")
    assert not outbox.glob("b")


@sizes
def test_a_bucket_with_object_lock_gets_its_checksums(steps, outbox, front, size):
    def refuse_unchecked(request):
        is_upload = request.command == "PUT" and "x-amz-copy-source" not in request.headers
        return is_upload and "Content-MD5" not in request.headers and 400

    front.refuse = refuse_unchecked
    (outbox / "a").write_bytes(b"x" * size)
    act(steps, "copy", "a", "b")
    assert len((outbox / "b").read_bytes()) == size


def test_a_key_with_an_empty_part_is_an_object_of_its_own(steps, outbox, sqlite):
    for number, name in enumerate(["x/a.csv", "x//a.csv", "/b.csv"]):
        (outbox / name).write_text(f"id\n{number}\n")

    def load(path):
        steps.copy("outbox", sqlite, path=path, mode="replace")
        return [row[0] for row in sqlite.rows("SELECT id FROM t ORDER BY id")]

    assert load("**/*.csv") == [0, 1, 2]
    names = items.list_files(steps.endpoints["outbox"], "**/*.csv", steps.prepare(), 9)
    assert [load(name) for name in names] == [[2], [1], [0]]
    assert load("x//*.csv") == [0, 1]
    act(steps, "move", "x//a.csv", "done/")
    act(steps, "move", "**/b.csv", "done/")
    assert [key.key for key in outbox.glob("[!.]*")] == [
        f"in/box/{n}.csv" for n in ("done/a", "done/b", "x/a")
    ]
    assert load("x//a.csv") == [0]


def test_no_request_goes_through_the_librarys_own_client(steps, outbox, monkeypatch):
    monkeypatch.delattr(URLLib3Session, "send")
    assert check_connection(steps.endpoints["outbox"])


def test_the_signed_host_is_the_one_that_is_sent_and_verified(steps, outbox, front, tmp_path):
    certificate, key = make_certificate(tmp_path / "s3")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    hosts = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Front) as server:
        server.behind, server.refuse = front.behind, lambda request: hosts.append(request.headers["Host"])
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        options = {"ca_certificate": certificate.read_text()}
        secure = replace(steps.endpoints["outbox"], port=server.server_port, options=options)
        try:
            with connect(secure) as store:
                assert store.put_if_absent("a", b"x")
            with pytest.raises(StepError, match="could not verify"):
                check_connection(replace(secure, host="localhost"))
        finally:
            server.shutdown()
    assert set(hosts) == {f"127.0.0.1:{server.server_port}"}
