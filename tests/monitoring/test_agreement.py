"""Every place that shows a figure shows the same one."""

import csv
import re
from collections import Counter
from datetime import timedelta
from importlib import import_module
from io import StringIO
from random import Random

import pytest
from click.testing import CliRunner
from django.apps import apps
from django.db import connection
from django.db.models import F

from apps.execution.models import TableLoad
from apps.monitoring.models import Rollup, Share
from apps.monitoring.prometheus import render_metrics
from apps.monitoring.rollups import update_rollups
from apps.nodes.models import Node
from apps.ops.cli import main
from apps.permissions.roles import save_role
from apps.runs.models import Run
from apps.runs.status import LABELS
from tests.monitoring.history import EVENTS, PAUSE, History
from tests.support.api import make_client, make_site_client
from tests.support.cast import join
from tests.support.pages import client_for
from tests.support.tables import Page

FIGURES = ("Received", "Ingested", "Skipped", "Failed")
CARDS = ("Records received", *FIGURES[1:])
COUNTED = ("workflow", "single_node", "reload", "repair")
DASHBOARD = "/t/acme/monitoring/"


def read(cells, labels=FIGURES):
    return [int(cells[label].split()[0].replace(",", "")) for label in labels]


def read_csv(response):
    return [*csv.DictReader(StringIO(response.getvalue().decode("utf-8-sig")))]


def add_up(rows):
    return [sum(column) for column in zip([0] * 4, *rows, strict=True)]


def read_api(figures, loaded="ingested"):
    return [figures[name] for name in ("received", loaded, "skipped", "failed")]


def follow(browser, line):
    """Click a line down to its runs, which must add up to it at each level. Return those runs' rows."""
    page = Page(browser.get(line["link"]))
    assert read(line) == read(page.facts, CARDS) == add_up(map(read, page.rows)), line
    assert line["Ingested rate"] == page.facts["Ingested rate"]
    assert page.rows
    return page.rows if page.rows[0]["id"] else [run for one in page.rows for run in follow(browser, one)]


def check_dashboard(member, query):
    """Return each run's figures, summed over the lines that lead to it."""
    browser = client_for(member)
    page, answer = (
        Page(browser.get(DASHBOARD + query)),
        make_client(member).get(f"/api/v1/monitoring/{query}").json(),
    )
    assert [read(line) for line in page.rows] == [read_api(line) for line in answer["results"]]
    sums = answer["filtered"]
    totals = [read_api(sums["total"]), add_up(map(read_api, sums["chart"])), add_up(map(read, page.rows))]
    assert totals == [read(page.facts, CARDS)] * 3
    runs = [run for line in page.rows for run in follow(browser, line)]
    return {run["id"]: add_up(read(one) for one in runs if one["id"] == run["id"]) for run in runs}


def check_runs(member):
    """The list, the run's page, the export and the command line say what the API says. Return that."""
    browser, api = client_for(member), make_client(member)
    runs = {one["id"]: one for one in api.get("/api/v1/runs/").json()["results"]}
    columns = "columns=id,status,records,duration,error"
    listed = Page(browser.get(f"/t/acme/runs/?all_scopes=1&size=100&{columns},workflow")).rows
    file = api.get(f"/api/v1/runs/export.csv?{columns},display_status,records_loaded,elapsed")
    exported = {int(row["id"]): row for row in read_csv(file)}
    assert [row["id"] for row in listed] == [*exported] == [*runs]
    for row in listed:
        run, saved = runs[row["id"]], exported[row["id"]]
        records, facts = run["records"], Page(browser.get(row["link"])).facts
        assert row["Status"] == facts["Status"] == LABELS[run["display_status"]]
        assert [saved[name] for name in ("status", "display_status", "error")] == [
            run["status"],
            run["display_status"],
            run["error"],
        ]
        assert read(row, ["Records"]) == [int(saved["records_loaded"])] == [records["loaded"]]
        assert read(facts, ["Records"]) == [records["received"]]
        assert int(saved["records"]) == run["rows"]["loaded"]
        for name in ("duration", "elapsed"):
            assert float(saved[name] or 0) == pytest.approx(run[f"{name}_seconds"] or 0, abs=0.01)
        if run["scope"] in COUNTED and run["version"]:
            steps = read_csv(browser.get(f"{row['link']}metrics.csv"))
            sums = [
                sum(int(one[name]) for one in steps) for name in ("Extracted", "Loaded", "Written by SQL")
            ]
            assert sums == [records[name] for name in ("received", "loaded", "sql_rows")]
        assert row["Duration"] == facts.get("Took", "—")
    output = CliRunner().invoke(main, "runs --limit 100 --tenant acme", catch_exceptions=False).output
    printed = re.findall(r"^ *(\d+) +\S+ +\S+ +(\S+) +\S+ \S+ +(\d+)", output, re.M)
    assert printed == [
        (str(pk), run["display_status"], str(run["records"]["loaded"])) for pk, run in runs.items()
    ]
    return runs


def check_sorts_and_filters(api, runs):
    def find(query):
        return [one["id"] for one in api.get(f"/api/v1/runs/?{query}").json()["results"]]

    for name, field in (("records", "rows"), ("records_loaded", "records")):
        loaded = {pk: run[field]["loaded"] for pk, run in runs.items()}
        assert find(f"sort={name}") == sorted(sorted(runs, reverse=True), key=loaded.get)
        assert find(f"{name}_from=1&{name}_to=25") == [pk for pk in runs if 1 <= loaded[pk] <= 25]
    for name in ("duration", "elapsed"):
        seconds = [runs[pk][f"{name}_seconds"] or 0 for pk in find(f"sort=-{name}")]
        assert seconds == sorted(seconds, reverse=True)
    for name in ("status", "display_status"):
        assert find(f"sort={name}") == sorted(runs, key=lambda pk: (runs[pk][name], -pk))
        assert find(f"{name}=success") == [pk for pk in runs if runs[pk][name] == "success"]
    assert find("status=undone") == [pk for pk in runs if runs[pk]["undone_at"]]
    assert find("duration_from=3600") == [pk for pk in runs if runs[pk]["restarts"]]
    assert find("duration_to=3600") == [pk for pk in runs if 0 < (runs[pk]["duration_seconds"] or 0) < 3600]
    assert find("elapsed_from=3600") == []


def take_picture():
    update_rollups()
    fields = ("pk", "undo_status", "sql_received", "sql_loaded")
    return [
        *([*model.objects.values_list(*fields)] for model in (Run, Node)),
        *({one.pk: (one.duration or PAUSE) < PAUSE for one in model.objects.all()} for model in (Run, Node)),
        sorted(TableLoad.objects.values_list("node", "identity")),
        sorted(
            Rollup.objects.values_list(
                "workflow", "quarter", "source", "received", "loaded", "skipped", "undone"
            )
        ),
    ]


def check_upgrade():
    """Put the figures back as the first release stored them, and migrate them."""
    before = take_picture()
    for model in (Run, Node):
        model.objects.exclude(shifted_start=None).update(duration=F("finished_at") - F("started_at"))
        model.objects.update(undo_status=None, shifted_start=None, sql_received=0, sql_loaded=0)
    TableLoad.objects.filter(node__run__scope="reload").delete()
    Share.objects.filter(run_id__in=Run.objects.filter(scope="reload")).update(source="-")
    for model in (Share, Rollup):
        model.objects.update(undone=0)
        model.objects.filter(workflow__version=None).update(skipped=0)
    assert all(old != new for old, new in zip(before, take_picture(), strict=True))

    sql, *steps = import_module("apps.monitoring.migrations.0003_stored_figures").Migration.operations
    with connection.cursor() as cursor:
        for statement in sql.sql:
            cursor.execute(statement)
    for step in steps:
        step.code(apps, None)

    assert take_picture() == before


@pytest.mark.parametrize("seed", [1, 2])
def test_each_line_of_the_dashboard_is_the_sum_of_the_runs_that_it_opens_on(
    transactional_db, acme, tenant_admin, site_admin, inbox, warehouse, seed
):
    random = Random(seed)
    history = History(tenant_admin, inbox, warehouse, random)
    for event in random.sample([*EVENTS, *random.sample(EVENTS, 2)], len(EVENTS) + 2):
        getattr(history, event)()
        if random.random() < 0.5:
            update_rollups()
    save_role(member=tenant_admin, name="lake", grants={"lake": ["view"]})
    limited, api = join(acme, "lake", "lake"), make_client(tenant_admin)

    runs = check_runs(tenant_admin)
    counted = {pk: read_api(run["records"], "loaded") for pk, run in runs.items() if run["scope"] in COUNTED}
    assert check_dashboard(tenant_admin, "") == check_dashboard(tenant_admin, "?by=workflow") == counted
    for query in ("?category=files&by=workflow", "?category=database", "?failures=true", "?q=SHOP&period=7d"):
        assert (
            0 < sum(map(sum, check_dashboard(tenant_admin, query).values())) < sum(map(sum, counted.values()))
        )
        whole = api.get(f"/api/v1/monitoring/{query}").json()
        assert read_api(whole["total"]) == add_up(map(read_api, whole["chart"])) == add_up(counted.values())
    check_sorts_and_filters(api, runs)
    gauges = dict(
        re.findall(r'^towpath_rows_24h{outcome="(\w+)",tenant="acme"} (\d+)', render_metrics().decode(), re.M)
    )
    assert [*map(int, read_api(gauges, "loaded"))] == add_up(counted.values())
    site = make_site_client(site_admin)
    assert [{**run, "tenant": "acme"} for run in runs.values()] == site.get("/api/v1/site/runs/").json()[
        "results"
    ]
    assert read_api(site.get("/api/v1/site/monitoring/").json()["total"]) == add_up(counted.values())

    # They are also true: the table holds what was ingested and not undone, and its page lists those loads.
    [(held,)] = warehouse.query("SELECT count(*) FROM orders")
    [line] = api.get("/api/v1/monitoring/?source=inbox").json()["results"]
    [table] = [one for one in api.get("/api/v1/tables/").json()["results"] if one["name"].endswith(" orders")]
    inserted = Counter()
    for load in Page(client_for(tenant_admin).get(f"/t/acme/tables/{table['id']}/?loads-size=100")).rows:
        inserted[load["Status"] == "Undone"] += read(load, ["Inserted"])[0]
    assert (
        (line["ingested"] - line["undone"], line["undone"])
        == (held, inserted[True])
        == (inserted[False], inserted[True])
    )
    assert [
        one["source"] for one in api.get("/api/v1/monitoring/?q=shop&failures=true").json()["results"]
    ] == ["shop"]
    for run in runs.values():
        assert run["rows"]["loaded"] == run["records"]["loaded"] + run["records"]["sql_rows"]
        assert timedelta(
            seconds=(run["duration_seconds"] or 0) - (run["elapsed_seconds"] or 0)
        ) // PAUSE == bool(run["restarts"])

    # A nested workflow of a hidden type gives the dashboard no figure and no source.
    seen = {
        pk: [0] * 4 if runs[pk]["workflow"] == "outer" else one
        for pk, one in counted.items()
        if runs[pk]["type"] == "lake"
    }
    assert check_dashboard(limited, "") == seen
    assert "hr" not in [line["name"] for line in Page(client_for(limited).get(DASHBOARD)).rows]
    hidden = (
        make_client(limited)
        .get("/api/v1/runs/export.json?workflow=outer&status=failed&columns=error,trace")
        .getvalue()
    )
    assert b"of another type" in hidden

    check_upgrade()
