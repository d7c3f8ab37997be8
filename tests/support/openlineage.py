"""Events to send, and what became of them."""

from apps.interop.openlineage.intake import accept_event
from apps.runs.models import Run
from apps.workflows.models import Workflow

SHOWN = (
    *("status", "started_at", "finished_at", "duration", "received", "loaded", "is_counted"),
    *("error_step", "error_code", "error", "warning"),
)


def make_event(uid, kind="START", second=0, *, parent=None, name=None, rows=None, error=None):
    facets = {"errorMessage": {"message": error}} if error else {}
    if parent:
        facets["parent"] = {"run": {"runId": parent}, "job": {"namespace": "n", "name": parent}}
    statistics = {} if rows is None else {"outputStatistics": {"rowCount": rows}}
    return {
        "eventType": kind,
        "eventTime": f"2026-03-01T02:00:{second:02}Z",
        "run": {"runId": uid, "facets": facets},
        "job": {"namespace": "n", "name": name or uid},
        "outputs": [{"namespace": "db", "name": "orders", "outputFacets": statistics}],
    }


def send(member, *events):
    for event in events:
        accept_event(member, event)


def picture():
    """All that users see of the runs, without ids."""
    runs = {}
    for run in Run.objects.all():
        nodes = run.nodes.in_bulk()
        shown = [
            repr([one.path, one.has_reports, [nodes[pk].path for pk in one.ancestors], *_show(one)])
            for one in nodes.values()
        ]
        runs[run.external_id] = (run.workflow.name, run.for_date, _show(run), sorted(shown))
    return runs, list(Workflow.objects.values_list("name", flat=True))


def _show(one):
    return [getattr(one, name) for name in SHOWN]
