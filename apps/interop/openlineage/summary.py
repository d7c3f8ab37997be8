"""Compute the status, times, counts and errors of a report's run or node."""

import json
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Case, F, Q, QuerySet, When

from apps.engine.errors import ASSERTION_FAILED, cite
from apps.engine.limits import make_storable
from apps.interop.models import Report
from apps.interop.openlineage.events import ENDS, Facts
from apps.nodes.models import Node
from apps.runs.models import Run
from apps.runs.status import ACTIVE, Status

SILENT = "silent"
FAILED = "external_failed"
ASSERTION = "The assertion "
UNSURE = ", and may have been skipped."
MAX_CITED_LENGTH = 10_000
FAILURES = (Status.FAILED, Status.RUNNING_ERROR)
STATUSES = dict(zip(ENDS, (Status.SUCCESS, Status.CANCELLED, Status.FAILED), strict=True))
SILENCE = "This job went silent without reporting its end, so its outcome is unknown. Look in its own tool."


def sum_counts(report: Report) -> list[int]:
    """Return the report's totals. A job's own count replaces its children's, which are the same rows."""
    totals, is_counted = list(report.below), bool(report.below[2])
    for place, side in enumerate(("input ", "output ")):
        if counts := [fact[-1] for key, fact in report.facts.items() if key.startswith(side)]:
            totals[place], is_counted = sum(counts), True
    return [*totals[:2], int(is_counted)]


def compute_fields(report: Report, children: QuerySet[Node]) -> dict[str, Any]:
    """Return the report's values for the fields that runs and nodes share."""
    facts = report.facts
    failure = _find_first(children, *FAILURES)
    status = _find_status(report, children, failure)
    start = datetime.fromisoformat(facts.get("start", facts["first"]))
    end = datetime.fromisoformat(facts["end"][1] if "end" in facts else facts["last"])
    fields = {
        "status": status,
        "queued_at": start,
        "started_at": start,
        "finished_at": None if status in ACTIVE else end,
        "duration": max(end - start, timedelta()) if "end" in facts and "start" in facts else None,
        "received": report.totals[0],
        "loaded": report.totals[1],
        "is_counted": bool(report.totals[2]),
        **dict.fromkeys(("error_step", "error_code", "error", "trace", "warning"), ""),
    }
    if status == Status.ERROR:
        fields |= {"error_code": SILENT, "error": SILENCE}
    elif status in FAILURES:
        fields |= _explain_failure(facts, failure, children)
    elif status == Status.SUCCESS and (warning := _warn(facts, failure, children)):
        fields |= {"status": Status.WARNING, "warning": make_storable(warning)}
    return fields


def _find_status(report: Report, children: QuerySet[Node], failure: Node | None) -> Status:
    if "end" in report.facts:
        return STATUSES[ENDS[report.facts["end"][0]]]
    if report.heard_at:
        return Status.RUNNING_ERROR if failure else Status.RUNNING
    if report.facts["job"][0] or children.filter(status__in=(*ACTIVE, Status.ERROR)).exists():
        return Status.ERROR
    # The job is known only from its children's events, and they have all ended.
    if not failure and children.filter(status=Status.CANCELLED).exists():
        return Status.CANCELLED
    return Status.FAILED if failure else Status.SUCCESS


def _explain_failure(facts: Facts, failure: Node | None, children: QuerySet[Node]) -> dict[str, str]:
    """Return the error fields. Prefer a child's error, since a parent's tends to say only that one failed."""
    _, error, trace = facts.get("error", ("", "", ""))
    is_explained = failure and failure.error_code in (FAILED, ASSERTION_FAILED)
    if not is_explained and (named := _name_assertions(facts, with_warnings=not (error or failure))):
        message = f"{named.removesuffix('.')}{cite(error[:MAX_CITED_LENGTH])}."
        return {"error_code": ASSERTION_FAILED, "error": make_storable(message), "trace": trace}
    if failure and (is_explained or not error):
        return {
            "error_step": failure.error_step or failure.path,
            "error_code": failure.error_code,
            "error": failure.error,
            "trace": failure.trace,
        }
    if error:
        return {"error_code": FAILED, "error": error, "trace": trace}
    # Some tools complete the job of a failed test, and fail only its parent.
    if tested := _find_first(children.filter(warning__startswith=ASSERTION), Status.WARNING):
        return {"error_step": tested.path, "error_code": ASSERTION_FAILED, "error": tested.warning}
    return {"error_code": f"{FAILED}_unexplained", "error": "The job failed, and did not report why."}


def _warn(facts: Facts, failure: Node | None, children: QuerySet[Node]) -> str:
    if failure:
        return f"{failure.step} failed: {failure.error}"
    if named := _name_assertions(facts, with_warnings=True):
        return named
    child = _find_first(children, Status.WARNING, Status.ERROR)
    return f"{child.step}: {child.warning or child.error}" if child else ""


def _name_assertions(facts: Facts, *, with_warnings: bool) -> str:
    """Name the first assertion that failed, and count the others. Those that only warn come last."""
    keys = (
        key.removeprefix("check ") for key, fact in facts.items() if key.startswith("check ") and fact[-1]
    )
    # A stored key may end after the assertion's type.
    failed = [[*json.loads(key), "", "", ""][1:7] for key in keys]
    # A test may be reported both on its dataset and on its run.
    placed = {name for dataset, _, _, name, *_ in failed if dataset}
    checks = sorted(
        (severity == "warn", bool(mark), dataset, column, assertion, name)
        for dataset, column, assertion, name, severity, mark in failed
        if (dataset or name not in placed) and (with_warnings or severity != "warn")
    )
    if not checks:
        return ""
    _, is_unsure, dataset, column, assertion, name = checks[0]
    title = f"{name} ({assertion})" if name and assertion not in name else name or assertion
    place = f" on {'.'.join(filter(None, (dataset, column)))}" if dataset or column else ""
    if is_unsure:
        return f"{ASSERTION}{title} did not pass{place}{UNSURE}"
    others = sum(not check[1] for check in checks[1:])
    more = f" So did {others:,} more." if others else ""
    return f"{ASSERTION}{title} failed{place}.{more}"


def find_assertion_warning(run: Run) -> str:
    """Return the sentence about an assertion that failed in a reported run, which completed all the same."""
    if run.warning.startswith(ASSERTION):
        return run.warning
    named = Q(error_code=ASSERTION_FAILED) | Q(warning__startswith=ASSERTION)
    node = _find_first(run.nodes.filter(named), Status.WARNING, *FAILURES)
    return node.error or node.warning if node else ""


def _find_first(children: QuerySet[Node], *statuses: Status) -> Node | None:
    is_unsure = Q(error__endswith=UNSURE) | Q(warning__endswith=UNSURE)
    rank = Case(When(is_unsure, then=1), default=0)
    order = (rank, F("finished_at").asc(nulls_last=True), "step", "error", "warning")
    return children.filter(status__in=statuses).order_by(*order).first()
