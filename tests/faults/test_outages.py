"""The portal's database drops a process's connection, or refuses a new one."""

import logging
import math
from contextlib import contextmanager
from datetime import timedelta

import pytest
from django.db import OperationalError, connection
from django.utils import timezone

from apps.core.db import outages
from apps.execution import scheduler, tasks
from apps.execution.worker.dispatch import claim_node
from apps.nodes.models import Node
from config.celery import app
from tests.support.api import make_client
from tests.support.cast import reload
from tests.support.running import start
from tests.support.waiting import wait_for

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(outages, "_logged_at", -math.inf)


@contextmanager
def outage():
    """This thread's connection leads to a database that is not there."""
    name = connection.settings_dict["NAME"]
    connection.close()
    connection.settings_dict["NAME"] = f"{name}/gone"
    try:
        yield
    finally:
        connection.settings_dict["NAME"] = name


def assert_one_plain_line(caplog):
    [record] = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert ("database cannot be used" in record.getMessage(), record.exc_info) == (True, None)


def test_the_scheduler_and_the_tasks_log_an_outage_once(caplog):
    with outage():
        scheduler.tick()
        app.tasks[tasks.look_for_work.name]("default")

    assert_one_plain_line(caplog)


def test_the_site_asks_callers_to_come_back(operator, client, caplog):
    api = make_client(operator)
    client.force_login(operator.user)
    api.raise_request_exception = client.raise_request_exception = False

    with outage():
        answer, page = api.get("/api/v1/runs/"), client.get("/t/acme/")

    assert (answer.status_code, answer["Retry-After"], answer.json()["code"]) == (503, "5", "unavailable")
    assert (page.status_code, b"Try again shortly" in page.content) == (503, True)
    assert_one_plain_line(caplog)
    assert api.get("/api/v1/runs/").status_code == 200


def test_an_error_in_one_query_is_no_outage():
    with pytest.raises(OperationalError) as raised, connection.cursor() as cursor:
        cursor.execute(f"SELECT {', '.join(['1'] * 3000)}")

    assert not outages.is_outage(raised.value)


def test_after_an_outage_workers_get_time_to_renew_their_leases(prices, settings):
    settings.TOWPATH_LEASE_SECONDS = 4
    run, sweeper = start(prices), scheduler.Sweeper()
    node = claim_node("default")
    Node.objects.update(lease_until=timezone.now() - timedelta(minutes=1))
    with outage(), pytest.raises(OperationalError):
        sweeper.recover_lost_work()

    sweeper.recover_lost_work()

    assert reload(node).status == "running"
    wait_for(lambda: sweeper.recover_lost_work() or run.nodes.filter(error_code="worker_lost").exists())
