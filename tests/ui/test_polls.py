"""What a poll notices, what it costs, and whom it tells."""

import pickle
import re
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from django_tables2.rows import BoundRow

from apps.agents.tokens import set_remote
from apps.alerts.incidents import open_incident
from apps.alerts.models import Kind, Mute
from apps.cdc.models import Subscription
from apps.execution.actions.delete import delete_run
from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.undo import undo_run
from apps.execution.agents import LOST_AFTER
from apps.execution.models import ProcessHeartbeat
from apps.exports.models import Export
from apps.nodes.models import Node
from apps.ops.tenants.suspension import suspend_tenant
from apps.permissions.members import command_line_member, remove_member, set_member
from apps.permissions.models import Role
from apps.runs.models import Run
from apps.runs.notes import set_note
from apps.tenants.models import Tenant
from apps.ui.live import pace as pacing
from apps.ui.live import polls, renderings
from apps.ui.panels import BACKSTOP_SECONDS, Panel, fragments
from apps.workflows.agents import save_agent
from apps.workflows.models import Agent, Freshness
from apps.workflows.services import apply_workflow
from tests.portal.test_access import WORKFLOW, add_export, ids  # noqa: F401
from tests.support.cast import LOAD_PRICES, apply, connect, join
from tests.support.full_site import add_worker
from tests.support.open_page import OpenPage, forget_renderings
from tests.support.pages import add_log, add_node, add_run, add_workflow, client_for
from tests.support.races import held, on_postgresql
from tests.support.running import run_now, start, work_off
from tests.support.slots import add_subscription


@pytest.fixture(autouse=True)
def unpaced(monkeypatch):
    forget_renderings()
    monkeypatch.setattr(polls, "SHARED_SECONDS", 0)
    monkeypatch.setattr(pacing, "RENDERING_SHARE", 1e9)


@pytest.fixture
def drawn(monkeypatch):
    """The ids of the panels that have been rendered."""
    names, draw = [], Panel.draw
    monkeypatch.setattr(Panel, "draw", lambda panel: names.append(panel.id) or draw(panel))
    return names


def open_page(who, route, site="/t/acme/"):
    client = client_for(who)
    page = OpenPage(client.get, site + route)
    page.client = client
    page.catch_up()
    return page


def change(run, **values):
    Run.objects.filter(pk=run.pk).update(**values)


LIVE_PAGES = {
    "/t/acme/": (
        *("pages/{page}/", "audit/", "exports/{export}/", "tables/{table}/", "monitoring/workflows/prices/"),
        *("workflows/prices/", "runs/backfills/{backfill}/", "runs/{run}/?runs=1", "runs/{active_run}/"),
    ),
    "/admin/": ("", "runs/", "alerts/", "locks/", "tasks/", "schedules/", "monitoring/", "agents/"),
}


def list_subclasses(kind):
    return {one for child in kind.__subclasses__() for one in (child, *list_subclasses(child))}


def test_a_quiet_poll_of_any_panel_renders_nothing(request, acme, site_admin, monkeypatch):
    keys, client = request.getfixturevalue("ids"), client_for(site_admin)
    Export.objects.update(state="writing", owner=site_admin)
    apply(acme, WORKFLOW.replace("schedule: {every: 1h}", "after: {workflows: [prices]}") % ("next", "lake"))
    add_worker()
    # The clock moves only by a panel's own pause, which its rendering must outlast.
    now, pause, kinds, polled, draw = time.time() + 3600, 0, [], set(), Panel.draw
    monkeypatch.setattr(polls, "time", SimpleNamespace(time=lambda: now + pause))
    monkeypatch.setattr(Panel, "draw", lambda panel: kinds.append(type(panel)) or draw(panel))

    for url in (site + route.format(**keys) for site, routes in LIVE_PAGES.items() for route in routes):
        page, pause = OpenPage(client.get, url), 0
        page.catch_up()
        polled.update(kinds)
        kinds.clear()
        ProcessHeartbeat.objects.update(seen_at=F("seen_at") + timedelta(seconds=5))
        for name, panel in page.panels.items():
            pause = panel.every
            with CaptureQueriesContext(connection) as queries:
                assert (page.poll([name]), kinds) == ({}, []), url
            assert len(queries) <= 5, url
            assert len(page.response.serialize()) < 800

    # The other panels have the watches of one of these. Leftovers never polls.
    ours = {kind for kind in list_subclasses(Panel) if kind.__module__.startswith("apps.")}
    tried = {kind.watches for kind in polled}
    assert {kind.__name__ for kind in ours if kind.watches not in tried} == {"Grid", "Leftovers"}


def test_agents_and_health_follow_processes_and_queues(acme, prices, viewer, site_admin):
    add_worker()
    agents = open_page(viewer, "agents/")
    processes, health = (open_page(site_admin, route, "/admin/") for route in ("agents/", "monitoring/"))

    far = save_agent(name="far", tenants=[acme])
    set_remote(agent=far, is_remote=True)
    assert "Not started" in agents.catch_up()
    later = timezone.now() + timedelta(hours=1)
    Agent.objects.filter(pk=far.pk).update(seen_at=later)
    assert "far has not contacted" in agents.catch_up()
    save_agent(name="far", tenants=[])
    assert "agents-row" in (sent := agents.catch_up()) and "far" not in sent

    start(prices)
    nodes = Node.objects.exclude(ready_at=None)
    nodes.update(ready_at=later)
    health.catch_up()
    nodes.update(ready_at=timezone.now())
    assert "1 ready" in health.catch_up()
    nodes.update(ready_at=None, lease_until=later)
    assert "1 of 4 at once" in health.catch_up()

    agents.catch_up(), processes.catch_up()
    ProcessHeartbeat.objects.update(seen_at=timezone.now() - LOST_AFTER)
    assert "Not answering" in agents.catch_up()
    assert processes.catch_up().count("Not answering") == 2
    assert "None" in health.catch_up()
    ProcessHeartbeat.objects.all().delete()
    assert "No worker or scheduler is running" in processes.catch_up()


def test_a_slot_shows_what_its_guard_finds(prices, viewer):
    add_subscription(prices)
    pages = [open_page(viewer, route) for route in ("workflows/prices/", "tasks/")]

    Subscription.objects.update(retained=7_000_000, measured_at=timezone.now())

    assert all("7 MB of 10 GB" in page.catch_up() for page in pages)


def test_an_exports_progress_goes_to_its_owner_alone(acme, prices, operator):
    add_run(prices)
    export = add_export(operator)
    Export.objects.update(state="writing", total=9)
    page = open_page(operator, f"exports/{export.pk}/")

    Export.objects.update(written=4)
    assert "Written 4 of 9 rows" in page.catch_up()

    colleague = open_page(join(acme, "colleague", "operator"), "")
    page.get, page.rights = colleague.get, colleague.rights
    assert page.poll() == {"go": "/t/acme/"}


@pytest.mark.django_db(transaction=True)
def test_a_list_follows_all_that_happens_to_a_run(acme, inbox, prices, tenant_admin, viewer):
    prices = apply(acme, LOAD_PRICES + "    undo: 1\n")
    rows = (inbox / "prices.csv").rename(inbox / "later.csv")
    page = open_page(viewer, "runs/?columns=id,workflow,status,note,records")

    run = start(prices)
    assert "Queued" in page.catch_up()
    work_off()
    assert "Failed" in page.catch_up()
    # Later runs that the list hides leave this one far from the newest.
    for _ in range(51):
        add_run(prices, scope="test")
    page.catch_up()

    set_note(tenant_admin, run, "Asked finance")
    assert "Asked finance" in page.catch_up()
    rows.rename(inbox / "prices.csv")
    restart_run(member=tenant_admin, run=run)
    work_off()
    assert "Success" in page.catch_up()
    own_page = open_page(viewer, f"runs/{run.pk}/")
    undo_run(member=tenant_admin, run=Run.objects.get(pk=run.pk))
    work_off()
    assert "undone" in own_page.catch_up().lower()
    assert "Undone" in page.catch_up()
    delete_run(member=tenant_admin, run=Run.objects.get(pk=run.pk))
    assert "No jobs" in page.catch_up()
    assert own_page.poll() == {"go": "/t/acme/runs/"}
    assert "has been deleted" in own_page.client.get("/t/acme/runs/").text


@pytest.mark.django_db(transaction=True)
def test_a_failed_runs_page_follows_a_retry_with_its_log(inbox, prices, operator, viewer):
    rows = (inbox / "prices.csv").rename(inbox / "later.csv")
    run = run_now(prices)
    page = open_page(viewer, f"runs/{run.pk}/")
    rows.rename(inbox / "prices.csv")

    restart_run(member=operator, run=run)
    assert "operator restarted" in page.catch_up()
    assert page.panels["summary"].every == 1
    work_off()
    sent = page.catch_up()
    assert ("Success" in sent, "operator restarted" in sent) == (True, False)


def test_a_rename_shows_in_lists_and_closes_the_old_address(acme, prices, viewer):
    add_run(prices)
    runs, own_page = open_page(viewer, "runs/"), open_page(viewer, "workflows/prices/")

    source = prices.version.source.replace("name: prices", "name: costs")
    apply_workflow(member=command_line_member(acme), source=source, workflow=prices)

    sent = runs.catch_up()
    assert ("jobs-card-costs" in sent, "Select costs #" in sent) == (True, True)
    assert own_page.poll() == {"go": "/t/acme/workflows/"}


def test_moving_counts_are_rendered_once_for_a_role_and_send_only_rows(acme, prices, drawn):
    for _ in range(30):
        add_run(prices)
    run = add_run(prices, "running")
    pages = [open_page(join(acme, name, "operator"), "runs/?columns=id,records") for name in ("ann", "bob")]
    for page in pages:
        page.catch_up()
    drawn.clear()

    change(run, loaded=4321, received=4321)

    for sent in [page.catch_up() for page in pages]:
        assert "4,321" in sent
        assert "card" not in sent
        assert len(sent) < len(pages[0].html) / 10
    assert drawn == ["jobs"]


def test_a_shared_rendering_holds_nothing_of_another_user(acme, prices, operator):
    other = join(acme, "other", "operator")
    Role.objects.filter(tenant=acme, name="viewer").update(own_runs_only=True)
    limited = [join(acme, name, "viewer") for name in ("ann", "bob")]
    routes = {operator: "runs/?mine=1", other: "runs/?mine=1", **dict.fromkeys(limited, "runs/")}
    pages = {member: open_page(member, route) for member, route in routes.items()}

    runs = {member: add_run(prices, starter=member.user).pk for member in pages}

    for member, page in pages.items():
        assert re.findall(r'id="jobs-row-(\d+)"', page.catch_up()) == [str(runs[member])]

    # A form that came in a poll can be sent by the second user, though it was rendered for the first.
    homes = [open_page(member, "") for member in (operator, other)]
    add_workflow(acme, "orders")
    for home in homes:
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', home.catch_up())[1]
        home.client.handler.enforce_csrf_checks = True
        sent = home.client.post("/t/acme/workflows/orders/run/", {"csrfmiddlewaretoken": token})
        assert sent.status_code == 302


def test_a_poll_tells_nothing_of_other_tenants_or_hidden_types(acme, globex, prices, viewer, tmp_path, drawn):
    connect(globex, "warehouse", f"sqlite:///{tmp_path}/theirs.db")
    theirs, hidden = add_workflow(globex, "orders"), add_workflow(acme, "pay", "warehouse")
    viewer.role.grants.filter(type="warehouse").delete()
    pages = [open_page(viewer, route) for route in ("", "runs/")]
    for page in pages:
        page.catch_up()
    drawn.clear()

    add_run(theirs, "running")
    assert ([page.poll() for page in pages], drawn) == ([{}, {}], [])
    add_run(hidden, "failed")
    assert [page.poll() for page in pages] == [{}, {}]


@pytest.mark.django_db(transaction=True)
def test_a_workflow_turns_stale_by_the_clock_and_the_backstop_finds_the_rest(
    acme, prices, viewer, monkeypatch
):
    run = run_now(apply(acme, LOAD_PRICES + "    expect: {max_age: 1h}\n"))
    page = open_page(viewer, "")
    Freshness.objects.update(stale_at=timezone.now() - timedelta(seconds=1))
    assert "1 stale" in page.catch_up()

    change(run, error="Changed by hand")
    assert page.catch_up() == ""
    later = SimpleNamespace(time=lambda: time.time() + BACKSTOP_SECONDS)
    newer = open_page(viewer, "?unused")
    assert "Changed by hand" in newer.html
    assert newer.catch_up() == ""  # An older rendering does not replace a newer page.
    change(run, error="Changed again")
    monkeypatch.setattr(polls, "time", later)
    assert "Changed again" in page.catch_up()


def test_a_mute_that_runs_out_shows_at_once(prices, viewer):
    now = timezone.now()
    open_incident(prices, Kind.LATE, "It has not started.", now)
    Mute.objects.create(workflow=prices, until=now + timedelta(hours=1))
    page = open_page(viewer, "")
    assert "It has not started." not in page.html

    Mute.objects.update(until=now)

    assert "It has not started." in page.catch_up()


def test_a_change_that_comes_while_rendering_and_is_taken_back_does_not_stay(prices, viewer, monkeypatch):
    run, draw = add_run(prices, "running"), Panel.draw
    nodes = Node.objects.filter(pk=add_node(run, "brief_step", "running").pk)
    page = open_page(viewer, "tasks/")
    [panel] = page.panels.values()
    panel.has_changed = True
    add_run(prices)

    with monkeypatch.context() as patches:
        patches.setattr(Panel, "draw", lambda one: nodes.update(lease_until=timezone.now()) and draw(one))
        assert "brief_step" in str(page.poll())
    nodes.update(lease_until=None, status="success")

    assert "Nothing is running" in page.catch_up()


def test_what_is_kept_of_a_row_does_not_grow_with_its_record(prices, viewer):
    add_run(prices, parameters={"ids": "7" * 100_000})
    open_page(viewer, "runs/")

    assert 0 < len(pickle.dumps(fragments._cache)) < 10_000


@pytest.mark.parametrize("address", ["runs/", ""])
def test_a_page_renders_only_the_rows_that_changed_for_its_role(acme, prices, viewer, operator, address):
    runs, get_cell = [add_run(prices) for _ in range(3)], BoundRow.get_cell

    def load(member):
        with patch.object(BoundRow, "get_cell", autospec=True, side_effect=get_cell) as spy:
            html = client_for(member).get(f"/t/acme/{address}").text
        return {call.args[0].record for call in spy.call_args_list}, html

    everything, _ = load(viewer)
    assert everything >= set(runs)
    assert load(join(acme, "second-viewer", "viewer"))[0] == set()
    assert load(operator)[0] == everything

    Run.objects.filter(pk=runs[0].pk).update(status="failed", error="Unwatched, yet shown")
    drawn, html = load(viewer)
    assert (drawn - {prices}, "Unwatched, yet shown" in html) == ({runs[0]}, True)


@on_postgresql
@pytest.mark.django_db(transaction=True)
def test_a_late_commit_is_not_missed(prices, operator):
    first, second = add_run(prices), add_run(prices)
    page = open_page(operator, "runs/?columns=id,note")

    with held(transaction.atomic, lambda: set_note(operator, first, "Late")):
        set_note(operator, second, "Prompt")
        sent = page.catch_up()
        assert ("Prompt" in sent, "Late" in sent) == (True, False)

    assert "Late" in page.catch_up()


LOSSES = {
    "removed": lambda member, admin, page: remove_member(member=admin, user=member.user),
    "demoted": lambda member, admin, page: set_member(member=admin, user=member.user, role="viewer"),
    "signed out": lambda member, admin, page: page.client.logout(),
    "switched off": lambda member, admin, page: User.objects.filter(pk=member.user_id).update(
        is_active=False
    ),
    "suspended": lambda member, admin, page: suspend_tenant(tenant=member.tenant, by=None),
    "deleted": lambda member, admin, page: Tenant.objects.update(deleting_since=timezone.now()),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_an_open_page_learns_of_lost_rights(acme, prices, editor, loss):
    pages = [open_page(editor, route) for route in ("runs/", "workflows/prices/edit/")]
    assert [bool(page.panels) for page in pages] == [True, False]

    for page in pages if loss == "signed out" else pages[:1]:
        LOSSES[loss](editor, command_line_member(acme), page)
    add_run(prices)

    for page in pages:
        answer = page.poll()
        assert (set(answer), "edit/lake" in answer["rights"]) == ({"rights", "digest"}, False)
        assert bool(answer["rights"]) == (loss == "demoted")
        assert not page.response.cookies


def test_naming_a_panel_opens_no_page_that_is_closed(prices, tenant_admin, viewer, outsider, site_admin):
    watched = [open_page(tenant_admin, "audit/"), open_page(site_admin, "runs/", "/admin/")]
    for member, home in (viewer, "/t/acme/"), (outsider, "/t/globex/"):
        own = open_page(member, "", home)
        for page in watched:
            page.get, page.rights = own.get, own.rights
            answer = page.poll()
            if answer["rights"]:  # The console's digest differs from a tenant's.
                page.rights = answer["digest"]
                answer = page.poll()
            assert answer["rights"] == ""


@pytest.mark.parametrize(
    "header", ["", "{", "[]", "7", '["x", 1]', '["x", ["a"]]', '["x", ["a", "", "soon"]]', "[" * 5000]
)
def test_a_header_that_cannot_be_read_is_refused(viewer, header):
    assert client_for(viewer).get("/t/acme/runs/", headers={"Towpath-Live": header}).status_code == 400


def test_without_a_turn_a_poll_renders_nothing_and_says_so_in_time(prices, viewer, drawn, monkeypatch):
    run = add_run(prices, "running")
    add_log(run, "First", node=add_node(run, "load", "running"))
    page = open_page(viewer, "runs/")
    change(run, status="success")
    drawn.clear()

    with pacing.pace.take_turn(viewer.tenant_id):
        monkeypatch.setattr(polls, "BEHIND_SECONDS", 3600)
        assert page.poll() == {}
        monkeypatch.setattr(polls, "BEHIND_SECONDS", 0)
        assert (page.poll(), drawn) == ({"panels": {"jobs": {"behind": True}}}, [])
    assert "Success" in page.catch_up()


def test_rendering_keeps_to_its_share_which_tenants_split(monkeypatch):
    clock, used, pace = [0.0], {1: 0.0, 2: 0.0}, pacing.Pace()
    monkeypatch.setattr(pacing, "RENDERING_SHARE", 0.25)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    for tick in range(40_000):
        tenant, cost = (2, 0.02) if tick % 10 == 0 else (1, 0.5)  # The first asks far more, for far more.
        with pace.take_turn(tenant) as may_render:
            clock[0] += 0.005 + cost * may_render
            used[tenant] += cost * may_render

    assert all(0.09 < seconds / clock[0] < 0.13 for seconds in used.values())


def test_rendering_pauses_between_queries_for_other_requests_but_only_so_long(db, monkeypatch):
    pace, waits = pacing.Pace(), []
    clock = SimpleNamespace(monotonic=lambda: sum(waits))
    monkeypatch.setattr(pacing, "time", clock)
    monkeypatch.setattr(pacing, "RENDERING_SHARE", 0.001)
    monkeypatch.setattr(
        pace._lock, "wait_for", lambda is_over, most: is_over() or waits.append(min(most, 0.75))
    )

    with pace.take_turn(1) as may_render:
        Run.objects.count()
        assert (may_render, waits) == (True, [])
        with pace.give_way():
            for _ in range(3):
                Run.objects.count()

    assert waits == [0.75, pacing.PAUSED_SECONDS - 0.75, 0]
    with pace.take_turn(1) as may_render:
        assert may_render  # The pauses were not taken from its share.


def test_only_so_many_polls_wait_for_another_request_and_only_so_long(monkeypatch):
    pace = pacing.Pace()
    with pace.give_way():
        pace.hold_poll()  # It returns, though the request goes on.

    monkeypatch.setattr(pacing, "HELD_SECONDS", 60)
    with ThreadPoolExecutor(20) as threads:
        with pace.give_way():
            held = [threads.submit(pace.hold_poll) for _ in range(pacing.MAX_HELD_POLLS + 1)]
            _, waiting = wait(held, 30, FIRST_COMPLETED)
            assert len(waiting) == pacing.MAX_HELD_POLLS
        assert not wait(held, 30).not_done


def test_a_lone_viewer_who_is_behind_goes_before_the_crowd(prices, viewer, monkeypatch):
    run = add_run(prices, "running")
    crowd, lone = open_page(viewer, "runs/"), open_page(viewer, "runs/?q=prices")
    list(renderings.renderings._entries.values())[-1].checked_at -= 3600
    monkeypatch.setattr(polls, "BEHIND_SECONDS", 1800)
    monkeypatch.setattr(pacing, "RESERVED_SECONDS", 1800)
    change(run, status="success")
    with pacing.pace.take_turn(viewer.tenant_id):
        assert lone.poll() == {"panels": {"jobs": {"behind": True}}}

    assert crowd.poll() == {}
    assert lone.poll()["panels"]["jobs"]["patches"]


def test_cards_are_paged_and_found(acme, prices, viewer):
    workflows = [add_workflow(acme, f"orders-{number:02}") for number in range(13)]
    add_run(workflows[12], "running_error")
    add_run(workflows[11], "failed", is_unresolved=True), add_run(workflows[11])

    def list_cards(query):
        return re.findall(r'id="jobs-card-([\w-]+)"', client_for(viewer).get(f"/t/acme/runs/?{query}").text)

    assert list_cards("") == [f"orders-{number:02}" for number in (11, 12, *range(10))]
    assert list_cards("cards=2") == list_cards("cards=99") == ["orders-10", "prices"]
    assert list_cards("card=+PRI%00&cards=x") == ["prices"]
    assert list_cards("card=%25") == []
