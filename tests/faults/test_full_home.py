"""The embedded set-up, with its database, broker and files on a disk that fills in the middle of a step."""

import json

import httpx
import psycopg

from benchmarks.soak.site import provision
from tests.support.cast import apply
from tests.support.depot import GATE
from tests.support.processes import Towpath
from tests.support.running import start, wait_until_ended
from tests.support.stack import embedded_only
from tests.support.waiting import wait_for

WRITE = {"connection": "depot", "writes": ["orders"], "run": f"INSERT INTO orders VALUES (1); {GATE}"}
WORKFLOW = {"name": "once", "steps": [{"id": "write", "sql": WRITE}]}


def save_until_refused(api):
    """The database's write-ahead log may have room of its own left."""
    for number in range(1000):
        definition = json.dumps(WORKFLOW | {"name": f"more-{number}"}) + f"\n#{' x' * 40_000}"
        if not (answer := api.post("workflows/", json={"definition": definition})).is_success:
            break
    return answer


@embedded_only
def test_the_site_says_that_it_is_full_and_goes_on_once_there_is_room(disk, postgres_url):
    with (
        Towpath(
            TOWPATH_HOME=disk.path / "home", TOWPATH_TICK_SECONDS=0.2, TOWPATH_IDLE_SECONDS=3600
        ) as towpath,
        psycopg.connect(postgres_url, autocommit=True) as depot,
    ):
        depot.execute("CREATE TABLE orders (id int); SELECT pg_advisory_lock(7)")
        tokens = provision(
            towpath, {"acme": {"connections": {"depot": postgres_url}, "workflows": [WORKFLOW]}}
        )
        site = towpath.up("--concurrency", 1)
        headers = {"Authorization": f"Bearer {tokens['acme']}"}
        with httpx.Client(
            base_url=f"{site.url}/api/v1/", headers=headers, trust_env=False, timeout=60
        ) as api:
            idle = site.members()
            run = api.post("workflows/once/run/").json()["id"]
            wait_for(lambda: depot.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount)
            # What the worker has added since is a spare, which ends by itself when it has been idle.
            lasting = {
                pid for pid, line in site.members().items() if pid in idle or "towpath-worker" not in line
            }

            disk.fill()
            refusal = save_until_refused(api)
            depot.execute("SELECT pg_advisory_unlock(7)")
            wait_for(lambda: depot.execute("SELECT FROM orders").rowcount)
            disk.free()

            assert (refusal.status_code, refusal.json()["code"]) == (503, "unavailable")
            for pk in (run, api.post("workflows/once/run/").json()["id"]):
                wait_for(lambda pk=pk: api.get(f"runs/{pk}/").json()["status"] == "success", timeout=60)
        assert depot.execute("SELECT FROM orders").rowcount == 2
        assert site.members().keys() >= lasting
        assert "disk is full" in site.output
        assert "Traceback" not in site.output


@embedded_only
def test_an_idle_worker_takes_work_while_the_temporary_folder_is_full(disk, acme, warehouse, portal_command):
    workflow = apply(acme, "name: tidy\nsteps: [{id: a, sql: {connection: warehouse, run: SELECT 1}}]")
    site = portal_command.up(TMPDIR=disk.path)
    disk.fill()

    assert wait_until_ended(start(workflow)).status == "success"
    assert "Traceback" not in site.output
