import json

import pytest

from apps.runs.models import Run
from tests.support.api import make_client
from tests.support.cast import PRICES, apply, reload
from tests.support.running import list_statuses, run_now, start, work_off

pytestmark = pytest.mark.django_db(transaction=True)

THREE_STEPS = """
    name: three
    steps:
      - {id: a, sql: {connection: warehouse, run: SELECT 1}}
      - {id: b, sql: {connection: warehouse, run: SELECT 1}}
      - {id: c, sql: {connection: warehouse, run: SELECT 1}}
"""


def test_restart_needs_no_body_and_keeps_the_earlier_attempt(prices, inbox, operator, viewer):
    (inbox / "prices.csv").unlink()
    run = run_now(prices)
    (inbox / "prices.csv").write_text(PRICES)
    client, url = make_client(operator), f"/api/v1/runs/{run.pk}/"

    assert make_client(viewer).post(f"{url}restart/").status_code == 403
    assert client.post(f"{url}restart/", {"node": 10**9}, format="json").status_code == 400
    assert client.post(f"{url}restart/").status_code == 202
    assert client.post(f"{url}restart/").status_code == 409
    work_off()

    assert (reload(run).status, reload(run).restarts) == ("success", 1)
    first, second = client.get(f"{url}nodes/").json()["results"]
    assert (second["previous"], "apps.engine.errors." in first["trace"]) == (first["id"], True)
    assert make_client(viewer).get(f"{url}nodes/").json()["results"][0]["trace"] is None


def test_only_an_ended_run_is_deleted(prices, tenant_admin, operator, outsider):
    url = f"/api/v1/runs/{start(prices).pk}/"
    assert make_client(tenant_admin).delete(url).status_code == 409
    work_off()

    statuses = [make_client(who).delete(url).status_code for who in (outsider, operator, tenant_admin)]

    assert (statuses, Run.objects.count()) == ([404, 403, 204], 0)


def test_a_range_of_steps_runs_alone(acme, warehouse, tenant_admin):
    apply(acme, THREE_STEPS)

    def post(body):
        return make_client(tenant_admin).post("/api/v1/workflows/three/run/", body, format="json")

    for wrong in {"step": "z"}, {"scope": "single_node"}, {"scope": "test", "range": {"start": "1"}}:
        assert post(wrong).status_code == 400, wrong
    started = post({"step": "b", "to_step": "c", "date": "2024-02-29"}).json()
    work_off()

    assert (started["scope"], started["for_date"]) == ("single_node", "2024-02-29")
    assert [step for step, status in list_statuses(Run.objects.get()).items() if status == "success"] == [
        "b",
        "c",
    ]


def test_the_command_line_stops_and_restarts_a_long_loop_in_few_lines(acme, warehouse, portal_command):
    loop = f"for_each: {{items: {list(range(30))}, as: n}}"
    step = f"{{id: each, {loop}, sql: {{connection: warehouse, run: SELECT * FROM later}}}}"
    run = start(apply(acme, f"name: long\nsteps: [{step}]"))
    tenant = ("--tenant", "acme")

    assert "Cancelled" in portal_command.run("stop", run.pk, *tenant).stdout
    failed = portal_command.run("restart", run.pk, *tenant, expect=1).stdout
    warehouse.query("CREATE TABLE later (a)")
    apply(acme, f"name: long\ndescription: Newer.\nsteps: [{step}]")
    fixed = portal_command.run("restart", run.pk, *tenant)
    tested = portal_command.run("run", "long", "--test", "--date", "2024-02-29", "--json", *tenant)

    assert ("each[" in failed, len(failed.splitlines()) < 30) == (True, True)
    assert ("30 iterations" in fixed.stdout, len(fixed.stdout.splitlines()) < 6) == (True, True)
    assert "This restarts v1. Add --newest to use v2" in fixed.stderr
    assert "A test: each step is rolled back." in tested.stderr
    assert [json.loads(tested.stdout)[key] for key in ("scope", "for_date")] == ["test", "2024-02-29"]
