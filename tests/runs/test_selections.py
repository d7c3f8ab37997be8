"""Bulk actions on runs and schedules."""

import pytest
from django.test import Client

from apps.permissions.tokens import create_token
from apps.runs.models import Run
from tests.support.cast import apply, connect
from tests.support.pages import add_node, add_run, add_workflow, client_for


@pytest.fixture
def foreign_run(globex):
    connect(globex, "warehouse", "sqlite:////srv/data/other.db")
    return add_run(add_workflow(globex, "secret"), "failed")


def call(member, path, **body):
    headers = {"Authorization": f"Bearer {create_token(member=member)[1]}"}
    return Client().post(f"/api/v1/{path}/", body, content_type="application/json", headers=headers)


def test_one_refusal_blocks_no_other_run(prices, tenant_admin, foreign_run):
    active, ended = add_run(prices, "running"), add_run(prices)

    results = call(tenant_admin, "runs/delete", ids=[active.pk, foreign_run.pk, ended.pk]).json()["results"]

    assert results == [
        {"id": active.pk, "done": False, "refusal": "This run is still active. Stop it first."},
        {"id": foreign_run.pk, "done": False, "refusal": "It does not exist, or you may not see it."},
        {"id": ended.pk, "done": True, "refusal": ""},
    ]
    assert set(Run.objects.all()) == {active, foreign_run}


def test_stopping_and_restarting_need_their_permissions(prices, viewer, operator):
    queued, failed = add_run(prices, "queued"), add_run(prices, "failed")
    add_node(failed, "tidy", "failed", version=prices.version)

    for member, done in (viewer, False), (operator, True):
        assert call(member, "runs/stop", ids=[queued.pk]).json()["results"][0]["done"] is done
        assert call(member, "runs/restart", ids=[failed.pk]).json()["results"][0]["done"] is done
        assert list(Run.objects.active()) == [failed if done else queued]


@pytest.mark.parametrize("newest", [False, True])
def test_several_runs_restart_with_their_own_or_the_newest_definition(acme, prices, operator, newest):
    first, runs = prices.version, [add_run(prices, "failed") for _ in range(2)]
    second = apply(acme, f"{first.source}\n# fixed").version

    call(operator, "runs/restart", ids=[runs[0].pk], newest=newest)
    client_for(operator).post("/t/acme/runs/restart/", {"ids": runs[1].pk, "definition": "newest" * newest})

    assert first != second
    assert [run.version for run in Run.objects.active()] == [second if newest else first] * 2


def test_schedules_are_switched_by_name(acme, prices, operator):
    steps = "[{id: a, sql: {connection: warehouse, run: SELECT 1}}]"
    tick = apply(acme, f"name: tick\nschedule: {{every: 1h}}\nsteps: {steps}")

    results = call(operator, "schedules/switch", workflows=["prices", "tick"], enabled=True).json()["results"]

    assert "has no schedule" in results[0]["refusal"]
    tick.refresh_from_db()
    assert tick.schedule.is_enabled


def test_a_page_neither_names_nor_touches_another_tenants_run(prices, tenant_admin, foreign_run):
    client, ids = client_for(tenant_admin), {"ids": f"{add_run(prices).pk},{foreign_run.pk}"}

    assert "secret" not in client.get("/t/acme/runs/delete/", ids).text
    assert Run.objects.count() == 2
    response = client.post("/t/acme/runs/delete/?next=//elsewhere.invalid/", ids, follow=True)

    assert response.redirect_chain == [("/t/acme/runs/", 302)]
    assert "Deleted 1 run." in response.text
    assert f"#{foreign_run.pk}: It does not exist" in response.text
    assert list(Run.objects.all()) == [foreign_run]


@pytest.mark.parametrize("ids", ["", "1,x", "9" * 30, ",".join(["1"] * 301)], ids=lambda ids: ids[:9])
def test_a_bad_selection_gives_a_message(tenant_admin, ids):
    client = client_for(tenant_admin)

    for send in client.get, client.post:
        assert (
            'role="alert">' + ("Choose at most" if len(ids) > 99 else "No rows")
            in send(f"/t/acme/runs/stop/?ids={ids}", {"ids": ids}).text
        )
