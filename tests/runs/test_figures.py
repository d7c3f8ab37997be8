"""Durations, progress, and sorting a long list by what it shows."""

from datetime import timedelta
from random import Random

import pytest
from django.http import QueryDict
from django.utils import timezone

from apps.runs.models import Run
from apps.runs.progress import attach_progress
from apps.runs.web.filters import RunFilterSet
from apps.ui import pagination
from tests.support.api import make_client
from tests.support.pages import add_node, add_run, add_workflow, client_for
from tests.support.tables import Page

HOUR = timedelta(hours=1)
SHOWN = {
    "duration": lambda run: run.elapsed and round(run.elapsed / HOUR, 1),
    "status": lambda run: run.display_status,
    "records": lambda run: run.records.loaded,
}


def test_a_long_list_sorts_and_filters_by_what_its_rows_show(acme, warehouse, viewer, monkeypatch):
    monkeypatch.setattr(pagination, "COUNT_LIMIT", 5)
    random, workflow, now = Random(7), add_workflow(acme, "nightly"), timezone.now()
    for _ in range(40):
        status, hours = (
            random.choice(["success", "success", "warning", "running", "queued"]),
            random.randint(1, 9),
        )
        values = {"loaded": (sql := random.randint(0, 9)) + random.randint(0, 3), "sql_loaded": sql}
        if status == "running":
            values |= {"started_at": now - 20 * HOUR, "shifted_start": now - (hours + 0.5) * HOUR}
        elif status != "queued":
            values |= {
                "duration": hours * HOUR,
                "undo_status": random.choice([None, None, "undone", "partly_undone"]),
            }
        add_run(workflow, status, **values)
    runs, api = list(Run.objects.all()), make_client(viewer)

    def find(query):
        return RunFilterSet(QueryDict(query), Run.objects.all(), member=viewer).qs

    for keys in ("duration", "-duration", "status,-records", "-status,duration", "records,-duration"):
        expected = runs
        for key in reversed(keys.split(",")):
            read = SHOWN[key.removeprefix("-")]
            filled = sorted(
                (one for one in expected if read(one) is not None), key=read, reverse=key[0] == "-"
            )
            expected = [*filled, *(one for one in expected if read(one) is None)]
        assert [
            run for page in (1, 2, 3, 4) for run in pagination.get_page(find(f"sort={keys}"), 10, page)
        ] == expected
    assert [*find("duration_from=7200&duration_to=18000")] == [
        one for one in runs if 2 <= (SHOWN["duration"](one) or 0) <= 5
    ]
    for status in ("success", "undone", "partly_undone"):
        assert [*find(f"status={status}")] == [one for one in runs if one.display_status == status] != []

    # An active run's duration grows between two pages of the API, and it still comes once.
    for key, name in {"duration": "elapsed", "-duration": "-elapsed", "status": "display_status"}.items():
        url, found = f"/api/v1/runs/?sort={name}&limit=3", []
        while url and len(found) <= len(runs):
            answer = api.get(url).json()
            url, found = answer["next"], [*found, *(one["id"] for one in answer["results"])]
        assert found == [one.pk for one in find(f"sort={key}")]


@pytest.mark.parametrize(
    ("status", "node", "is_at_work"),
    [
        ("running", {"status": "running", "lease_until": HOUR}, True),
        ("waiting", {"status": "waiting"}, False),  # for a lock or a file
        ("running", {"status": "queued", "ready_at": -HOUR}, False),  # for a worker
        ("running", {"status": "queued", "ready_at": HOUR}, False),  # to try again
    ],
)
def test_only_a_run_that_is_at_work_has_progress(acme, warehouse, viewer, status, node, is_at_work):
    workflow, now = add_workflow(acme, "nightly"), timezone.now()
    add_run(workflow, duration=10 * HOUR)
    run = add_run(workflow, status, started_at=now - 90 * HOUR, shifted_start=now - 20 * HOUR)
    add_node(
        run, "load", **{name: value if name == "status" else now + value for name, value in node.items()}
    )

    attach_progress([run])

    assert (run.progress and run.progress.percent) == (200 if is_at_work else None)
    assert (
        "usual" in Page(client_for(viewer).get(f"/t/acme/runs/{run.pk}/")).facts.get("Progress", "")
    ) == is_at_work
