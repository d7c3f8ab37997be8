"""A browser sign-in, and runs written straight into the database for pages to show."""

import logging
from datetime import timedelta
from urllib.parse import urljoin

from django.test import Client
from django.utils import timezone

from apps.nodes.models import LogLine, Node
from apps.runs.models import Run
from apps.runs.status import ACTIVE
from tests.support.cast import apply


def client_for(who):
    client = Client()
    client.force_login(getattr(who, "user", who))
    return client


def sign_in(page, url, who):
    """Open the address with a session ready made, which saves loading the form."""
    cookie = client_for(who).cookies["sessionid"]
    page.context.add_cookies([{"name": cookie.key, "value": cookie.value, "url": urljoin(url, "/")}])
    page.goto(url)


def add_workflow(tenant, name, type="lake"):
    """Add a workflow, which needs the connection `warehouse`."""
    steps = "[{id: tidy, sql: {connection: warehouse, run: SELECT 1}}]"
    return apply(tenant, f"name: {name}\ntype: {type}\nsteps: {steps}\n")


def add_run(workflow, status="success", **values):
    now = timezone.now()
    if status != "queued":
        values.setdefault("started_at", now - timedelta(seconds=2))
    if status not in ACTIVE:
        values = {"finished_at": now, "duration": timedelta(seconds=2), **values}
    return Run.objects.create(
        tenant=workflow.tenant,
        workflow=workflow,
        version=workflow.version,
        type=workflow.type,
        trigger="browser",
        status=status,
        **values,
    )


def add_node(run, path, status="success", **values):
    return Node.objects.create(
        run=run, tenant=run.tenant, step=path, path=path, kind="copy", status=status, **values
    )


def add_log(run, *messages, node=None, level=logging.INFO):
    now = timezone.now()
    LogLine.objects.bulk_create(LogLine(run=run, node=node, at=now, level=level, message=m) for m in messages)
