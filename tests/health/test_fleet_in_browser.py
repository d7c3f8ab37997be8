import re
from datetime import timedelta
from textwrap import dedent

import psycopg
from playwright.sync_api import expect

from apps.permissions.members import command_line_member
from apps.permissions.provision import create_tenant
from apps.portal.demo.backdate import backdate
from apps.runs.models import Run
from apps.workflows.schedules import switch_schedule
from tests.health.fleet import add_tenants
from tests.support.cast import PRICES, apply, connect
from tests.support.health import put_off_slots
from tests.support.pages import sign_in
from tests.support.running import run_now, work_off

ORDERS = """
    name: orders
    expect: {max_age: 26h}
    schedule: {every: 24h, enabled: true}
    steps:
      - id: load
        copy:
          from: %s
          to: {connection: warehouse, table: orders, mode: %s}
"""
NEW_FILES = (
    dedent(ORDERS % ("{connection: source, path: '*.csv'}", "append")) + "      incremental: {files: true}"
)
WHOLE_FILE = ORDERS % ("{connection: source, path: orders.csv}", "replace")
QUERY = ORDERS % ("{connection: source, query: SELECT 1 AS id}", "replace")
ASKS_BEFORE_LEAVING = "!dispatchEvent(new Event('beforeunload', {cancelable: true}))"


def test_each_kind_of_trouble_is_two_clicks_from_fleet(
    page, page_problems, live_server, site_admin, postgres_url, tmp_path, monkeypatch
):
    def load_three_days_ago(slug, source, url=f"file://{tmp_path}"):
        tenant = create_tenant(slug=slug, name=slug.capitalize())
        connect(tenant, "source", url)
        connect(tenant, "warehouse", f"sqlite:///{tmp_path}/{slug}.db")
        backdate(run := run_now(apply(tenant, source)), timedelta(days=3))
        assert run.status == "success", run.error
        return run.workflow

    def alter_role(statement):
        with psycopg.connect(postgres_url, autocommit=True) as database:
            database.execute(statement)

    (tmp_path / "orders.csv").write_text(PRICES)
    alter_role("CREATE ROLE fleet_reader LOGIN PASSWORD 'a-secret'")
    as_reader = re.sub("//.*@", "//fleet_reader:a-secret@", postgres_url)
    locked_out = [load_three_days_ago(slug, QUERY, as_reader) for slug in ("expired", "lapsed")]
    alter_role("ALTER ROLE fleet_reader VALID UNTIL '2001-01-01'")
    assert [run_now(workflow).status for workflow in locked_out] == ["failed", "failed"]
    assert run_now(load_three_days_ago("late", NEW_FILES)).status == "no_work"
    assert run_now(load_three_days_ago("repeated", WHOLE_FILE)).status == "success"
    off = load_three_days_ago("off", WHOLE_FILE)
    switch_schedule(member=command_line_member(off.tenant), workflow=off, enabled=False)
    add_tenants(45, names=("customers", "orders", "{}-own"), prefix="a")
    put_off_slots()

    sign_in(page, live_server.url + "/", site_admin)
    expect(page.get_by_role("heading", name="5 of 50 tenants need attention")).to_be_visible()
    expect(page.get_by_text("a-000-own")).to_be_visible()
    for tenant, health, cause in (
        ("Expired", "Failing", 'password authentication failed for user "fleet_reader"'),
        ("Late", "Stale", "nothing new to load"),
        ("Repeated", "Stale", "loaded the same file again"),
        ("Off", "Stale", "schedule was switched off by Command line"),
    ):
        cell = page.get_by_role("link", name=f"{tenant}, orders: {health}, data from")
        expect(cell).to_contain_text("3 d")
        expect(cell).to_be_in_viewport()
        cell.click()
        expect(page).to_have_url(re.compile(f"/t/{tenant.lower()}/"))
        expect(page.get_by_text(cause).first).to_be_in_viewport()
        page.go_back()

    page.set_viewport_size({"width": 390, "height": 800})
    page.get_by_role("link", name="3 Stale").press("Enter")
    expect(page.locator(".tp-board tbody")).to_have_count(3)
    expect(page.get_by_role("link", name="3 Stale")).to_be_focused()
    page.get_by_label("Search by tenant or workflow").fill("rep")
    expect(page.locator(".tp-board tbody")).to_have_count(1)

    alter_role("ALTER ROLE fleet_reader VALID UNTIL 'infinity'")
    monkeypatch.setattr("apps.health.restart_cause.BATCH_SECONDS", 0)
    page.get_by_role("link", name="2 tenants: source refused the user or password").click()
    page.get_by_role("link", name="Restart all 2 runs").click()
    assert not page_problems
    page.route("**/restart/", lambda r: r.abort() if "hx-request" in r.request.headers else r.continue_())
    page.get_by_role("button", name="Restart 2 runs").click()
    expect(page.locator("#tp-stale")).to_be_visible()  # The second batch was lost on the way.
    expect(page.get_by_text("1 restarted, 1 to go")).to_be_visible()
    assert page.evaluate(ASKS_BEFORE_LEAVING)
    page_problems.clear()
    page.unroute_all()
    page.get_by_role("button", name="Continue").click()
    expect(page.get_by_role("heading", name="Restarted 2 runs")).to_be_visible()
    assert not page.evaluate(ASKS_BEFORE_LEAVING)
    work_off()
    alter_role("DROP ROLE fleet_reader")
    assert list(Run.objects.filter(restarts=1).values_list("status", flat=True)) == ["success", "success"]
