"""What a release stored opens whole, and goes on loading. `make_snapshot.py` says how it was stored."""

import base64
import csv
import json
import shutil
import sqlite3
from contextlib import closing
from io import BytesIO
from zipfile import ZipFile

import httpx
import pyarrow.parquet as pq
import pytest

from tests.support import stack
from tests.upgrade.client import OTHER_TOKEN, REVOKED_TOKEN, Api
from tests.upgrade.snapshot import LOADS, SNAPSHOTS, read_tables, unpack
from tests.upgrade.workflows import DATABASES, SOURCE_FORMATS
from tests.upgrade.world import PASSWORD, open_world

LAST_RUN = 5_000
ALL = [1, 2, 3, 4, 5, 6, 7]
NOT_DELETED = [3, 4, 5, 6, 7]
# They are read back from a CSV file that the release wrote, in which every other row is all NULL.
COUNT_NOTES = "SELECT count(*), count(note) FROM notes"
# Using a token moves the first, the test moves the connections, and a worker's alias follows SECRET_KEY.
NOT_COMPARED = {"used_at", "url", "worker"}


@pytest.fixture
def world(tmp_path, postgres_server, mysql_server):
    with open_world(tmp_path / "data", postgres_server, mysql_server) as world:
        yield world


# Opening a site takes longer than all that is asked of it, so each is opened once.
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kept", [pytest.param("site", marks=stack.embedded_only), "backup"])
@pytest.mark.parametrize("snapshot", sorted(SNAPSHOTS.iterdir()), ids=lambda path: path.name)
def test_what_a_release_stored_opens_whole_and_goes_on_loading(snapshot, kept, world, towpath, tmp_path):
    facts = unpack(snapshot, tmp_path, world)
    if kept == "backup":
        shutil.rmtree(tmp_path / "home")
        assert "could not be read" not in towpath.run("restore", "backup.zip").stdout
    else:
        # As when the newest runs were deleted. Stamped rows and undo journals still have their ids.
        with closing(sqlite3.connect(tmp_path / "home/private/towpath.sqlite3")) as portal, portal:
            portal.execute("UPDATE sqlite_sequence SET seq = ? WHERE name = 'runs_run'", [LAST_RUN])
    server = towpath.up("--concurrency", 2)
    api = Api(server.url)

    check_answers(api, facts)
    check_access(server.url, facts)
    assert api.ask("GET", f"exports/{facts['export']}/file/").content == base64.b64decode(facts["workbook"])
    assert read_health(api, facts["failed"]) == "failing"
    check_unfinished_runs(api, world, facts, is_restored=kept == "backup")
    assert read_health(api, facts["failed"]) == "ok"
    check_rejected_rows(api, world, facts)
    [read] = api.run("read-notes")
    assert read["id"] > LAST_RUN or kept == "backup"
    assert world.query("staging", COUNT_NOTES) == [(5, 3)]

    # One target is undone straight after the upgrade, and the other from under a newer load.
    first, second = ("postgresql", "sqlite") if kept == "site" else ("sqlite", "postgresql")
    undo(api, facts["runs"][1][f"into-{first}"])
    assert read_tables(world, first) == facts["tables"][0][first]
    world.pass_day(3)
    newer = dict(zip(LOADS, api.run(*LOADS), strict=True))
    check_targets(world)
    undo(api, newer[f"into-{second}"])
    assert read_tables(world, second) == facts["tables"][1][second]
    undo(api, facts["runs"][1][f"into-{second}"])
    assert read_tables(world, second) == facts["tables"][0][second]
    api.run(*LOADS)
    check_targets(world)
    assert "Traceback" not in server.output


def read_health(api, run):
    return api.get(f"status/?workflow={run['workflow']}")["results"][0]["health"]


def undo(api, run):
    api.finish(api.post(f"runs/{run['id']}/undo/"))


def check_answers(api, facts):
    """The API may say more than the release did, but nothing less or else."""
    differences, queued = [], facts["queued"]["workflow"]  # Its run has moved on.
    for path, released in facts["answers"].items():
        if path == f"workflows/{queued}/":
            continue
        today = api.get(f"{path}?limit=1000")
        if path in ("runs/", "audit/"):
            known = {row["id"] for row in released["results"]}
            today["results"] = [row for row in today["results"] if row["id"] in known]
        if path == "workflows/":
            for answer in (released, today):
                answer["results"] = [row for row in answer["results"] if row["name"] != queued]
        differences += find_differences(released, today, path)
    assert not differences, "\n".join(differences[:40])


def find_differences(released, today, place):
    if isinstance(released, dict) and isinstance(today, dict):
        for key in released.keys() - NOT_COMPARED:
            yield from find_differences(released[key], today.get(key, "missing"), f"{place} {key}")
    elif isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        for index, pair in enumerate(zip(released, today, strict=True)):
            yield from find_differences(*pair, f"{place} {index}")
    elif released != today:
        yield f"{place}: {released!r} has become {today!r}"


def check_access(url, facts):
    assert Api(url, REVOKED_TOKEN).call("GET", "runs/").status_code == 401
    assert Api(url, OTHER_TOKEN).get("runs/")["results"] == []
    with httpx.Client(base_url=url, follow_redirects=True, timeout=120, trust_env=False) as browser:
        form = browser.get("/t/acme/").url
        login = {"login": "ada", "password": PASSWORD, "csrfmiddlewaretoken": browser.cookies["csrftoken"]}
        assert browser.post(form, data=login).url.path == "/t/acme/"
        for run in (facts["failed"], facts["runs"][0]["rejects"], facts["runs"][1]["flow"]):
            page = browser.get(f"/t/acme/runs/{run['id']}/")
            assert page.status_code == 200
            assert run["workflow"] in page.text


def check_unfinished_runs(api, world, facts, *, is_restored):
    queued, failed = api.wait(facts["queued"]), facts["failed"]
    (world.inbox / "late.csv").write_text("id\n1\n")
    for run in (queued, failed) if is_restored else (failed,):
        # After a restore, someone has to choose the step.
        node = api.get(f"runs/{run['id']}/nodes/")["results"][-1]
        api.finish(api.post(f"runs/{run['id']}/restart/", **{"node": node["id"]} if is_restored else {}))
    assert queued["error_code"] == ("restored" if is_restored else "")
    assert world.list_ids("staging", "posted") == [1, 2]
    assert world.list_ids("staging", "before_failure") == [2, 3, 4, 5]
    assert world.list_ids("staging", "after_failure") == [1]


def check_rejected_rows(api, world, facts):
    world.query("staging", "DELETE FROM rules")
    for name in ("rejects", "masked_rejects"):
        run = facts["runs"][0][name]
        with ZipFile(BytesIO(api.ask("GET", f"runs/{run['id']}/rejects/download/").content)) as download:
            assert b"fragile" in download.read("rejected-rows.csv")
        assert world.list_ids("staging", name) == [1, 2, 4, 5]
        api.finish(api.post(f"runs/{run['id']}/rejects/reload/"))
        assert world.list_ids("staging", name) == [1, 2, 3, 4, 5]


def check_targets(world):
    expected = {("staging", name): ALL for name in ("rejects", "masked_rejects", "looped")}
    expected |= {("staging", f"from_{name}"): [0, *ALL] for name in (*DATABASES, *SOURCE_FORMATS)}
    expected |= {("staging", "moved_from"): [1, 2, 3, 4], ("staging", "moved_to"): [5, 6, 7]}
    for name in DATABASES:
        expected |= {(name, table): ALL for table in ("appended", "by_id", "by_run")}
        expected |= {(name, table): NOT_DELETED for table in ("merged", "replaced")}
        expected |= {(name, "drops"): [0, 0, 0, *ALL], (name, "merged_drops"): [0, *ALL]}
    assert {place: world.list_ids(*place) for place in expected} == expected

    for rows in (
        csv.DictReader((world.outbox / "orders.csv").read_text().splitlines()),
        map(json.loads, (world.outbox / "orders.jsonl").read_text().splitlines()),
        pq.read_table(world.outbox / "orders.parquet").to_pylist(),
    ):
        assert sorted(int(row["id"]) for row in rows) == ALL
    assert world.query("staging", COUNT_NOTES) == [(7, 4)]
