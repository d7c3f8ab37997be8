"""Workflows that start after others, and what the scheduler does for them."""

from django.utils import timezone

from apps.execution.outbox import publish_end
from apps.execution.triggers.after.start import notice_new_data, recheck_inputs
from apps.runs.models import Trigger
from tests.support.cast import apply
from tests.support.pages import add_run

IDLE = "{id: work, sql: {connection: warehouse, run: SELECT 1}}"


def define(name, after="", steps=IDLE, more=""):
    return f"name: {name}\n{f'after: {{{after}}}' if after else ''}\nsteps: [{steps}]\n{more}"


def add(tenant, name, after="", steps=IDLE, more=""):
    return apply(tenant, define(name, after, steps, more))


def on_table(name, connection="warehouse"):
    return f"tables: [{{connection: {connection}, table: '{name}'}}]"


def writing(table, connection="warehouse", run="SELECT 1", step="write"):
    return f"{{id: {step}, sql: {{connection: {connection}, run: '{run}', writes: ['{table}']}}}}"


def tick():
    notice_new_data()
    recheck_inputs()


def list_starts(workflow):
    """After a tick of the scheduler, the runs that `after` has made, oldest first."""
    tick()
    return list(workflow.runs.filter(trigger=Trigger.AFTER).order_by("pk"))


def deliver(workflow, status="success", *, is_new=True, **values):
    """Record an ended run as the planner does, without executing it."""
    now = timezone.now()
    run = add_run(workflow, status, finished_at=now, new_data_at=now if is_new else None, **values)
    publish_end(run.pk, status)
    return run
