"""`towpath up`, from start to stop."""

import json
import os
import signal
import socket
from urllib.error import HTTPError

import pytest

from tests.ops.journey import PRICES, Visitor, find_password, read_prices, set_up_prices
from tests.support.stack import embedded_only
from tests.support.waiting import wait_for


def test_first_start_serves_loads_and_stops_on_ctrl_c(towpath, tmp_path):
    site = towpath.up(CELERY_BROKER_URL="memory://")
    visitor = Visitor(site.url)
    visitor.sign_in("admin", find_password(site.output, "admin"))
    assert site.url.startswith("http://127.0.0.1:")
    with pytest.raises(HTTPError, match="400"):
        visitor.fetch("/sign-in/", Host="unknown.test")
    assert "TOWPATH_ALLOWED_HOSTS" in site.output

    set_up_prices(towpath, tmp_path)
    bearer = {
        "Authorization": f"Bearer {towpath.run('token', 'add', 'admin', '--tenant', 'acme').stdout.strip()}"
    }
    run = json.loads(visitor.fetch("/api/v1/workflows/prices/run/", {}, **bearer))
    wait_for(lambda: json.loads(visitor.fetch(f"/api/v1/runs/{run['id']}/", **bearer))["status"] == "success")
    assert read_prices(tmp_path) == PRICES

    assert site.stop() == 0
    assert site.members() == {}
    assert "Traceback" not in site.output and "WARNING" not in site.output

    again = towpath.up("--port", site.url.rpartition(":")[2])
    assert "Password" not in again.output
    again.popen.terminate()
    assert again.popen.wait(timeout=60) == 0
    assert again.members() == {}


@embedded_only
def test_a_taken_port_is_named_before_anything_is_created(towpath, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        port = other_program.getsockname()[1]
        result = towpath.run("up", "--port", port, expect=1)

    assert f"Port {port} is already in use" in result.stderr
    assert not (tmp_path / "home").exists()


@embedded_only
def test_children_die_with_a_killed_parent(portal_command):
    site = portal_command.up()
    assert len(site.members()) > 4

    site.popen.kill()

    wait_for(lambda: not site.members())


@embedded_only
def test_a_dead_child_is_reported_and_the_others_stop(worker):
    children = [pid for pid, command in worker.members().items() if "towpath-recover" in command]

    for pid in sorted(children, reverse=True):
        os.kill(pid, signal.SIGKILL)

    assert worker.popen.wait(timeout=60) == 1
    assert "The recovery worker was killed by signal 9" in worker.output
    wait_for(lambda: not worker.members())


@embedded_only
def test_a_child_that_will_not_stop_is_killed_after_the_grace_period(start_scheduler):
    scheduler = start_scheduler(TOWPATH_SHUTDOWN_SECONDS=0.2)
    (child,) = scheduler.members().keys() - {scheduler.popen.pid}
    os.kill(child, signal.SIGSTOP)

    assert scheduler.stop() == 0
    assert scheduler.members() == {}


@embedded_only
def test_a_grandchild_that_will_not_stop_has_gone_when_the_command_returns(portal_command):
    web = portal_command.start("web", "--port", 0, "--processes", 1, TOWPATH_SHUTDOWN_SECONDS=0.2)
    web.wait_until_ready()
    wait_for(lambda: len(web.members()) == 3)
    for pid in web.members().keys() - {web.popen.pid}:
        os.kill(pid, signal.SIGSTOP)

    web.popen.terminate()

    assert web.popen.wait(timeout=60) == 0
    assert web.members() == {}


@embedded_only
def test_the_demo_prints_logins_that_work(towpath):
    site = towpath.up("--demo")

    page = Visitor(site.url).sign_in("operator", find_password(site.output, "operator"))

    assert "Run Now" in page
