"""The dialog that shows the error of a run, or of one of its nodes."""

from typing import Any

from django.http import HttpRequest
from django.urls import reverse

from apps.nodes.models import Node
from apps.runs.models import Run


def describe_error(
    request: HttpRequest, run: Run, failed: Run | Node, *, may_see_trace: bool
) -> dict[str, Any]:
    """Return the dialog's context. `report` is what Copy copies, and makes sense in a chat or a ticket."""
    path = failed.error_step or (failed.path if isinstance(failed, Node) else "")
    trace = failed.trace if may_see_trace else ""  # A trace can quote SQL.
    facts = {
        "Run": f"{run}, {request.build_absolute_uri(reverse('tenant:run', args=[run.pk]))}",
        "Execution Path": path,
        "Code": failed.error_code,
    }
    heading = "\n".join(f"{name}: {value}" for name, value in facts.items() if value)
    report = "\n\n".join(filter(None, (heading, failed.error, "" if failed.is_trace_routine else trace)))
    return {"run": run, "failed": failed, "path": path, "trace": trace, "report": report}
