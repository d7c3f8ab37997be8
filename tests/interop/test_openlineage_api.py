import gzip
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import httpx
import pytest
from openlineage.client import OpenLineageClient
from openlineage.client.event_v2 import Job, RunEvent, RunState
from openlineage.client.event_v2 import Run as Reported
from openlineage.client.facet_v2 import error_message_run, parent_run
from openlineage.client.transport.http import HttpConfig, HttpTransport
from rest_framework.test import APIClient

from apps.core.db.locks import lock_run
from apps.engine.programs.catalog import Command, Programs
from apps.execution.actions.restart.service import restart_run
from apps.execution.orchestration.advance import finish_node
from apps.execution.orchestration.finish import Outcome
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.openlineage import make_reporting_environment
from apps.interop.openlineage.intake import mark_silent_runs
from apps.permissions.tokens import create_token
from apps.runs.models import Run
from apps.runs.status import Status
from apps.runs.web.run_page import VIEWS
from tests.portal.access_table import API, TENANT
from tests.portal.test_access import list_keys
from tests.portal.test_access import send as visit
from tests.support.api import make_client
from tests.support.cast import apply, reload
from tests.support.openlineage import make_event, send
from tests.support.pages import client_for
from tests.support.running import read_log, run_now, start, work_off

URL = "/api/v1/lineage"
BUILD = "name: build\nsteps:\n  - id: dbt\n    command: {name: dbt}\n"
PROGRAM = """
import os, sys, uuid
from openlineage.client import OpenLineageClient
from openlineage.client.event_v2 import Job, Run, RunEvent, RunState
from openlineage.client.facet_v2 import parent_run as p
space, job, uid = os.environ["OPENLINEAGE_PARENT_ID"].split("/")
run = Run(str(uuid.uuid4()), {"parent": p.ParentRunFacet(p.Run(uid), p.Job(space, job))})
OpenLineageClient().emit(
    RunEvent(eventType=RunState.FAIL, eventTime="2026-03-01T02:00:00Z", run=run, job=Job(space, "model"))
)
print(os.environ["OPENLINEAGE_API_KEY"])
"""


def install(settings, program):
    settings.TOWPATH_PROGRAMS = Programs(commands={"dbt": Command(run=(sys.executable, "-c", program))})


def test_real_clients_report_through_gunicorn(portal_command, operator, acme, settings):
    web = portal_command.start("web", "--port", "0")
    web.wait_until_ready()
    url, token = web.url.rstrip("/"), create_token(member=operator)[1]
    config = {"url": url, "compression": "gzip", "auth": {"type": "api_key", "apiKey": token}}
    client = OpenLineageClient(transport=HttpTransport(HttpConfig.from_dict(config)))
    dag, task = str(uuid4()), str(uuid4())
    facets = {
        "parent": parent_run.ParentRunFacet(parent_run.Run(dag), parent_run.Job("air", "nightly")),
        "errorMessage": error_message_run.ErrorMessageRunFacet("No such table", "python"),
    }
    for state in (RunState.START, RunState.FAIL):
        for run, name in ((Reported(dag), "nightly"), (Reported(task, facets), "load")):
            client.emit(
                RunEvent(eventType=state, eventTime="2026-03-01T02:00:00Z", run=run, job=Job("air", name))
            )
    run = Run.objects.get()
    assert (run.status, run.error_step, run.error) == ("failed", "load", "No such table")

    def post_chunked(index):
        packed = gzip.compress(json.dumps([make_event(f"t{index}", parent="many", rows=1)]).encode())
        headers = {"Authorization": f"Bearer {token}", "Content-Encoding": "gzip"}
        chunks = iter([packed[:20], packed[20:]])
        return httpx.post(f"{url}{URL}/batch", content=chunks, headers=headers, trust_env=False).status_code

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(post_chunked, range(8))) == {204}
    assert Run.objects.get(workflow_name="many").loaded == 8

    settings.TOWPATH_URL = url
    install(settings, PROGRAM)
    run = run_now(apply(acme, BUILD))
    assert run.status == "success", read_log(run)
    assert list(run.nodes.values_list("path", "status")) == [("dbt", "success"), ("dbt/model", "failed")]
    assert "tps_" not in str(read_log(run))


def test_a_steps_key_is_good_only_for_reports_while_it_runs(transactional_db, acme, operator, settings):
    settings.TOWPATH_URL = "http://127.0.0.1"
    install(settings, "pass")
    run = start(apply(acme, BUILD))
    node = claim_node("default")
    key = make_reporting_environment(node)["OPENLINEAGE_API_KEY"]
    client = APIClient(headers={"Authorization": f"Bearer {key}"})

    assert client.post(URL, make_event("model", rows=5), format="json").status_code == 200
    assert client.get("/api/v1/runs/").status_code == 401
    assert (Run.objects.get().loaded, run.nodes.get(path="dbt/model").loaded) == (0, 5)

    with lock_run(run.tenant_id, run.pk) as now:
        finish_node(node, Outcome(Status.FAILED, error_code="program_failed"), now)
    assert client.post(URL, make_event("late"), format="json").status_code == 401
    mark_silent_runs()
    assert run.nodes.get(path="dbt/model").error_code == "silent"
    assert "model" in client_for(operator).get(f"/t/acme/runs/{run.pk}/").text
    restart_run(member=operator, run=run)
    work_off()
    assert reload(run).status == "success"


@pytest.mark.parametrize(
    ("body", "encoding", "status"),
    [
        (b"{", "", 400),
        (b"[]", "", 400),
        (b"[" * 100_000, "", 400),
        (b'{"run": {"runId": "a"}, "job": {"name": "a"}, "eventTime": "noon"}', "", 400),
        (b"{}", "gzip", 400),
        (gzip.compress(b" " * 17 * 2**20), "gzip", 413),
    ],
    ids=["cut", "array", "deep", "time", "unpacked", "large"],
)
def test_a_bad_body_is_refused(operator, body, encoding, status):
    headers = {"Content-Encoding": encoding}
    response = make_client(operator).post(URL, body, content_type="application/json", headers=headers)

    assert response.status_code == status
    assert not Run.objects.exists()


def test_a_batch_keeps_its_good_events_in_the_tokens_tenant(operator, outsider):
    answer = make_client(operator).post(f"{URL}/batch", [{}, make_event("a")], format="json").json()
    outsider.role = operator.role
    send(outsider, make_event("a", "FAIL"))

    assert [one["index"] for one in answer["failed_events"]] == [0]
    assert dict(Run.objects.values_list("tenant__slug", "status")) == {"acme": "running", "globex": "failed"}


def test_every_page_and_call_works_or_says_why_not(tenant_admin, warehouse):
    for root in ("dag", "going"):
        send(tenant_admin, make_event(f"{root}-sql", "FAIL", parent=f"{root}-task", rows=3, error="broke"))
        send(tenant_admin, make_event(f"{root}-task", "FAIL", parent=root))
    send(tenant_admin, make_event("dag", "FAIL"))
    run, going = Run.objects.order_by("external_id")
    ids = {"workflow": "dag", "run": run.pk, "active_run": going.pk, "hidden_run": going.pk}
    ids |= {"node": run.nodes.first().pk, "hidden_workflow": "going", "workflow_ids": run.workflow_id}
    views = [("GET", f"runs/{{run}}/?view={view}", ()) for view in VIEWS]
    broken = []

    for prefix, client, rows in (
        ("/t/acme/", client_for(tenant_admin), [*TENANT, *views]),
        ("/api/v1/", make_client(tenant_admin), API),
    ):
        client.raise_request_exception = False
        for row in rows:
            is_near = list_keys(row) or re.match("$|runs|workflows|monitoring|jobs|schedules", row[1])
            if is_near and list_keys(row) <= ids.keys():
                response = visit(client, prefix, row, ids)
                is_start = response.status_code == 202 and "export" not in row[1]
                if response.status_code >= 500 or is_start:
                    broken.append(f"{row[0]} {prefix}{row[1]}: {response.exc_info}")

    assert broken == []
    for path in (f"runs/{going.pk}/stop/", f"runs/{run.pk}/restart/", "workflows/dag/run/"):
        assert "another tool" in make_client(tenant_admin).post(f"/api/v1/{path}").json()["detail"]
