"""What docker/ describes works, and its processes share only the database, the broker and the storage."""

import io
import json
import os
import re
import signal
import stat
import subprocess
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import httpx
import psycopg
import pytest
from cryptography.fernet import Fernet

from tests.deploy.compose_runner import DOCKERFILE, Project, Unset, make_env, read_services
from tests.support.stack import embedded_only
from tests.support.waiting import wait_for

pytestmark = [embedded_only, pytest.mark.timeout(600)]

BUCKET_SECRET = "the-secret-of-the-bucket"
SET_UP = """
import sys
from apps.connections.services import add_connection
from apps.permissions.members import command_line_member
from apps.permissions.provision import create_tenant, create_user
member = command_line_member(create_tenant(slug="acme"))
create_user(username="ada", password="correct horse battery", site_admin=True)
add_connection(member=member, name="warehouse", url=sys.stdin.read())
"""
WORKFLOW = """
name: {0}
listener: true
steps:
  - id: load
    copy:
      from: {{connection: {1}, path: prices.csv}}
      to: {{connection: warehouse, table: prices}}
      max_error_percent: 50
"""


def test_compose_needs_each_secret_and_make_env_makes_them_once(tmp_path):
    secrets = make_env(tmp_path)

    assert all(len(value) >= 32 for value in secrets.values())
    Fernet(secrets["TOWPATH_ENCRYPTION_KEYS"])
    assert stat.S_IMODE((tmp_path / ".env").stat().st_mode) == 0o600
    for name in secrets:
        with pytest.raises(Unset, match=name):
            read_services(secrets | {name: ""})
    with pytest.raises(subprocess.CalledProcessError):
        make_env(tmp_path)
    assert secrets["SECRET_KEY"] in (tmp_path / ".env").read_text()


def test_only_the_site_is_published_and_nothing_of_ours_runs_as_root(tmp_path):
    services = read_services(make_env(tmp_path))

    assert [port for one in services.values() for port in one.get("ports", [])] == ["127.0.0.1:8000:8000"]
    assert [name for name, one in services.items() if "healthcheck" not in one] == ["migrate"]
    assert re.findall(r"^USER (.+)", DOCKERFILE, re.MULTILINE) == ["10001:10001"]
    assert not any("user" in one for one in services.values())


@pytest.fixture
def project(postgres_server, s3_server):
    s3_server.client.create_bucket(Bucket="site")
    files = f"s3://key:{BUCKET_SECRET}@127.0.0.1:{s3_server.port}/site/towpath?secure=false"
    settings = {"TOWPATH_FILES_URL": files, "TOWPATH_LOG_LEVEL": "DEBUG", "TOWPATH_CONCURRENCY": "1"}
    with (
        tempfile.TemporaryDirectory(prefix="towpath-compose-") as folder,
        closing(Project(Path(folder), postgres_server, **settings)) as project,
    ):
        yield project


def test_the_services_work_together_and_share_no_disk(project, postgres_url):
    bring_up(project)
    with sign_in(project, postgres_url) as api, psycopg.connect(postgres_url, autocommit=True) as warehouse:
        warehouse.execute("CREATE TABLE prices (sku text, cents int)")
        run = pass_files_between_web_and_worker(api)
        kill_a_worker_that_holds_a_body(project, api, warehouse)
        assert warehouse.execute("SELECT sku FROM prices").fetchall() == [("A-1",)]
    check_that_another_storage_is_refused(project)
    backup = project.run("migrate", "towpath", "backup", "-").stdout

    for service in ("web", "worker", "beat"):
        assert project.stop(service) == 0
    assert not any(map(project.is_healthy, ("web", "worker", "beat")))
    # A machine's note of the site's position may be lost at any time.
    kept = [path for path in project.folder.glob("*/home/**/*") if path.is_file()]
    assert [path for path in kept if path.parent.name != "position"] == []
    check_logs(project, run, postgres_url)
    restore_into_a_folder(project, backup)


def bring_up(project):
    assert not project.is_healthy("redis")
    project.start("redis")
    wait_for(lambda: project.is_healthy("redis") and project.is_healthy("db"))
    migration = project.run("migrate")
    assert migration.returncode == 0, migration.stderr
    for process in [project.start(service) for service in ("web", "worker", "beat")]:
        process.wait_until_ready()
    for service in ("web", "worker", "beat"):
        wait_for(lambda service=service: project.is_healthy(service))


def sign_in(project, warehouse_url):
    result = project.run("migrate", "towpath", "manage", "shell", "-c", SET_UP, input=warehouse_url.encode())
    assert result.returncode == 0, result.stderr
    token = project.run("migrate", "towpath", "token", "add", "ada", "--tenant", "acme").stdout.decode()
    page = httpx.get(f"{project.url}/sign-in/", trust_env=False).text
    asset = re.search(r'"(/static/[^"]+)"', page)[1]
    assert httpx.get(project.url + asset, trust_env=False).status_code == 200
    return httpx.Client(
        base_url=f"{project.url}/api/v1/",
        headers={"Authorization": f"Bearer {token.strip()}"},
        event_hooks={"response": [expect_success]},
        timeout=60,
        trust_env=False,
    )


def expect_success(response):
    assert response.is_success, response.read()


def pass_files_between_web_and_worker(api):
    api.post("uploads/", files={"file": ("prices.csv", b"sku,cents\nA-1,3\nA-2,dear\n")})
    api.post("workflows/", json={"definition": WORKFLOW.format("uploaded", "uploads")})
    run = api.post("workflows/uploaded/run/").json()["id"]
    wait_for(lambda: api.get(f"runs/{run}/").json()["finished_at"], timeout=90)
    assert api.get(f"runs/{run}/").json()["status"] == "warning"
    assert "dear" in api.get(f"runs/{run}/rejects/").text

    export = api.get("runs/export.xlsx").json()["url"]
    wait_for(lambda: api.get(export).json()["file"], timeout=90)
    workbook = zipfile.ZipFile(io.BytesIO(api.get(api.get(export).json()["file"]).content))
    assert b"uploaded" in workbook.read("xl/worksheets/sheet1.xml")
    return run


def kill_a_worker_that_holds_a_body(project, api, warehouse):
    def find_bodies():
        return list(project.folder.glob("worker/tmp/*/*/prices.csv"))

    api.post("workflows/", json={"definition": WORKFLOW.format("called", "request")})
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
    with warehouse.transaction():
        warehouse.execute("LOCK prices")
        run = api.post("workflows/called/listener/", content=b"sku,cents\nB-1,5\n").json()["id"]
        wait_for(lambda: warehouse.execute(waiting).fetchone())
        (body,) = find_bodies()
        assert b"B-1" in body.read_bytes()
        (node,) = api.get(f"runs/{run}/nodes/").json()["results"]
        pid = int(node["worker"].rpartition(":")[2])
        assert pid in project.started["worker"].members()

        os.kill(pid, signal.SIGKILL)

        wait_for(lambda: not body.exists())
        api.post(f"runs/{run}/stop/")


def check_that_another_storage_is_refused(project):
    result = project.run("worker", TOWPATH_FILES_URL="", TOWPATH_LOG_LEVEL="ERROR")

    assert result.returncode == 1
    assert "the same TOWPATH_FILES_URL" in json.loads(result.stderr)["message"]


def check_logs(project, run, warehouse_url):
    outputs = [project.started[service].output for service in ("web", "worker", "beat")]
    assert [line for output in outputs for line in output.splitlines() if line[:1] != "{"] == []
    lines = [json.loads(line) for output in outputs for line in output.splitlines()]

    assert {"towpath", "celery.beat", "celery.app.trace"} <= {line["logger"] for line in lines}
    assert {(line["tenant_id"], line["step"]) for line in lines if line.get("run") == run} == {(1, "load")}
    ours = [project.variables[name] for name in ("POSTGRES_PASSWORD", "REDIS_PASSWORD", "SECRET_KEY")]
    for secret in (*ours, BUCKET_SECRET, httpx.URL(warehouse_url).password):
        assert secret not in "".join(outputs)


def restore_into_a_folder(project, backup):
    project.administer(f"DROP DATABASE {project.user} WITH (FORCE)")
    project.administer(f"CREATE DATABASE {project.user} OWNER {project.user}")
    files = project.folder / "migrate/work/files"

    result = project.run("migrate", "towpath", "restore", "-", input=backup, TOWPATH_FILES_URL=files.as_uri())

    assert result.returncode == 0, result.stderr
    assert {path.name for path in files.iterdir()} == {"exports", "payloads", "rejects", "site-id", "uploads"}
    assert b"dear" in next(files.glob("uploads/1/*")).read_bytes()
