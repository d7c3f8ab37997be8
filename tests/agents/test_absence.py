"""What people see of a remote agent that is silent, or of the wrong version."""

import re
from datetime import timedelta

import pytest
from django.utils import timezone

from apps.alerts.models import Channel, Delivery, Incident, Round
from apps.execution.models import ProcessHeartbeat
from apps.workflows.models import Agent
from tests.agents.caller import Caller, pin, refusal, towpath
from tests.alerts.conftest import tick, wakeups  # noqa: F401
from tests.support.api import make_client, make_site_client
from tests.support.pages import client_for
from tests.support.running import start


def fall_silent(depot, minutes=5):
    depot.poll(free_slots=0)
    for rows in ProcessHeartbeat.objects.all(), Agent.objects.filter(name="depot"):
        rows.update(seen_at=timezone.now() - timedelta(minutes=minutes))


@pytest.fixture
def list_events(acme):
    Channel.objects.create(tenant=acme, name="on call", medium="email").rules.create()
    return lambda: [
        (one["event"], one["workflow"], one["reason"])
        for delivery in Delivery.objects.order_by("pk")
        for one in delivery.events
        if one["kind"] == "agent_silent"
    ]


def test_a_silent_agent_alerts_once_for_each_of_its_workflows_and_recovers(depot, acme, list_events):
    Caller("unused", acme)
    pin(acme), pin(acme, "default", "local"), pin(acme, "unused", "being-set-up")
    fall_silent(depot)

    for _ in range(3):
        tick()
    depot.poll()
    tick()

    opened, recovered = list_events()
    assert opened[:2] == ("opened", "tidy") and "depot has not contacted the portal for 5" in opened[2]
    assert recovered[:2] == ("recovered", "tidy")


def test_agents_have_time_to_call_after_the_portal_was_down(depot, acme):
    pin(acme)
    Round.objects.create(name="agents", due_at=timezone.now() - timedelta(hours=8))
    fall_silent(depot, minutes=480)

    tick()
    depot.poll()
    tick()

    assert not Incident.objects.filter(kind="agent_silent").exists()


def test_the_wrong_version_alerts_unless_another_process_works(depot, acme, list_events):
    pin(acme)
    (working := Caller("depot")).poll()
    refusal(depot.poll, version="99.0.1")
    tick(), tick()
    assert not list_events()

    working.post("sign-off", working.describe())
    tick(), tick()

    assert "It runs Towpath 99.0.1" in list_events()[0][2]


def test_every_page_that_matters_says_that_the_agent_is_silent(depot, acme, viewer, site_admin, settings):
    run, console, member = start(pin(acme)), client_for(site_admin), client_for(viewer)
    pages = [(console, "/admin/"), (console, "/admin/agents/")]
    pages += [(member, "/t/acme/agents/"), (member, f"/t/acme/runs/{run.pk}/")]
    assert "depot has never contacted the portal" in member.get(pages[-1][1]).text
    depot.poll(free_slots=0)
    assert not any("contacted the portal" in client.get(url).text for client, url in pages)

    fall_silent(depot)

    for client, url in pages:
        assert re.search("depot has not contacted the portal (for 5|since )", client.get(url).text), url
    settings.TOWPATH_METRICS_TOKEN = "secret"
    metrics = console.get("/metrics", headers={"Authorization": "Bearer secret"}).text
    assert float(re.search(r'agent_silent_seconds\{agent="depot"\} (.*)', metrics)[1]) >= 300


def test_the_lists_show_kind_version_last_contact_and_command(depot, viewer, site_admin, settings):
    settings.TOWPATH_URL, settings.TOWPATH_METRICS_TOKEN = "http://etl.example.com", "secret"
    command = "towpath agent run --url http://etl.example.com"
    refusal(depot.poll, version="99.0.1")
    ProcessHeartbeat.objects.update(seen_at=timezone.now() - timedelta(hours=1))  # It has exited.

    console, tenants = client_for(site_admin).get("/admin/agents/"), client_for(viewer).get("/t/acme/agents/")
    of_site = make_site_client(site_admin).get("/api/v1/site/agents/depot/").json()

    for page in console, tenants:
        assert all(words in page.text for words in ("Remote 99.0.1", "Wrong version", command))
    assert "depot-1" in console.text and "depot-1" not in tenants.text
    expected = {"is_remote": True, "version": "99.0.1", "status": "wrong_version", "command": command}
    assert of_site.items() >= expected.items() and of_site["seen_at"] and of_site["workers"] == 0
    assert of_site.items() >= make_client(viewer).get("/api/v1/agents/").json()["results"][1].items()
    assert re.search(rf"depot +wrong_version .* remote +99.0.1 +20.* UTC +{command}", towpath("agent list"))
    metrics = depot.client.get("/metrics", headers={"Authorization": "Bearer secret"}).text
    assert 'agent_wrong_version{agent="depot"} 1.0' in metrics
