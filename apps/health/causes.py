"""Group failing workflows by cause, across tenants. It quotes errors, so it is for site admins alone."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from apps.core.db.locks import database_now
from apps.health import error_text
from apps.health.assess import Assessment, Health, classify
from apps.nodes.nested_workflows import NESTED_FAILED, reveal_errors
from apps.runs.models import Run
from apps.runs.status import ENDED_BADLY
from apps.workflows.models import Workflow

# These errors read the same whatever the step was doing, so the step is part of their cause.
NAMELESS_CODES = ("program_failed", "http_status", "http_timeout", "http_failed", "timeout", NESTED_FAILED)
NAMELESS_CHECK = "where there should be none"


class Failure(NamedTuple):
    """The run that makes a workflow failing, in the order of `FAILURE_FIELDS`."""

    run_id: int
    restarts: int
    newest_version: int
    tenant_slug: str
    tenant_name: str
    workflow_name: str
    step: str
    error_code: str
    error: str


FAILURE_FIELDS = (
    *("pk", "restarts", "workflow__version", "tenant__slug", "tenant__name", "workflow_name"),
    *("error_step", "error_code", "error"),
)


@dataclass(frozen=True)
class Cause:
    title: str
    failures: list[Failure]  # newest first

    @cached_property
    def id(self) -> str:
        """Return a name that stays the same while runs join and leave the group."""
        return hashlib.sha256(self.title.encode()).hexdigest()[:12]

    @cached_property
    def tenant_count(self) -> int:
        return len({one.tenant_slug for one in self.failures})

    @cached_property
    def summary(self) -> str:
        """Return the title, with no gaps if every failure has the same words."""
        first = self.failures[0]
        if error_text.GAP not in self.title or _name_connection_cause(first) or _is_nameless(first):
            return self.title
        words = error_text.strip_advice(first.error)
        is_alike = all(error_text.strip_advice(one.error) == words for one in self.failures)
        return words if is_alike else self.title

    def describe(self) -> dict[str, Any]:
        """Return what the API and the command line give as JSON."""
        runs = [
            {
                "id": one.run_id,
                "tenant": one.tenant_slug,
                "workflow": one.workflow_name,
                "error_code": one.error_code,
                "error": one.error,
            }
            for one in self.failures
        ]
        return {"id": self.id, "summary": self.summary, "tenants": self.tenant_count, "runs": runs}

    def __str__(self) -> str:
        return f"{self.tenant_count:,} tenant{'s' * (self.tenant_count != 1)}: {self.summary}"


def group_failures(assessments: Iterable[Assessment]) -> list[Cause]:
    """Return the causes of the failing workflows, the most widespread first."""
    ids = [one.run_id for one in assessments if one.run_id and one.health == Health.FAILING]
    # With the status in the query, SQLite would read every failed run through that index.
    rows = Run.objects.filter(pk__in=ids).order_by("-id").values_list("status", *FAILURE_FIELDS)
    failures = [Failure._make(row) for status, *row in rows if status in ENDED_BADLY]
    groups = defaultdict(list)
    for failure in _reveal_nested(failures):
        groups[describe_cause(failure)].append(failure)
    causes = [Cause(title, members) for title, members in groups.items()]
    return sorted(causes, key=lambda cause: (-cause.tenant_count, -len(cause.failures), cause.title))


def list_causes() -> list[Cause]:
    failed = Workflow.objects.filter(pk__in=Run.objects.unresolved().values("workflow"))
    return group_failures(classify(failed, database_now()))


def find_cause(cause_id: str) -> Cause | None:
    return next((cause for cause in list_causes() if cause.id == cause_id), None)


@lru_cache(maxsize=20_000)  # Fleet asks about the same failures every few seconds.
def describe_cause(failure: Failure) -> str:
    """Return the words that all failures with this one's cause share, and that no other has."""
    if title := _name_connection_cause(failure):
        return title
    tenant = failure.tenant_slug, failure.tenant_name
    title = error_text.mask_message(failure.error, *tenant) or failure.error_code or "An unknown error."
    if not _is_nameless(failure):
        return title
    place = f"{failure.workflow_name}, step {failure.step}" if failure.step else failure.workflow_name
    return f"{error_text.mask_numbers(error_text.mask_tenant(place[:200], *tenant))}: {title}"


def _name_connection_cause(failure: Failure) -> str:
    return error_text.name_connection_cause(
        failure.error_code, failure.error, failure.tenant_slug, failure.tenant_name
    )


def _is_nameless(failure: Failure) -> bool:
    return failure.error_code in NAMELESS_CODES or NAMELESS_CHECK in failure.error


def _reveal_nested(failures: list[Failure]) -> list[Failure]:
    """Give runs that failed in a nested workflow of another type the real error."""
    runs = {
        one.run_id: Run(pk=one.run_id, error_step=one.step, error_code=one.error_code, error=one.error)
        for one in failures
        if one.error_code == NESTED_FAILED
    }
    reveal_errors(None, runs.values())
    return [
        one._replace(step=run.error_step, error_code=run.error_code, error=run.error)
        if (run := runs.get(one.run_id))
        else one
        for one in failures
    ]
