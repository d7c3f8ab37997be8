"""Has a released commit build and use a site, and keeps all that it stored.

    python -m tests.upgrade.make_snapshot COMMIT VERSION

Run it once for each release, with the libraries of that release's constraints.txt. A snapshot is never made
again by later code.
"""

import base64
import json
import re
import shutil
import subprocess
import sys
import tarfile

from tests.support.mysql import MariaDB
from tests.support.processes import Towpath
from tests.support.programs import find_program
from tests.support.servers import Postgres
from tests.support.waiting import wait_for
from tests.upgrade import workflows
from tests.upgrade.client import OTHER_TOKEN, REVOKED_TOKEN, TOKEN, Api
from tests.upgrade.snapshot import LOADS, ROOT, SNAPSHOTS, read_tables
from tests.upgrade.world import DATABASE, LOGIN, PASSWORD, open_world

# The release runs unchanged, except that it learns no real host name and is handed its tokens.
SITECUSTOMIZE = """
import os, secrets, socket
socket.gethostname = lambda: "example"
if token := os.environ.get("MADE_UP_TOKEN"):
    secrets.token_urlsafe = lambda size: token.removeprefix("tp_")
"""
LISTS = (
    *("runs/", "workflows/", "connections/", "uploads/", "members/", "roles/", "tokens/", "schedules/"),
    *("alert-channels/", "audit/", "tenant/", "retention/"),
)


def make_snapshot(commit, version):
    ROOT.mkdir()
    try:
        with (
            Postgres().running() as postgres,
            MariaDB().running() as mysql,
            open_world(ROOT / "data", postgres, mysql) as world,
            _install(commit) as towpath,
        ):
            world.create_sources()
            _set_up_tenants(towpath, world)
            server = towpath.up()
            facts = _use_site(Api(server.url), world)
            assert server.stop() == 0
            server = towpath.start("web", "--port", 0).wait_until_ready()
            facts |= _leave_site(Api(server.url))
            assert server.stop() == 0
            towpath.run("backup", ROOT / "backup.zip")
            _dump_servers(world)
        (ROOT / "facts.json").write_text(json.dumps(facts, indent=1))
        _pack(SNAPSHOTS / f"{version}.tar.xz")
    finally:
        shutil.rmtree(ROOT)


def _install(commit):
    code, private = ROOT / "code", ROOT / "home/private"
    code.mkdir()
    subprocess.run(
        ["tar", "-xC", code], input=subprocess.check_output(["git", "archive", commit]), check=True
    )
    (code / "sitecustomize.py").write_text(SITECUSTOMIZE)
    private.mkdir(mode=0o700, parents=True)
    (private / "secret_key").write_text("made-up-secret-key")
    (private / "encryption_keys").write_bytes(base64.urlsafe_b64encode(b"made-up key for the upgrade test"))
    towpath = Towpath(cwd=ROOT, PYTHONPATH=code, TOWPATH_HOME=ROOT / "home", TOWPATH_FILE_QUIET_SECONDS=0)
    assert str(code) in towpath.run("manage", "shell", "-c", "import apps; print(apps.__path__)").stdout
    return towpath


def _set_up_tenants(towpath, world):
    for tenant, user, tokens in (("acme", "ada", [TOKEN, REVOKED_TOKEN]), ("globex", "gus", [OTHER_TOKEN])):
        towpath.run("tenant", "add", tenant, "--time-zone", "Europe/Berlin")
        towpath.run(
            "user", "add", user, "--tenant", tenant, "--role", "admin", "--password-stdin", input=PASSWORD
        )
        for token in tokens:
            towpath.env["MADE_UP_TOKEN"] = token
            towpath.run("token", "add", user, "--tenant", tenant)
            del towpath.env["MADE_UP_TOKEN"]
    towpath.run("token", "revoke", REVOKED_TOKEN[:9], "--tenant", "acme")
    urls = {name: f"sqlite:///{world.folder}/{name}.db" for name in ("shop", "staging", "sqlite")}
    urls |= {"duckdb": f"duckdb:///{world.folder}/lake.duckdb", "inbox": world.inbox, "outbox": world.outbox}
    urls |= {name: world.make_url(name) for name in world.ports}
    for name, url in urls.items():
        towpath.run("connection", "add", name, url, "--tenant", "acme")


def _use_site(api, world):
    api.post("site-database/")
    api.ask("POST", "uploads/", files={"file": ("prices.csv", b"id,price\n1,12.50\n2,30.00\n")})
    # No rule leads to it, so nothing is ever sent.
    api.post("alert-channels/", name="chat", medium="webhook", url="https://chat.invalid/made-up-secret")
    for definition in workflows.define_all():
        api.post("workflows/", definition=json.dumps(definition, indent=1))
    world.query("staging", "CREATE TABLE rules AS SELECT 3 AS refused")
    for table, remark in (("rejects", "remark TEXT,"), ("masked_rejects", "")):
        columns = f"id INTEGER, item TEXT, note TEXT, {remark} batch INTEGER, updated_at TIMESTAMP"
        refusal = "WHEN NEW.id IN rules BEGIN SELECT RAISE(ABORT, 'refused'); END"
        world.query("staging", f"CREATE TABLE {table} ({columns})")
        world.query("staging", f"CREATE TRIGGER check_{table} BEFORE INSERT ON {table} {refusal}")

    runs, tables = [], []
    for day in (1, 2):
        world.pass_day(day)
        runs.append({name: api.run(name)[0] for name in LOADS})
        tables.append({name: read_tables(world, name) for name in workflows.UNDOABLE})
        moved = json.dumps(workflows.define_moved(has_moved=True))
        api.post("workflows/", definition=moved, watermarks="keep")
    failed = api.wait(api.post("workflows/failing/run/"))
    assert failed["status"] == "failed"
    export = api.get("runs/export.xlsx")["id"]
    wait_for(lambda: api.get(f"exports/{export}/")["file"])
    workbook = base64.b64encode(api.ask("GET", f"exports/{export}/file/").content).decode()
    return {"runs": runs, "tables": tables, "failed": failed, "export": export, "workbook": workbook}


def _leave_site(api):
    """With no worker running: record what the API says, and leave a run in the queue."""
    paths = list(LISTS)
    for workflow in api.get("workflows/")["results"]:
        paths += [f"workflows/{workflow['name']}/{part}" for part in ("", "versions/", "watermarks/")]
    for run in api.get("runs/")["results"]:
        parts = ("nodes/", "log/", "files/", *["rejects/", "rejects/summary/"] * bool(run["rows"]["failed"]))
        paths += [f"runs/{run['id']}/{part}" for part in parts]
    answers = {path: api.get(f"{path}?limit=1000") for path in paths}
    queued = api.ask("POST", "workflows/posted/listener/", content=b"id\n1\n2\n").json()
    return {"answers": answers, "queued": queued}


def _dump_servers(world):
    dump = [find_program("pg_dump"), "--inserts", "--no-owner", world.make_url("postgresql")]
    # Lines that start with a backslash are for psql.
    (ROOT / "postgresql.sql").write_text(re.sub(r"(?m)^\\.*", "", subprocess.check_output(dump, text=True)))
    login = f"-h127.0.0.1 -P{world.ports['mysql']} -u{LOGIN} -p{PASSWORD}".split()
    dump = [find_program("mariadb-dump"), "--no-defaults", *login, "--compact", "--hex-blob", DATABASE]
    (ROOT / "mysql.sql").write_text(re.sub(r"(?m)^/\*M!.*", "", subprocess.check_output(dump, text=True)))


def _pack(path):
    def disown(member):
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    shutil.rmtree(ROOT / "code")
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "x:xz") as archive:
        archive.add(ROOT, ".", filter=disown)


if __name__ == "__main__":
    make_snapshot(*sys.argv[1:])
