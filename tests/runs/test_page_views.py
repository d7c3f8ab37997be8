"""A run's header, timeline, diagram, log and side list, on rows written straight into the database."""

import logging
import re
from datetime import timedelta
from itertools import chain, combinations, product

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

from apps.engine.definition.workflow import Definition
from apps.engine.monitor import Message
from apps.nodes.logs import write_log
from apps.nodes.models import Node
from apps.nodes.web.diagram import MAX_WIDTH, PADDING, lay_out
from apps.nodes.web.step_history import find_step_history
from apps.nodes.web.timeline import draw_timeline
from apps.runs.models import Run
from apps.runs.web.run_page import VIEWS
from tests.support.api import make_client
from tests.support.cast import apply
from tests.support.pages import add_log, add_node, add_run, client_for, sign_in
from tests.support.running import read_log, run_now

SQL = "sql: {connection: warehouse, run: SELECT 1}"
LOOPED = f"name: looped\nsteps:\n- {{id: each, for_each: {{items: [1]}}, {SQL}}}\n- {{id: last, {SQL}}}\n"


@pytest.fixture
def looped(acme, warehouse):
    return apply(acme, LOOPED)


def add_loop(workflow, count):
    """The last iteration but one fails."""
    run = add_run(workflow, "failed", error="Broken", error_step=f"each[{count - 1}]")
    shared = {"run": run, "tenant": run.tenant, "step": "each", "version": run.version}
    loop = Node.objects.create(**shared, path="each", kind="loop", status="failed", iterations=count)
    shared |= {"parent": loop, "ancestors": [loop.pk], "kind": "sql"}
    nodes = Node.objects.bulk_create(
        Node(**shared, path=f"each[{n}]", iteration=n, status="failed" if n == count - 1 else "success")
        for n in range(1, count + 1)
    )
    for node in nodes[-20:]:
        add_log(run, f"item {node.iteration}", node=node)
    return run, loop, nodes


def list_messages(text):
    return re.findall(r'class="tp-log-message">([^<]*)<', text)


def test_a_long_loop_is_summed_up_around_its_failure(looped, operator, viewer):
    run, _, nodes = add_loop(looped, 300)
    url = f"/t/acme/runs/{run.pk}/"

    text = client_for(operator).get(f"{url}?node={nodes[6].pk}").text

    assert re.findall(r"<b>(.*?)</b>", text) == ["each", "each [7]", "each [299]", "last"]
    assert "×300, 1 failed" in text
    assert "Never ran" in text
    assert f'href="{url}nodes/{nodes[6].pk}/restart/"' in text
    assert "1 of 300 failed" in client_for(operator).get(f"{url}?view=diagram").text
    for address in f"{url}?view=diagram", "/t/acme/workflows/looped/":
        assert "data-step" in client_for(operator).get(address).text
        assert "data-step" not in client_for(viewer).get(address).text


def test_queries_do_not_grow_with_the_run(looped, operator):
    client = client_for(operator)

    def count_queries(size):
        url = f"/t/acme/runs/{add_loop(looped, size)[0].pk}/"
        with CaptureQueriesContext(connection) as queries:
            for address in f"{url}?runs=1", f"{url}?view=diagram", f"{url}log/", "/t/acme/workflows/looped/":
                assert client.get(address).status_code == 200
        return len(queries)

    count_queries(6)
    assert count_queries(7) == count_queries(200)


def test_the_timeline_shows_waiting_and_leaves_out_the_night_before_a_restart(prices):
    run, start, second = add_run(prices), timezone.now(), timedelta(seconds=1)
    for begin in start, start + timedelta(hours=9):
        add_node(run, "load", queued_at=begin, started_at=begin + second, finished_at=begin + 5 * second)

    first, again = draw_timeline(run.nodes.all(), {}, start + timedelta(days=1)).rows

    assert (first.wait, first.work) == (("0.00", "10.00"), ("10.00", "40.00"))
    assert (again.wait, again.work) == (("50.00", "10.00"), ("60.00", "40.00"))


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.sets(st.integers(0, 99), max_size=2), min_size=1, max_size=100))
def test_a_diagram_fits_the_page_and_no_boxes_overlap(needs):
    sql = {"connection": "a", "run": "SELECT 1"}
    steps = [
        {"id": f"s{n}", "needs": sorted({f"s{one % n}" for one in wanted if n}), "sql": sql}
        for n, wanted in enumerate(needs)
    ]

    frame = lay_out(Definition.model_validate({"name": "any", "steps": steps}))

    assert frame.width <= MAX_WIDTH + 2 * PADDING
    members = {box.step: [one.step for one in box.boxes or [box]] for box in frame.boxes}
    assert sorted(chain(*members.values())) == sorted(one["id"] for one in steps)
    drawn = [pair for arrow in frame.arrows for pair in product(members[arrow.start], members[arrow.end])]
    assert sorted(drawn) == sorted((need, one["id"]) for one in steps for need in one["needs"])
    for parent in frame, *frame.boxes:
        assert all(
            box.x + box.width < parent.width and box.y + box.height < parent.height for box in parent.boxes
        )
        for a, b in combinations(parent.boxes, 2):
            assert a.x + a.width < b.x or b.x + b.width < a.x or a.y + a.height < b.y or b.y + b.height < a.y


def test_a_fan_out_is_grouped_into_one_frame_and_is_whole_in_the_timeline(acme, warehouse, operator):
    names = [f"part-{number}" for number in range(200)]
    needs = {"first": [], **{name: ["first"] for name in names}, "last": names}
    steps = "".join(f"- {{id: {step}, needs: {before}, {SQL}}}\n" for step, before in needs.items())
    run = add_run(apply(acme, f"name: fan\nsteps:\n{steps}"), "failed")
    Node.objects.bulk_create(
        Node(run=run, tenant=acme, step=step, path=step, status="failed" if step == "part-170" else "success")
        for step in needs
    )
    client, url = client_for(operator), f"/t/acme/runs/{run.pk}/"

    diagram = client.get(f"{url}?view=diagram").text

    assert "200 steps in parallel, 1 failed" in diagram
    assert (diagram.count("data-step="), diagram.count("data-ends=")) == (202, 2)
    assert re.findall(r"<b>(.*?)</b>", client.get(url).text) == list(needs)
    by_run = find_step_history(operator, run.workflow)
    assert [path for path, _ in by_run.rows] == ["first", *names[:148], "part-170"]


def test_metrics_open_flat_or_else_as_a_hierarchy(prices, looped, viewer):
    copied, bare, (tree, *_) = add_run(prices), add_run(prices), add_loop(looped, 2)
    add_node(copied, "load", version=prices.version)

    def look(run):
        context = client_for(viewer).get(f"/t/acme/runs/{run.pk}/?view=flat").context
        return context["pane"], {tab["title"]: not tab["refusal"] for tab in context["switch"]}

    assert look(copied) == ("flat", {"Flat": True, "Hierarchy": True})
    assert look(tree) == ("hierarchy", {"Flat": False, "Hierarchy": True})
    assert look(bare) == ("flat", {})


def test_a_run_stays_readable_when_its_definition_is_no_longer_valid(looped, operator):
    run, *_ = add_loop(looped, 2)
    looped.versions.update(source="name: looped\nsteps: [{id: each, retired: {}}]")

    for view in VIEWS:
        assert client_for(operator).get(f"/t/acme/runs/{run.pk}/?view={view}").status_code == 200
    assert make_client(operator).get(f"/api/v1/runs/{run.pk}/metrics/").status_code == 200


def test_each_line_of_the_log_has_its_date_in_the_tenants_zone(acme, prices, viewer):
    acme.time_zone = "America/Chicago"
    acme.save()
    add_log(run := add_run(prices), "failed", "restarted")
    for line, at in zip(run.log.all(), ("2024-03-02T05:59:00Z", "2024-03-02T13:00:00Z"), strict=True):
        run.log.filter(pk=line.pk).update(at=at)

    for path in "", "log/", "log/download/":
        text = client_for(viewer).get(f"/t/acme/runs/{run.pk}/{path}").getvalue().decode()
        assert re.search(r"(?ms)(^|>)2024-03-01.23:59:00.*(^|>)2024-03-02.07:00:00", text)


@pytest.mark.django_db(transaction=True)
def test_an_expected_failure_keeps_its_stack_trace_out_of_the_way(prices, inbox, editor, monkeypatch):
    (inbox / "prices.csv").unlink()
    expected = run_now(prices)
    monkeypatch.setattr("apps.engine.worker.steps.run_step", lambda *arguments: 1 / 0)
    internal = run_now(prices)

    frame, client = "apps.engine.worker.run, line", client_for(editor)
    for run, is_shown in (expected, False), (internal, True):
        assert frame in make_client(editor).get(f"/api/v1/runs/{run.pk}/").json()["trace"]
        for path in "", "log/", "log/download/":
            assert (frame in client.get(f"/t/acme/runs/{run.pk}/{path}").getvalue().decode()) == is_shown
        assert ("tp-line" in client.get(f"/t/acme/runs/{run.pk}/log/?q=apps.engine").text) == is_shown
        dialog = client.get(f"/t/acme/runs/{run.pk}/trace/")
        assert frame in dialog.text
        assert ("<details open>" in dialog.text, frame in dialog.context["report"]) == (is_shown, is_shown)


def test_the_log_is_filtered_alike_on_the_page_in_the_api_and_in_a_file(looped, operator):
    run, loop, nodes = add_loop(looped, 3)
    add_log(run, "other item", node=add_node(run, "each-more"), level=logging.WARNING)
    page, api = client_for(operator), make_client(operator)

    for query, expected in {
        f"node={loop.pk}": ["item 1", "item 2", "item 3"],
        f"node={nodes[1].pk}": ["item 2"],
        "level=warning": ["other item"],
        "q=ITEM 3": ["item 3"],
    }.items():
        assert list_messages(page.get(f"/t/acme/runs/{run.pk}/log/?{query}").text) == expected
        found = api.get(f"/api/v1/runs/{run.pk}/log/?{query}").json()["results"]
        assert [line["message"] for line in found] == expected
        file = api.get(f"/api/v1/runs/{run.pk}/log/download/?{query}").getvalue().decode()
        assert [line.split(maxsplit=3)[3] for line in file.splitlines()] == expected
    for query in "level=loud", "node=0", "after=x", "q=%00":
        assert page.get(f"/t/acme/runs/{run.pk}/log/?{query}").status_code == 400
    assert page.get(f"/t/acme/runs/{run.pk}/?node=x&log-level=loud&view=no&log-q=%00").status_code == 200


def test_markup_and_terminal_codes_are_text_and_traces_need_view_objects(prices, operator, viewer):
    nasty = "<img src=x>\x1b[31mred"
    run = add_run(prices, "failed", error=nasty, parameters={"items": nasty})
    node = add_node(run, "load", "failed", error=nasty, trace="SELECT secret", iteration=1, label=nasty)
    add_log(run, nasty, node=node, level=logging.ERROR)
    url = f"/t/acme/runs/{run.pk}/"

    text = client_for(operator).get(f"{url}?runs=1").text
    file = client_for(operator).get(f"{url}log/download/").getvalue().decode()

    assert "<img src=x" not in text
    assert "\x1b" not in text + file
    assert text.count("&lt;img src=x&gt;␛[31mred") == 4
    assert file.endswith("␛[31mred\n    SELECT secret\n")
    assert "secret" in text
    for address in url, f"{url}log/download/":
        assert b"secret" not in client_for(viewer).get(address).getvalue()


def test_without_capture_only_a_steps_errors_are_kept(transactional_db, acme, warehouse):
    steps = "[{id: a, sql: {connection: warehouse, run: SELECT * FROM missing}}]"
    run = run_now(apply(acme, f"name: quiet\ncapture_log: false\nsteps: {steps}"))

    write_log(run.pk, run.nodes.get(), [Message(logging.INFO, "chatter"), Message(logging.ERROR, "alarm")])

    assert set(run.log.exclude(node=None).values_list("level", flat=True)) == {logging.ERROR}
    assert "missing" in str(read_log(run))
    assert "alarm" in str(read_log(run))


def test_stable_links_lead_to_the_newest_run(prices, viewer):
    client, url = client_for(viewer), "/t/acme/workflows/prices/"
    assert client.get(f"{url}latest/").url == url
    scheduled, newest = add_run(prices), add_run(prices)
    Run.objects.filter(pk=scheduled.pk).update(trigger="schedule")
    add_run(prices, scope="test")

    assert client.get(f"{url}latest/?view=flat").url == f"/t/acme/runs/{newest.pk}/?view=flat"
    assert client.get(f"{url}schedule/latest/").url == f"/t/acme/runs/{scheduled.pk}/"


def test_a_live_run_changes_under_a_reader_who_keeps_their_place(page, live_server, prices, operator):
    for number in range(55):
        add_run(prices, "success" if number else "failed")
    run = add_run(prices, "running")
    nodes = [add_node(run, f"step-{number}", "running") for number in range(30)]
    add_log(run, *(f"line {number}" for number in range(400)), "noise", node=nodes[0])
    sign_in(page, f"{live_server.url}/t/acme/runs/{run.pk}/?runs=1", operator)
    log, pane, others = page.locator("#log-lines"), page.locator("#pane"), page.locator("#history-runs time")
    lines, search = log.locator(".tp-log-message"), page.get_by_label("Search the log")

    expect(others).to_have_count(50)
    page.get_by_role("link", name="Load more").click()
    expect(others).to_have_count(56)
    page.locator("#history-slice-failed").click()
    expect(others).to_have_count(1)

    search.press_sequentially("line")
    expect(lines.last).to_have_text("line 399")
    add_log(run, "line 400", "noise", node=nodes[20])
    expect(lines.last).to_have_text("line 400")
    expect(lines.last).to_be_in_viewport()
    page.get_by_role("button", name="Show earlier lines").click()
    expect(lines).to_have_text([f"line {number}" for number in range(401)])

    search.focus()
    for box in log, pane:
        box.evaluate("e => e.scrollTop = 200")
    add_log(run, "line 401", node=nodes[20])
    run.nodes.update(status="failed")
    Run.objects.filter(pk=run.pk).update(status="failed", error="Broken")
    expect(page.get_by_role("link", name="Retry from failure")).to_be_visible()
    expect(pane.get_by_label("Failed")).to_have_count(30)
    expect(lines).to_have_count(402)
    assert [box.evaluate("e => e.scrollTop") for box in (log, pane)] == [200, 200]
    expect(search).to_be_focused()
    assert page.evaluate("document.documentElement.scrollHeight <= innerHeight")

    pane.get_by_text("step-20").click()
    expect(page.get_by_role("link", name="Restart from step-20")).to_be_visible()
    expect(lines).to_have_text(["line 400", "line 401"])
    page.get_by_role("link", name="Diagram").click()
    expect(page.locator("#diagram svg")).to_be_visible()
    expect(search).to_have_value("line")
    expect(lines).to_have_text(["line 400", "line 401"])

    height = pane.bounding_box()["height"]
    page.get_by_label("Log lines shown").click()
    expect(log).to_be_hidden()
    assert pane.bounding_box()["height"] > height + 100
