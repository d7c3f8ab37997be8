"""Group failing workflows by cause, across tenants. It quotes errors, so it is for site admins alone."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from django.db.models import Exists, F, OuterRef, Q
from django.utils.functional import cached_property

from apps.core.db.locks import database_now
from apps.health import error_text
from apps.health.assess import DIFFERENCES, INVALID, Assessment, Health, classify, list_unresolved
from apps.nodes.nested_workflows import NESTED_FAILED, reveal_errors
from apps.runs.models import Run
from apps.runs.status import ENDED_BADLY, Status
from apps.tenants.models import Tenant
from apps.verification.models import Verification
from apps.workflows.models import Workflow

# These errors read the same whatever the step was doing, so the step is part of their cause.
NAMELESS_CODES = ("program_failed", "http_status", "http_timeout", "http_failed", "timeout", NESTED_FAILED)
NAMELESS_CHECK = "where there should be none"
DIFFERENCES_TITLE = "Verify found rows that differ from the source."
INVALID_TITLE = "The workflow's definition is no longer valid."
NO_RESTART = {
    DIFFERENCES_TITLE: "A restart does not mend differences. Open each run, and press Repair.",
    INVALID_TITLE: "No run can start. Open each workflow, and correct its definition.",
}


class Failure(NamedTuple):
    """The run that makes a workflow failing."""

    run_id: int  # 0 for an invalid definition
    restarts: int
    newest_version: int
    tenant_slug: str
    tenant_name: str
    workflow_name: str
    step: str
    error_code: str
    error: str


@dataclass(frozen=True)
class Cause:
    title: str
    failures: list[Failure]  # newest first

    @cached_property
    def id(self) -> str:
        """Return a name that stays the same while runs join and leave the group."""
        return hashlib.sha256(self.title.encode()).hexdigest()[:12]

    @property
    def is_restartable(self) -> bool:
        return not self.refusal

    @property
    def refusal(self) -> str:
        return NO_RESTART.get(self.title, "")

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
                "id": one.run_id or None,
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
    groups = defaultdict(list)
    for failure in _reveal_nested(_read_failures(assessments)):
        groups[describe_cause(failure)].append(failure)
    causes = [Cause(title, members) for title, members in groups.items()]
    return sorted(causes, key=lambda cause: (-cause.tenant_count, -len(cause.failures), cause.title))


def list_causes() -> list[Cause]:
    failed = Q(pk__in=list_unresolved().values("workflow"))
    differing = Q(pk__in=Verification.objects.outstanding().values("workflow"))
    failing = Workflow.objects.filter(failed | differing | Q(freshness__invalid_version=F("version")))
    return group_failures(classify(failing.order_by(), database_now()))


def find_cause(cause_id: str) -> Cause | None:
    return next((cause for cause in list_causes() if cause.id == cause_id), None)


@lru_cache(maxsize=20_000)  # Fleet asks about the same failures every few seconds.
def describe_cause(failure: Failure) -> str:
    """Return the words that all failures with this one's cause share, and that no other has."""
    if failure.error_code == DIFFERENCES:
        return DIFFERENCES_TITLE
    if not failure.run_id:
        return INVALID_TITLE
    if title := _name_connection_cause(failure):
        return title
    tenant = failure.tenant_slug, failure.tenant_name
    title = error_text.mask_message(failure.error, *tenant) or failure.error_code or "An unknown error."
    if not _is_nameless(failure):
        return title
    place = f"{failure.workflow_name}, step {failure.step}" if failure.step else failure.workflow_name
    return f"{error_text.mask_numbers(error_text.mask_tenant(place[:200], *tenant))}: {title}"


def _read_failures(assessments: Iterable[Assessment]) -> list[Failure]:
    """Return the runs that make workflows failing, newest first, but for those being restarted."""
    bad = Health.FAILING
    if not (found := [one for one in assessments if one.health is bad]):
        return []
    failing = {one.run_id: one for one in found}
    tenants = {pk: (slug, name) for pk, slug, name in Tenant.objects.values_list("pk", "slug", "name")}
    # PostgreSQL would take longer to plan a list of thousands of ids than to find them again.
    newer = list_unresolved().filter(workflow=OuterRef("workflow"), pk__gt=OuterRef("pk"))
    # With the status in the query, SQLite would read every failed run through that index.
    fields = ("pk", "status", "restarts", "workflow__version", "error_step", "error_code", "error")
    rows = list(list_unresolved().exclude(Exists(newer)).values_list(*fields))
    rows += [
        (pk, Status.FAILED, 0, 0, "", DIFFERENCES, DIFFERENCES_TITLE)
        for pk, one in failing.items()
        if one.error_code == DIFFERENCES
    ]
    ended_badly, failures = set(ENDED_BADLY), []
    for pk, status, restarts, version, step, code, error in sorted(rows, key=itemgetter(0), reverse=True):
        if status in ended_badly and (one := failing.get(pk)) and one.tenant_id in tenants:
            slug, name = tenants[one.tenant_id]
            failures.append(Failure(pk, restarts, version, slug, name, one.workflow_name, step, code, error))
    return failures + [
        Failure(0, 0, 0, *tenants[one.tenant_id], one.workflow_name, "", INVALID, INVALID_TITLE)
        for one in found
        if one.error_code == INVALID and one.tenant_id in tenants
    ]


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
    if not runs:
        return failures
    reveal_errors(None, runs.values())
    return [
        one._replace(step=run.error_step, error_code=run.error_code, error=run.error)
        if (run := runs.get(one.run_id))
        else one
        for one in failures
    ]
