"""What real workers and the scheduler load. With PYTHONVERBOSE, each process logs its imports."""

import re

from django.http import QueryDict

from apps.exports.services import start_export
from apps.runs.web.exports import RunSource
from tests.support.cast import reload
from tests.support.running import start, wait_until_ended
from tests.support.waiting import wait_for

PAGES_AND_API = re.compile(
    r"apps\.ui|apps\.\w+\.(admin|api|templatetags|web)\b|config\.urls|unfold\.(admin|views)|rest_framework"
    r"|django_filters|django_tables2"
)


def list_modules(process):
    return set(re.findall(r"^import '([\w.]+)'", process.output, flags=re.MULTILINE))


def test_workers_and_the_scheduler_load_no_pages_until_an_export_is_written(portal_command, prices, viewer):
    run = start(prices)
    worker = portal_command.start("worker", "--concurrency", 1, PYTHONVERBOSE=1)
    scheduler = portal_command.start("beat", PYTHONVERBOSE=1)
    for process in worker, scheduler:
        process.wait_until_ready()
    assert wait_until_ended(run).status == "success"
    wait_for(lambda: "apps.alerts.routes" in list_modules(scheduler))

    modules = list_modules(worker) | list_modules(scheduler)
    assert {"apps.engine.steps.copy", "apps.exports.worker"} <= modules
    assert not modules & {"duckdb", "gunicorn", "pandas"}
    assert set(filter(PAGES_AND_API.match, modules)) == set()

    export = start_export(source=RunSource(viewer.user, viewer), format="xlsx", query=QueryDict())
    wait_for(lambda: reload(export).state == "ready")

    modules = list_modules(worker)
    assert {"apps.ui.writers", "apps.ui.filters"} <= modules
    assert not modules & {"apps.ui.sites", "apps.ui.views", "rest_framework"}
