"""ClickHouse's engine, chdb, behind as much of its HTTP interface as the connector uses.

It runs as a process of its own, so that its libraries stay apart from those of the tests.
"""

import json
import re
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

HTTP_ONLY = {"database", "query", "query_id", "wait_end_of_query", "readonly", "client_protocol_version"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        options = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, answer = 200, self.run(options, body)
        except Exception as error:
            status, answer = 500, str(error).encode()
        self.send_response(status)
        if code := status == 500 and re.search(rb"Code: (\d+)", answer):
            self.send_header("X-ClickHouse-Exception-Code", code[1].decode())
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def run(self, options, body):
        session = self.server.session
        session.query(f'USE "{options.get("database", "default")}"')
        parameters = {key[6:]: value for key, value in options.items() if key.startswith("param_")}
        for key, value in options.items():
            if key not in HTTP_ONLY and not key.startswith("param_"):
                session.query(f"SET {key} = '{value}'")
        sent = options["query"].encode() + b"\n" + body if "query" in options else body
        if insert := re.match(rb"(INSERT INTO .*?) FORMAT ArrowStream\n", sent, re.DOTALL):
            file = self.server.folder / "rows.arrows"
            file.write_bytes(sent[insert.end() :])
            session.query(f"{insert[1].decode()} FROM INFILE '{file}' FORMAT ArrowStream")
            return b""
        sql, named, form = sent.decode().rpartition("\n FORMAT ")
        sql, form = (sql, form) if named else (form, "TabSeparated")
        return session.query(sql, form, params=parameters).bytes()

    def log_message(self, *details):
        pass


class Server:
    def __init__(self, port):
        self.port = port

    def rows(self, database, sql):
        form = "\n FORMAT JSONCompactEachRow" if sql.startswith("SELECT") else ""
        url = f"http://127.0.0.1:{self.port}/?database={database}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            url, (sql + form).encode()
        ) as answer:
            return [tuple(json.loads(line)) for line in answer]


@contextmanager
def run_clickhouse():
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([sys.executable, "-P", __file__, folder], stdout=subprocess.PIPE) as process,
    ):
        try:
            yield Server(int(process.stdout.readline()))
        finally:
            process.kill()


if __name__ == "__main__":
    from chdb.session import Session

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.folder = Path(sys.argv[1])
    server.session = Session(str(server.folder / "data"))
    sys.stdout.write(f"{server.server_port}\n")
    sys.stdout.flush()
    server.serve_forever()
