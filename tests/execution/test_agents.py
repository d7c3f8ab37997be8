import os
import re
import signal
import socket
import sys
from datetime import timedelta

import pytest
from django.utils import timezone
from playwright.sync_api import expect

from apps.core import broker
from apps.core.errors import Invalid, Refused
from apps.execution.agents import Reporter, is_scheduler_running
from apps.execution.models import ProcessHeartbeat
from apps.execution.scheduler import resend_wakeups
from apps.nodes.models import Node
from apps.permissions.models import AuditEvent
from apps.workflows.agents import save_agent
from apps.workflows.models import Agent
from config.celery import app
from tests.ops.journey import Visitor
from tests.support.api import make_client
from tests.support.cast import apply, connect, reload
from tests.support.pages import client_for, sign_in
from tests.support.running import start, wait_until_ended
from tests.support.stack import embedded_only
from tests.support.waiting import wait_for

pytestmark = pytest.mark.usefixtures("warehouse")


def add(tenant, keys="", name="tidy"):
    return apply(
        tenant, f"name: {name}\n{keys}\nsteps: [{{id: a, sql: {{connection: warehouse, run: SELECT 1}}}}]"
    )


def purge(queue):
    with app.connection_for_write() as connection:
        connection.default_channel.queue_purge(queue)


def list_children(process, words):
    return {pid for pid, command in process.members().items() if words in command}


def test_a_tenant_pins_only_to_agents_that_are_open_to_it(acme, globex):
    save_agent(name="on-site", tenants=[globex])
    with pytest.raises(Invalid, match="no agent `on-site`"):
        add(acme, "agent: on-site")

    save_agent(name="on-site", tenants=[acme])
    workflow = add(acme, "agent: on-site")
    save_agent(name="on-site", tenants=[])

    with pytest.raises(Refused, match="no agent `on-site`"):
        start(workflow)
    assert AuditEvent.objects.filter(tenant=acme, action__startswith="agent.").count() == 2


def test_a_new_worker_finds_its_agent_s_work_unprompted_and_reports(acme, portal_command, start_worker):
    portal_command.run("agent", "set", "on-site", "--tenant", "acme")
    pinned, other = start(add(acme, "agent: on-site")), start(add(acme, name="other"))
    purge("work.on-site")

    worker = start_worker("--agent", "on-site", "--concurrency", 1)

    assert (wait_until_ended(pinned).status, reload(other).status) == ("success", "queued")
    pulse = wait_for(ProcessHeartbeat.objects.first)
    assert (pulse.agent, pulse.concurrency, pulse.host) == ("on-site", 1, socket.gethostname())
    assert re.search(r"on-site +online +1 .* acme", portal_command.run("agent", "list").stdout)
    assert worker.stop() == 0
    assert not ProcessHeartbeat.objects.exists()


def test_up_replaces_a_dead_pool_process_worker_or_scheduler(acme, portal_command):
    workflow = add(acme)
    site = portal_command.up("--concurrency", 1)
    run = wait_until_ended(start(workflow))

    os.kill(int(run.nodes.get().worker.rpartition(":")[2]), signal.SIGKILL)
    assert wait_until_ended(start(workflow)).status == "success"

    doomed = list_children(site, "towpath-worker") | list_children(site, "towpath-beat")
    for pid in sorted(doomed, reverse=True):
        os.kill(pid, signal.SIGKILL)
    assert wait_until_ended(start(workflow)).status == "success"
    wait_for(lambda: ProcessHeartbeat.objects.filter(kind="clock").count() == 2)
    assert "The scheduler was killed by signal 9. It starts again" in site.output
    assert site.stop() == 0


@embedded_only
def test_an_idle_site_ends_its_used_processes_and_forks_others_on_demand(acme, portal_command):
    workflow = add(acme)
    site = portal_command.up(TOWPATH_IDLE_SECONDS=0.3)
    visitor = Visitor(site.url)
    wait_for(lambda: len(list_children(site, "towpath-web")) == 3)

    for _ in range(2):
        web = list_children(site, "towpath-web")
        assert "password" in visitor.fetch("/sign-in/")
        assert wait_until_ended(start(workflow)).status == "success"

        wait_for(lambda: len(list_children(site, "towpath-worker")) == 1)
        wait_for(lambda web=web: visitor.fetch("/healthz") and web - list_children(site, "towpath-web"))
        wait_for(lambda: len(list_children(site, "towpath-web")) == 3)
    assert site.stop() == 0
    assert not re.search("Traceback|WARNING|ERROR", site.output)


def test_up_ends_if_a_child_never_becomes_ready(portal_command):
    broken = "from apps.ops import cli; cli.processes.roles.tick = lambda ready: exit(3); cli.main()"
    portal_command.program = sys.executable

    result = portal_command.run("-c", broken, "up", "--port", 0, expect=1)

    assert "The scheduler ended with exit code 3, so Towpath has stopped" in result.stderr


def test_wakeups_are_repeated_only_when_none_is_waiting(transactional_db, acme):
    start(add(acme))
    purge("work.default")
    Node.objects.update(ready_at=timezone.now() + timedelta(hours=1))
    resend_wakeups()
    assert broker.count_messages("work.default") == 0

    Node.objects.update(ready_at=timezone.now())
    for _ in range(20):
        resend_wakeups()

    assert broker.count_messages("work.default") == 1


def test_a_broker_that_hangs_does_not_block_the_scheduler(acme, start_scheduler):
    workflow = add(acme, "schedule: {every: 1s, enabled: true}")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        scheduler = start_scheduler(
            REDIS_URL=f"redis://127.0.0.1:{silent.getsockname()[1]}/0", TOWPATH_TICK_SECONDS=0.1
        )

        wait_for(lambda: workflow.runs.count() >= 3, timeout=15)

        # Once from the command, which looks for a restore, and once from the scheduler that it starts.
        assert scheduler.output.count("The broker does not answer") == 2
        assert is_scheduler_running()
        assert scheduler.stop() == 0
    assert not is_scheduler_running()


def test_a_tenant_sees_only_its_own_agents_queue_and_runs(acme, globex, viewer, tmp_path):
    connect(globex, "warehouse", f"sqlite:///{tmp_path}/globex.db")
    save_agent(name="theirs", tenants=[globex])
    start(add(globex, name="payroll"))
    start(add(acme))
    Reporter("worker", agent="default", concurrency=4).report()
    ProcessHeartbeat.objects.update(host="secret-host")
    api, client = make_client(viewer), client_for(viewer)

    (agent,) = api.get("/api/v1/agents/").json()["results"]
    text = client.get("/t/acme/agents/").text + client.get("/t/acme/agents/default/runs/").text

    assert [agent[key] for key in ("name", "status", "concurrency", "queued")] == ["default", "online", 4, 1]
    assert "tidy" in text and not re.search("theirs|payroll|secret-host", text)
    assert client.get("/t/acme/agents/theirs/runs/").status_code == 404
    assert client.get("/admin/agents/").status_code == 403
    ProcessHeartbeat.objects.update(seen_at=timezone.now() - timedelta(seconds=30))
    assert api.get("/api/v1/agents/").json()["results"][0]["status"] == "lost"


def test_the_console_manages_agents(acme, site_admin):
    client = client_for(site_admin)
    client.post(
        "/admin/agents/add/", {"name": "on-site", "description": "In the depot", "tenants": [acme.pk]}
    )
    start(add(acme, "agent: on-site"))
    Reporter("worker", agent="default", concurrency=4).report()
    url = f"/admin/agents/{Agent.objects.get(name='on-site').pk}"

    text = client.get("/admin/agents/").text

    assert all(
        words in text for words in ("In the depot", socket.gethostname(), "The scheduler is not running")
    )
    assert "tidy" in client.get("/admin/agents/on-site/runs/").text
    assert "In the depot" in client.get(f"{url}/change/").text
    assert "has unfinished runs" in client.post(f"{url}/delete/", {"post": "yes"}, follow=True).text


def test_an_operator_switches_a_schedule_on_and_follows_its_runs(
    acme, operator, live_server, worker, start_scheduler, page
):
    add(acme, "schedule: {every: 2s}")
    start_scheduler()
    page.set_viewport_size({"width": 1280, "height": 800})
    sign_in(page, f"{live_server.url}/t/acme/workflows/", operator)
    switch = page.get_by_role("switch", name="Enabled: tidy")
    expect(switch).not_to_be_checked()

    switch.click()
    expect(switch).to_be_checked()
    page.get_by_role("link", name="Success", exact=True).wait_for()
    assert page.locator(".tp-scroll").evaluate("box => box.scrollWidth <= box.clientWidth")

    page.get_by_role("link", name="Schedules").click()
    expect(page.locator("#schedules")).to_contain_text("Every 2 seconds")
    switch.click()
    expect(switch).not_to_be_checked()

    page.get_by_role("link", name="Agents").click()
    expect(page.locator("#agents")).to_contain_text("Online")
    page.get_by_role("link", name="Runs on default").click()
    expect(page.locator("#jobs")).to_contain_text("tidy")
