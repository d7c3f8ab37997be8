"""ClickHouse's engine, chdb, behind as much of its HTTP interface as the connector uses.

It runs as a process of its own, so that its libraries stay apart from those of the tests. Each request gets a
session of its own. A user's name is also their profile, written like `limit=1&readonly=1`.
"""

import base64
import json
import re
import ssl
import subprocess
import sys
import tempfile
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit
from uuid import uuid4

HTTP_ONLY = {"database", "query", "query_id", "wait_end_of_query", "client_protocol_version"}
# The engine's only user sees some rows of the table `secured.t`. The profile `capped` has a limit for good.
USERS = """<clickhouse>
    <profiles>
        <default/>
        <capped><constraints><max_result_rows><const/></max_result_rows></constraints></capped>
    </profiles>
    <users><default>
        <password/><networks><ip>::/0</ip></networks><profile>default</profile>
        <databases><secured><t><filter>id = 1</filter></t></secured></databases>
    </default></users>
</clickhouse>"""


def apply(session, settings):
    if settings:
        values = (value.replace("\\", "\\\\").replace("'", "\\'") for value in settings.values())
        session.query("SET " + ", ".join(map("`{}` = '{}'".format, settings, values)))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        options = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            with self.open_session() as session:
                status, answer = 200, self.run(session, options, body)
        except Exception as error:
            status, answer = 500, str(error).encode()
        self.send_response(status)
        if code := status == 500 and re.search(rb"Code: (\d+)", answer):
            self.send_header("X-ClickHouse-Exception-Code", code[1].decode())
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def run(self, session, options, body):
        session.query(f'USE "{options.get("database", "default")}"')
        parameters = {key[6:]: value for key, value in options.items() if key.startswith("param_")}
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        apply(session, dict(parse_qsl(login.rpartition(":")[0])))
        settings = options.keys() - HTTP_ONLY - {f"param_{name}" for name in parameters}
        apply(session, {name: options[name] for name in settings})
        sent = options["query"].encode() + b"\n" + body if "query" in options else body
        if insert := re.match(rb"(INSERT INTO .*?) FORMAT ArrowStream\n", sent, re.DOTALL):
            file = self.folder / f"{uuid4()}.arrows"
            file.write_bytes(sent[insert.end() :])
            session.query(f"{insert[1].decode()} FROM INFILE '{file}' FORMAT ArrowStream")
            return b""
        sql, named, form = sent.decode().rpartition("\n FORMAT ")
        sql, form = (sql, form) if named else (form, "TabSeparated")
        return session.query(sql, form, params=parameters).bytes()

    def log_message(self, *details):
        pass


class Server:
    def __init__(self, port, tls_port, certificate):
        self.port, self.tls_port, self.certificate = port, tls_port, certificate

    def rows(self, database, sql):
        form = "\n FORMAT JSONCompactEachRow" if sql.startswith("SELECT") else ""
        url = f"http://127.0.0.1:{self.port}/?database={database}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(url, (sql + form).encode()) as answer:
                return [tuple(json.loads(line)) for line in answer]
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from None


@contextmanager
def run_clickhouse():
    # The engine's process has only this file.
    from tests.support.certificates import make_certificates

    with tempfile.TemporaryDirectory() as folder:
        certificate = make_certificates(folder)
        with subprocess.Popen([sys.executable, "-P", __file__, folder], stdout=subprocess.PIPE) as process:
            try:
                yield Server(*map(int, process.stdout.readline().split()), certificate)
            finally:
                process.kill()


if __name__ == "__main__":
    from chdb.session import Session

    folder = Handler.folder = Path(sys.argv[1])
    (folder / "users.xml").write_text(USERS)
    config = f"<clickhouse><users_config>{folder}/users.xml</users_config></clickhouse>"
    (folder / "config.xml").write_text(config)
    Handler.open_session = staticmethod(lambda: Session(f"{folder}/data?config-file={folder}/config.xml"))
    # The engine shuts down with its last session.
    first = Handler.open_session()
    plain, secure = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    threading.Thread(target=secure.serve_forever).start()
    sys.stdout.write(f"{plain.server_port} {secure.server_port}\n")
    sys.stdout.flush()
    plain.serve_forever()
