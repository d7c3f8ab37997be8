"""Saving `after`, and how its links are shown."""

from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner

from apps.core.errors import Invalid, Refused
from apps.engine.definition.variables import Variables
from apps.execution.triggers.after.links import Links
from apps.ops.cli import main
from apps.permissions.actions import Action
from apps.permissions.members import command_line_member
from apps.permissions.roles import add_workflow_type, save_role
from apps.workflows.after.waits import explain_waits
from apps.workflows.apply import FileSet, apply_files
from apps.workflows.archive import archive_workflow, restore_workflow
from apps.workflows.connections import delete_connection
from apps.workflows.models import Input, Schedule, Workflow
from apps.workflows.services import apply_workflow
from tests.support.after import IDLE, add, define, deliver, list_starts, on_table, tick, writing
from tests.support.api import make_client
from tests.support.cast import connect, join
from tests.support.pages import client_for
from tests.support.races import on_postgresql, race
from tests.support.running import run_now

pytestmark = pytest.mark.usefixtures("warehouse")


def apply_all(tenant, *sources):
    files = FileSet({Path(f"/files/{at}.yaml"): source for at, source in enumerate(sources)})
    return apply_files(members=[command_line_member(tenant)], files=files, variables=Variables({}, {}))


def explain_refusal(work, *arguments, **options):
    with pytest.raises((Invalid, Refused)) as refusal:
        work(*arguments, **options)
    return str(refusal.value)


def test_a_mistake_is_refused_with_its_cause(acme, inbox):
    add(acme, "orders")
    for after, more, message in [
        ("workflows: [ordres]", "", "There is no workflow `ordres` that you may see. Did you mean `orders`?"),
        ("workflows: []", "", "Say what to wait for"),
        ("workflow: [orders]", "", "Did you mean `workflows`?"),
        ("workflows: [orders, orders]", "", "`orders` is named twice"),
        (f"workflows: {[f'w{at}' for at in range(101)]}", "", "100"),
        ("workflows: orders", "schedule: {every: 1h}", "takes the place of `schedule`"),
        ("workflows: orders", "parameters: {day: {type: date}}", "nobody to ask for the parameter `day`"),
        ("", "after: [orders]", "Write `after` as {workflows: [a, b]}"),
        ("tables: [orders]", "", "Write a table as {connection: warehouse, table: orders}"),
        (on_table("orders", "warehous"), "", "Did you mean `warehouse`?"),
        (on_table("orders", "inbox"), "", "has no tables"),
        (on_table("order*"), "", "takes no wildcard"),
        (on_table("{{ run.date }}"), "", "takes no placeholder"),
        (on_table("a.b.c.d"), "", "is not a table name"),
    ]:
        assert message in explain_refusal(add, acme, "report", after, more=more)


def test_a_cycle_is_refused_with_its_path(acme, warehouse):
    connect(acme, "same", f"sqlite:///{warehouse.path}")
    add(acme, "a")
    add(acme, "b", "workflows: [a]", writing("Orders"))
    add(acme, "c", on_table("main.orders", "same"))
    add(acme, "nests", steps="{id: call, workflow: b}")
    queue = "{id: call, workflow: {name: a, wait: false}}"
    mirror = (
        "{id: all, replicate: {from: {connection: same, tables: [t]}, to: {connection: same, prefix: x_}}}"
    )
    through = "`b`, which writes `same: main.orders`, which starts `c`"
    for name, after, steps, path in [
        ("a", "workflows: [a]", IDLE, "`a` starts `a`."),
        ("a", "workflows: [b]", IDLE, "`a` starts `b`, which starts `a`."),
        ("a", "workflows: [c]", IDLE, f"`a` starts {through}, which starts `a`."),
        ("d", on_table("t"), writing("T", "same"), "`d` writes `warehouse: t`, which starts `d`."),
        ("d", on_table("x_t"), mirror, "`d` writes `warehouse: x_t`, which starts `d`."),
        ("d", "workflows: [c]", "{id: call, workflow: nests}", f"`d` nests `nests`, which nests {through}"),
        ("d", "workflows: [b]", queue, "`d` queues `a`, which starts `b`, which starts `d`."),
        ("a", "", "{id: call, workflow: {name: c, wait: false}}, " + queue.replace("call", "again"), ""),
        ("d", "workflows: [a]", "{id: call, workflow: {name: a, verify: true}}", ""),
    ]:
        if path:
            assert f"a cycle, which would never end: {path}" in explain_refusal(add, acme, name, after, steps)
        else:
            add(acme, name, after, steps)


def test_files_are_judged_together_in_any_order(acme):
    chain = [define("c", "workflows: [b]"), define("b", "workflows: [a]"), define("a")]
    assert "cycle" in explain_refusal(apply_all, acme, *chain[:2], define("a", "workflows: [c]"))
    assert not Workflow.objects.exists()

    apply_all(acme, *chain)
    apply_all(acme, define("a", "workflows: [b]"), define("b"))  # It would be a cycle file by file.

    assert sorted(Input.objects.values_list("schedule__workflow__name", "name")) == [("a", "b"), ("c", "b")]


@on_postgresql
def test_of_two_saves_that_would_close_a_cycle_one_is_refused(transactional_db, acme):
    def save(name, other):
        try:
            return bool(add(acme, name, f"workflows: [{other}]"))
        except Invalid:
            return False

    for _ in range(4):
        add(acme, "a"), add(acme, "b")
        assert sorted(race(partial(save, "a", "b"), partial(save, "b", "a"))) == [False, True]


def test_what_is_waited_for_cannot_be_taken_away(acme, tmp_path):
    member = command_line_member(acme)
    spare = connect(acme, "spare", f"sqlite:///{tmp_path}/spare.db")
    a, b, c = add(acme, "a"), add(acme, "b"), add(acme, "c", "workflows: [a, b]")
    d = add(acme, "d", on_table("orders", "spare"))
    renamed, first = define("z", more="renamed_from: a"), deliver(a)
    tick()

    assert "c starts after a" in explain_refusal(archive_workflow, member=member, workflow=a)
    assert "c starts after a" in explain_refusal(apply_all, acme, renamed)
    delete_connection(member=member, connection=spare)
    assert Links(member).list_warnings(d)[0].startswith("There is no connection `spare`")

    apply_all(acme, define("c", "workflows: [z, b]"), renamed)
    second = deliver(b)
    assert [run.causes for run in list_starts(c)] == [[first.pk, second.pk]]

    archive_workflow(member=member, workflow=c)
    add(acme, "b", steps="{id: other, sql: {connection: warehouse, run: SELECT 2}}")
    archive_workflow(member=member, workflow=b)
    assert "no workflow `b`" in explain_refusal(restore_workflow, member=member, workflow=c)


def test_it_is_switched_like_a_schedule(acme, operator):
    a, c = add(acme, "a"), add(acme, "c", more="schedule: {every: 1h}")
    add(acme, "c", "workflows: [a]")
    assert Schedule.objects.get().is_enabled

    assert make_client(operator).post("/api/v1/workflows/c/schedule/", {"enabled": False}).status_code == 200
    add(acme, "c", "workflows: [a]", more="description: Applied again")
    deliver(a), deliver(a)
    assert list_starts(c) == []
    assert "After 1 workflow" in client_for(operator).get("/t/acme/schedules/").text

    assert CliRunner().invoke(main, ["schedule", "enable", "c", "--tenant", "acme"]).exit_code == 0
    assert len(list_starts(c)) == 1

    add(acme, "c", more="schedule: {every: 1h}")
    assert not Schedule.objects.get().is_enabled and not Input.objects.exists()


def test_a_narrow_role_learns_nothing_of_other_workflows(acme, tenant_admin):
    add_workflow_type(name="payroll")
    save_role(member=tenant_admin, name="narrow", grants={"lake": Action.values})
    save_role(member=tenant_admin, name="author", grants={"lake": ["view", "view_objects", "edit"]})
    narrow, author = join(acme, "narrow", "narrow"), join(acme, "author", "author")
    add(acme, "a")
    secret = add(acme, "salaries", "workflows: [a]", writing("pay"), more="type: payroll")
    c = add(acme, "c", "workflows: [salaries]")
    deliver(secret)
    [run] = list_starts(c)

    def save(member, *arguments):
        return apply_workflow(member=member, source=define(*arguments))

    assert "no workflow `salaries`" in explain_refusal(save, narrow, "d", "workflows: [salaries]")
    assert "salaries" not in explain_refusal(save, narrow, "d", "workflows: [salarie]")
    assert "`a` starts another workflow, which starts `c`" in explain_refusal(
        save, narrow, "a", "workflows: c"
    )
    assert "Give it `enabled: false`" in explain_refusal(save, author, "d", "workflows: [a]")
    save(author, "d", f"{on_table('pay')}, enabled: false")

    pages, api = client_for(narrow), make_client(narrow)
    shown = [pages.get(f"/t/acme/{page}/").text for page in ("workflows/a", "workflows/d", "schedules")]
    shown += [
        pages.get(f"/t/acme/runs/{run.pk}/").text,
        *explain_waits([c.pk]).values(),
    ]
    shown += [api.get(f"/api/v1/{path}/").text for path in ("workflows/a", "workflows/d", f"runs/{run.pk}")]
    assert not [text for text in shown if "salaries" in text]
    [awaited] = api.get("/api/v1/workflows/c/").json()["after"]["inputs"]
    assert (awaited["workflow"], awaited["state"]) == (None, "hidden")


def test_the_links_are_shown_both_ways(transactional_db, acme, viewer, tmp_path):
    a, b = add(acme, "a", steps=writing("orders")), add(acme, "b")
    c = add(acme, "c", f"workflows: [b], {on_table('orders')}")
    load = run_now(a)
    tick()
    pages, api = client_for(viewer), make_client(viewer)

    after = api.get("/api/v1/workflows/c/").json()["after"]
    assert after["summary"] == "It waits for new data from b."
    assert [(one["state"], one["run"], one["written_by"]) for one in after["inputs"]] == [
        ("waiting", None, []),
        ("arrived", load.pk, ["a"]),
    ]
    table = after["inputs"][1]["table_id"]
    assert api.get(f"/api/v1/tables/{table}/").json()["starts"] == ["c"]
    assert api.get("/api/v1/workflows/a/").json()["starts"] == [
        {"workflow": "c", "table": "warehouse: orders"}
    ]
    assert 'href="/t/acme/workflows/c/"' in pages.get(f"/t/acme/tables/{table}/").text
    assert after["summary"] in pages.get("/t/acme/workflows/c/").text
    assert "The scheduler is not running" in pages.get("/t/acme/schedules/").text
    drawn = client_for(join(acme, "admin", "admin"))
    assert 'data-ends="after:1 work"' in drawn.get("/t/acme/workflows/c/").text
    assert 'data-ends="write starts:c"' in drawn.get("/t/acme/workflows/a/").text
    assert after["summary"] in CliRunner().invoke(main, ["workflow", "links", "c", "--tenant", "acme"]).output

    other = deliver(b)
    [run] = list_starts(c)
    assert [one["id"] for one in api.get(f"/api/v1/runs/{run.pk}/").json()["causes"]] == [other.pk, load.pk]
    assert f'runs/{load.pk}/">a #{load.pk}</a>' in pages.get(f"/t/acme/runs/{run.pk}/").text

    (tmp_path / "typo.yaml").write_text(define("typo", on_table("ordres")))
    applied = CliRunner().invoke(main, ["apply", str(tmp_path / "typo.yaml"), "--tenant", "acme"])
    assert "known to write `warehouse: ordres`, so it may never have new data. Did you mean" in applied.stderr
    assert "is known to write" in pages.get("/t/acme/workflows/typo/").text
