import random
from datetime import UTC, datetime, time, timedelta
from itertools import product
from zoneinfo import ZoneInfo

import pytest
from django.http import QueryDict
from django.utils import timezone
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from apps.nodes.models import FileOperation
from apps.permissions.models import AuditEvent
from apps.runs.api.filters import ApiRunFilterSet
from apps.runs.models import Run
from apps.runs.progress import attach_progress
from apps.runs.web.cards import find_cards
from apps.runs.web.filters import SORT_KEYS, RunFilterSet, SiteRunFilterSet
from apps.ui import pagination
from apps.ui.cursors import read_after
from apps.workflows.models import Agent, Version
from tests.support.api import make_client
from tests.support.cast import connect
from tests.support.pages import add_node, add_run, add_workflow

sharing_rows = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def orders(acme, warehouse):
    return add_workflow(acme, "orders")


def find(member, query, **options):
    filters = RunFilterSet(QueryDict(query), Run.objects.restrict(member), member=member, **options)
    assert not filters.errors
    return list(filters.qs)


def test_each_filter_finds_its_run_alone(acme, orders, viewer):
    add_run(orders)
    Agent.objects.create(name="basement", description="On the premises").tenants.add(acme)
    texts = {"error": "Disk 100% full", "note": "Ask finance", "external_id": "T-77", "started_by": "viewer"}
    run = add_run(
        add_workflow(acme, "stock"),
        "failed",
        **texts,
        starter=viewer.user,
        agent="basement",
        restarts=1,
        loaded=70,
        duration=timedelta(minutes=5),
        parameters={"region": "north"},
        for_date="2020-02-02",
    )
    Run.objects.filter(pk=run.pk).update(trigger="schedule")
    node = add_node(run, "load", watermark_after="98765")
    FileOperation.objects.create(run=run, node=node, at=timezone.now(), operation="read", path="in/a.csv")

    for query in (
        *("status=failed&status=error", "workflow=stock", "execution_type=automatic", "trigger=schedule"),
        *("restarted=yes", "records_from=70&records_to=70", "duration_from=300", "for_date_to=2020-02-02"),
        *("mine=1", "started_by=viewer", "agent=PREMISES", "metrics=876", "file_metrics=A.CSV", "error=%25"),
        *("note=finance", "external_id=t-7", "parameters=north", f"id={run.pk}", f"q=%23{run.pk}"),
        *("q=STOCK failed", "q=disk finance north", "q=automatic", "q=2020-02-02"),
    ):
        assert find(viewer, query) == [run], query
    assert find(viewer, "q=orders failed") == find(viewer, "version=2") == []


def test_metrics_are_searched_alike_when_many_nodes_match(orders, viewer, monkeypatch):
    monkeypatch.setattr("apps.runs.web.filters.MAX_GATHERED_ROWS", 1)
    runs = [add_run(orders) for _ in range(3)]
    for run in runs[1:]:
        add_node(run, "load", error="It timed out.")

    assert find(viewer, "metrics=timed out") == runs[:0:-1]


def test_a_long_running_run_is_found_by_its_time_so_far(orders, viewer):
    slow = add_run(orders, "running", started_at=timezone.now() - timedelta(hours=2))
    quick = add_run(orders, "running")

    assert find(viewer, "duration_from=3600") == [slow]
    assert find(viewer, "duration_to=3600") == [quick]


def test_other_scopes_are_counted_on_a_page_and_listed_in_the_api(orders, viewer):
    plain, test, _ = add_run(orders), add_run(orders, scope="test"), add_run(orders, "failed", scope="test")

    assert find(viewer, "status=success") == [plain]
    assert find(viewer, "status=success&all_scopes=1") == [test, plain]
    assert find(viewer, "status=success&scope=test") == [test]
    verify = add_run(orders, scope="verify")
    assert find(viewer, "status=success") == [verify, plain]
    assert str(RunFilterSet(QueryDict("status=success"), Run.objects.all()).count_other_scopes()) == "1"
    assert len(make_client(viewer).get("/api/v1/runs/").json()["results"]) == 4


def test_other_scopes_are_counted_less_far_only_beside_a_long_filtered_list(
    orders, viewer, client, monkeypatch
):
    monkeypatch.setattr(pagination, "COUNT_LIMIT", 3)
    monkeypatch.setattr("apps.runs.web.filters.FILTERED_COUNT_LIMIT", 1)
    for scope in ["workflow"] * 30 + ["test"] * 2:
        add_run(orders, scope=scope)
    client.force_login(viewer.user)

    for query, count in {
        "size=10": "2",
        "size=10&sort=started&all_scopes=1": "2",
        "size=10&status=success": "more than 1",
        "size=10&scope=test": "2",
    }.items():
        page = client.get(f"/t/acme/runs/?{query}")
        assert f'Other scopes <span class="tp-count">{count}</span>' in page.text, query


def test_value_lists_come_from_the_rows_with_the_chosen_on_top(acme, orders, viewer):
    add_workflow(acme, "never-run")
    add_run(orders, "failed", started_by="ann")
    add_run(orders)
    rows = Run.objects.restrict(viewer)
    filters = RunFilterSet(None, rows).filters

    assert filters["status"].list_choices(rows, ["failed"]) == [("failed", "Failed"), ("success", "Success")]
    assert filters["workflow"].list_choices(rows) == [("orders", "orders")]
    assert filters["started_by"].list_choices(rows) == [("ann", "ann")]
    assert filters["restarted"].list_choices(rows) == [("no", "No")]
    assert filters["status"].list_choices(rows.none()) == []


@pytest.mark.parametrize("name", ["Europe/Paris", "America/Santiago", "Australia/Lord_Howe", "Etc/GMT-10"])
def test_days_and_times_are_those_in_the_tenants_zone(orders, viewer, name):
    zone = ZoneInfo(name)
    changes = [datetime(2025, *day, tzinfo=UTC) for day in ((3, 30), (4, 5), (9, 7), (10, 4), (10, 26))]
    moments = [day + timedelta(minutes=90 * step) for day in changes for step in range(-2, 22)]
    runs = {add_run(orders, started_at=moment): moment.astimezone(zone) for moment in moments}
    times = st.builds(time, st.integers(0, 23), st.sampled_from([0, 30]))

    @settings(max_examples=15)
    @given(times, times, st.sampled_from(sorted({local.date() for local in runs.values()})))
    def check(start, end, day):
        found = find(viewer, f"started_from={day}&started_to={day}", zone=zone)
        assert set(found) == {run for run, local in runs.items() if local.date() == day}
        if start != end:
            found = find(viewer, f"time_from={start}&time_to={end}", zone=zone)
            wanted = {
                run for run, at in runs.items() if (start <= at.time()) ^ (at.time() < end) ^ (start < end)
            }
            assert set(found) == wanted

    check()


def test_pages_and_the_api_go_through_any_order_without_gaps_or_repeats(acme, orders, viewer, monkeypatch):
    monkeypatch.setattr(pagination, "COUNT_LIMIT", 4)  # so that these few rows are a long list
    monkeypatch.setattr(pagination, "NEAR_IDS_FOR_A_ROW", 1)
    monkeypatch.setattr(pagination, "MAX_GATHERED_ROWS", 2)
    workflows, api, now = [orders, add_workflow(acme, "stock")], make_client(viewer), timezone.now()
    for n in range(13):
        add_run(
            workflows[n % 2],
            ["success", "failed", "queued"][n % 3],
            started_at=None if n % 4 == 0 else now - timedelta(microseconds=n % 3),
            duration=None if n % 5 == 0 else timedelta(microseconds=n % 4),
            loaded=n % 2,
        )

    @settings(max_examples=25)
    @given(st.lists(st.sampled_from([s + key for key in SORT_KEYS for s in ("", "-")]), max_size=3))
    def check(keys):
        query = f"sort={','.join(keys)}"
        wanted = [run.pk for run in find(viewer, query)]
        rows = RunFilterSet(QueryDict(query), Run.objects.all()).qs
        assert [run.pk for n in (1, 2, 3) for run in pagination.get_page(rows, 5, n)] == wanted
        seen, url = [], f"/api/v1/runs/?limit=4&{query}"
        while url:
            page = api.get(url).json()
            seen, url = seen + [run["id"] for run in page["results"]], page["next"]
        assert seen == [run.pk for run in ApiRunFilterSet(QueryDict(query), Run.objects.all()).qs]

    check()
    assert find(viewer, "sort=duration")[-1].duration is find(viewer, "sort=-duration")[-1].duration is None
    assert str(pagination.get_page(Run.objects.all(), 2).total) == "more than 4"
    last = pagination.get_page(Run.objects.all(), 5, 99)
    assert (last.number, str(last.total), last.has_next) == (3, "13", False)


AWKWARD = [
    "\0",
    "9" * 30,
    "-1",
    "0000-01-01",
    "0001-01-01",
    "9999-12-31",
    "nan",
    "1e999",
    "²",
    "24:00",
    "a " * 99,
]


@sharing_rows
@given(
    name=st.sampled_from([*RunFilterSet(None, Run.objects.none()).list_parameters(), "cursor", "stauts"]),
    values=st.lists(st.sampled_from(AWKWARD) | st.text(min_size=1).filter(str.strip), min_size=1, max_size=4),
)
def test_any_value_gives_a_list_or_a_message_and_a_bad_one_no_rows(orders, viewer, name, values):
    if not Run.objects.exists():
        add_run(orders)
    api = make_client(viewer)
    for value in values:
        response = api.get("/api/v1/runs/", {name: value})
        assert response.status_code in (200, 400)
        query = QueryDict(mutable=True)
        query[name] = value
        filters = RunFilterSet(query, Run.objects.all(), member=viewer)
        assert (response.status_code == 400) == bool(filters.errors or name in ("cursor", "stauts"))
        if filters.errors:
            assert filters.list_problems()
            assert not filters.qs


@pytest.mark.parametrize(
    "query",
    ["q=%00", "workflow=%00", f"id={'9' * 30}", "started_to=0000-01-01", "sort=trace", "mine=maybe"],
)
def test_a_bad_value_is_refused_by_name(viewer, query):
    response = make_client(viewer).get(f"/api/v1/runs/?{query}")

    assert response.status_code == 400
    assert query.startswith(response.json()["problems"][0]["field"])


def test_progress_compares_with_the_last_ten_whole_runs(acme, orders, viewer, django_assert_num_queries):
    for seconds in [9000] * 10 + [10] * 5 + [30] * 5:
        add_run(orders, duration=timedelta(seconds=seconds))
    for unlike in ({"restarts": 1}, {"scope": "test"}, {"status": "failed"}):
        add_run(orders, duration=timedelta(hours=9), **unlike)
    late = add_run(orders, "running", started_at=timezone.now() - timedelta(seconds=60))
    first, queued = add_run(add_workflow(acme, "stock"), "running"), add_run(orders, "queued")

    with django_assert_num_queries(2):
        attach_progress([late, first, queued])

    assert late.progress.usual == timedelta(seconds=20)
    assert late.progress.percent >= 300
    assert (first.progress.percent, queued.progress) == (None, None)
    assert viewer.may("view")
    with django_assert_num_queries(5):
        cards = find_cards(viewer)
    assert [(card.name, len(card.bars), card.last.id) for card in cards] == [
        ("orders", 12, queued.pk),
        ("stock", 1, first.pk),
    ]


def test_a_note_is_written_by_those_who_may_run(orders, operator, viewer):
    api = make_client(operator)
    run = api.post("/api/v1/workflows/orders/run/", {"external_id": "T-1"}).json()
    url = f"/api/v1/runs/{run['id']}/"

    assert api.patch(url, {"note": " Asked finance "}).status_code == 200
    assert api.patch(url, {"note": "x" * 501}).status_code == 400
    assert make_client(viewer).patch(url, {"note": ""}).status_code == 403

    shown = api.get(url).json()
    assert (shown["note"], shown["external_id"], shown["execution_type"]) == (
        "Asked finance",
        "T-1",
        "manual",
    )
    assert AuditEvent.objects.filter(action="run.note").count() == 1


def test_cards_of_failing_workflows_come_first(acme, orders, viewer):
    add_run(orders), add_workflow(acme, "agents")
    add_run(add_workflow(acme, "stock"), "failed", is_unresolved=True)

    assert [card.name for card in find_cards(viewer)] == ["stock", "agents", "orders"]


@pytest.mark.parametrize(("parent_values", "gathered"), [(2, 1), (50, 50)])
def test_a_filtered_list_is_whole_however_it_is_read(orders, monkeypatch, parent_values, gathered):
    """Matches come in clusters, and the sorts are by a parent's field that many rows lack."""
    limits = {"COUNT_LIMIT": 3, "NEAR_IDS_FOR_A_ROW": 1}
    for name, limit in {**limits, "MAX_PARENT_VALUES": parent_values, "MAX_GATHERED_ROWS": gathered}.items():
        monkeypatch.setattr(pagination, name, limit)
    chance = random.Random(3)
    versions = [Version.objects.create(workflow=orders, number=number) for number in range(2, 14)]
    for n in range(40):
        run = add_run(orders, note=f"n{n // 8}", scope=chance.choice(["workflow", "workflow", "verify"]))
        Run.objects.filter(pk=run.pk).update(
            version=chance.choice([None, *versions[::2], *[versions[4]] * 3])
        )

    for query, sort in product(["", "note=n0", "note=n4"], ["id", "-id", "version", "-version,id", "-scope"]):
        rows = RunFilterSet(QueryDict(f"{query}&sort={sort}"), Run.objects.all()).qs
        assert pagination.get_page(rows, 6, 2).rows == list(rows)[6:12], (query, sort)
        seen, cursor = read_after(rows, None, 6)
        while cursor:
            page, cursor = read_after(rows, cursor, 6)
            seen += page
        assert seen == list(rows), (query, sort)


def test_a_long_list_is_sorted_by_tenant(orders, globex, tmp_path, monkeypatch):
    monkeypatch.setattr(pagination, "COUNT_LIMIT", 2)
    connect(globex, "warehouse", f"sqlite:///{tmp_path}/theirs.db")
    workflows = [orders, add_workflow(globex, "orders")]
    ids = [add_run(workflows[n % 2]).pk for n in range(8)][::-1]

    for key, wanted in ("tenant", ids[1::2] + ids[::2]), ("-tenant", ids[::2] + ids[1::2]):
        rows = SiteRunFilterSet(QueryDict(f"sort={key}"), Run.objects.all()).qs
        assert [run.pk for n in (1, 2, 3) for run in pagination.get_page(rows, 3, n)] == wanted
