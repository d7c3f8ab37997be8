"""Restarting the runs of one cause together, in the console, the site API and the command line."""

import json
import re
from html import unescape

import pytest
from click.testing import CliRunner
from django.utils import timezone

from apps.execution.actions.restart.service import restart_run
from apps.health.causes import list_causes
from apps.health.restart_cause import make_confirmation, restart_batch
from apps.ops.cli import main
from apps.permissions.members import command_line_member
from apps.permissions.models import AuditEvent
from apps.permissions.provision import create_tenant
from apps.runs.models import Run
from apps.tenants.models import Tenant
from apps.verification.models import Verification
from apps.workflows.models import Freshness
from tests.support.api import make_site_client
from tests.support.cast import LOAD_PRICES, PRICES, Warehouse, apply, connect, reload
from tests.support.pages import client_for
from tests.support.races import on_postgresql, race
from tests.support.running import run_now, start, work_off

APPEND_PRICES = LOAD_PRICES.replace("replace", "append")


@pytest.fixture
def runs(transactional_db, tmp_path):
    """A run in each of three tenants that failed for want of a file, which has since arrived."""
    failed = []
    for slug in "north", "south", "west":
        tenant = create_tenant(slug=slug)
        connect(tenant, "inbox", f"file://{tmp_path}")
        connect(tenant, "warehouse", f"sqlite:///{tmp_path}/{slug}.db")
        failed.append(run_now(apply(tenant, APPEND_PRICES)))
    (tmp_path / "prices.csv").write_text(PRICES)
    return failed


@pytest.fixture
def one_at_a_time(monkeypatch):
    monkeypatch.setattr("apps.health.restart_cause.BATCH_SECONDS", 0)


def read_form(response):
    return dict(re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', unescape(response.text)))


def count_restarts():
    return list(Run.objects.order_by("id").values_list("restarts", flat=True)[:3])


def confirm():
    [cause] = list_causes()
    return make_confirmation(cause)


def restart(confirmation, newest=False):
    refusals = []
    while confirmation:
        batch = restart_batch(confirmation=confirmation, find_actor=command_line_member, newest=newest)
        confirmation = batch.confirmation
        refusals += [one.refusal for one in batch.outcomes]
    return refusals


def test_the_console_restarts_in_batches_and_reports_at_the_end(runs, site_admin, one_at_a_time, tmp_path):
    Run.objects.filter(pk=runs[1].pk).update(is_routine=True)
    console, [cause] = client_for(site_admin), list_causes()
    url = f"/admin/causes/{cause.id}/restart/"
    listed = re.findall(r'id="jobs-row-(\d+)"', console.get(f"/admin/causes/{cause.id}/").text)
    page = console.get(url)
    assert (len(listed), "Restart 3 runs?" in page.text, count_restarts()) == (3, True, [0, 0, 0])
    restart_run(member=command_line_member(runs[0].tenant), run=runs[0])

    for remaining in "2 to go", "1 to go", "Restarted 2 runs":
        page = console.post(url, read_form(page))
        assert remaining in page.text
    work_off()

    assert re.search(rf'restarted already.*href="/t/north/runs/{runs[0].pk}/"', page.text, re.S)
    entries = AuditEvent.objects.filter(action="run.restart", actor="site-admin")
    assert sorted(entries.values_list("tenant__slug", flat=True)) == ["south", "west"]
    for run in runs:
        assert Warehouse(tmp_path / f"{run.tenant.slug}.db").query("SELECT count(*) FROM prices") == [(3,)]
    for gone in f"/admin/causes/{cause.id}/", url:
        assert "No workflow is failing for this cause any more" in console.get(gone).text


def test_a_second_click_restarts_nothing_even_if_the_runs_have_failed_again(runs, tmp_path):
    (tmp_path / "prices.csv").unlink()
    confirmation = confirm()
    assert restart(confirmation) == ["", "", ""]
    work_off()

    assert restart(confirmation) == ["It has been restarted already."] * 3
    assert count_restarts() == [1, 1, 1]
    assert restart(confirm()) == ["", "", ""]


@on_postgresql
def test_two_clicks_at_once_restart_each_run_once(runs):
    confirmation = confirm()

    first, second = race(lambda: restart(confirmation), lambda: restart(confirmation))

    assert (first + second).count("") == AuditEvent.objects.filter(action="run.restart").count() == 3
    assert count_restarts() == [1, 1, 1]


def test_a_run_is_left_if_a_later_one_does_its_work_or_its_workflow_has_changed(runs):
    confirmation = confirm()
    run_now(runs[0].workflow), start(runs[1].workflow)
    apply(runs[2].tenant, LOAD_PRICES)

    done, active, changed = restart(confirmation, newest=True)

    assert "later run has done its work" in done
    assert "later run of its workflow is active" in active
    assert "workflow has changed since it was shown" in changed
    assert count_restarts() == [0, 0, 0]


def test_a_run_is_left_if_it_is_risky_or_gone_or_its_tenant_is_suspended(runs):
    confirmation = confirm()
    runs[0].nodes.update(error_code="outcome_unknown")
    Run.objects.filter(pk=runs[1].pk).delete()
    Tenant.objects.filter(slug="west").update(suspended_at=timezone.now())

    risky, gone, suspended = restart(confirmation)

    assert "work may be done twice" in risky
    assert "does not exist" in gone
    assert "suspended" in suspended


def test_differences_are_one_cause_that_no_restart_is_offered_for(runs, site_admin):
    restart(confirm()), work_off()
    for run, missing in zip(runs, (1, 2), strict=False):
        Verification.objects.create(
            run=run,
            node=run.nodes.first(),
            workflow=run.workflow,
            verified_at=timezone.now(),
            missing=missing,
        )
    console, [cause] = client_for(site_admin), list_causes()
    url = f"/admin/causes/{cause.id}/"

    for page in console.get("/admin/"), console.get(url):
        assert "2 tenants: Verify found rows that differ from the source." in page.text
        assert f"{url}restart/" not in page.text
    assert len(re.findall(r'id="jobs-row-\d+"', page.text)) == 2
    assert "press Repair" in console.get(f"{url}restart/").text
    assert "press Repair" in CliRunner().invoke(main, ["cause", "restart", cause.id, "--yes"]).stderr
    assert make_confirmation(cause) == ""


def test_invalid_definitions_are_one_cause_that_links_to_the_workflows(runs, site_admin):
    restart(confirm()), work_off()
    for run in runs[:2]:
        Freshness.objects.filter(workflow=run.workflow).update(invalid_version=run.version_id)
    console, [cause] = client_for(site_admin), list_causes()
    url = f"/admin/causes/{cause.id}/"

    for page in console.get("/admin/"), console.get(url):
        assert "2 tenants: The workflow's definition is no longer valid." in unescape(page.text)
        assert f"{url}restart/" not in page.text
    assert f'href="/t/south/workflows/{runs[1].workflow.name}/"' in page.text
    assert [one["id"] for one in cause.describe()["runs"]] == [None, None]
    assert "correct its definition" in CliRunner().invoke(main, ["cause", "restart", cause.id]).stderr


def test_the_site_api_lists_causes_and_restarts_one(runs, site_admin, one_at_a_time):
    api, url = make_site_client(site_admin), "/api/v1/site/causes/restart/"
    [cause] = api.get("/api/v1/site/causes/").json()["results"]
    assert (cause["tenants"], cause["summary"]) == (3, "No file in connection inbox matches prices.csv.")
    assert [run["tenant"] for run in cause["runs"]] == ["west", "south", "north"]

    answer = cause
    for run, remaining in zip(runs, (2, 1, 0), strict=True):
        answer = api.post(url, {"confirmation": answer["confirmation"]}).json()
        assert (answer["results"], answer["remaining"]) == (
            [{"id": run.pk, "done": True, "refusal": ""}],
            remaining,
        )

    assert set(AuditEvent.objects.filter(action="run.restart").values_list("channel", flat=True)) == {"api"}
    for damaged in "", "12", "1:2:x", f"{'9' * 30}:0:1":
        assert api.post(url, {"confirmation": damaged}).status_code == 400


def test_the_command_line_asks_first_and_fails_if_a_run_is_refused(runs):
    def towpath(*words, answer=""):
        return CliRunner().invoke(main, ["cause", *words], input=answer)

    apply(runs[1].tenant, LOAD_PRICES)
    start(runs[0].workflow)
    [cause] = json.loads(towpath("list", "--json").stdout)
    assert re.search(rf"{cause['id']} +3 +3 +No file in connection inbox", towpath("list").stdout)
    assert re.search(rf"south +prices +{runs[1].pk} +No file", towpath("show", cause["id"]).stdout)
    assert (towpath("restart", cause["id"], answer="n\n").exit_code, count_restarts()) == (1, [0, 0, 0])

    result = towpath("restart", cause["id"], "--newest", answer="y\n")

    assert (result.exit_code, count_restarts(), reload(runs[1]).version.number) == (1, [0, 1, 1], 2)
    assert "Restarted 2 runs" in result.stdout
    assert f"Run {runs[0].pk} in north was left as it is. A later run" in result.stderr
    assert "towpath cause list" in towpath("restart", "nothing").stderr
