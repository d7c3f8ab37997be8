"""Judge workflows' health. Pages, the API, `towpath status`, alerts and Prometheus all ask here.

It must serve 10,000 workflows within one page, so it parses no definition and builds no model for each.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import quote

from django.db import models
from django.db.models import Case, Count, F, Max, Q, QuerySet, Sum, Value, When
from django.db.models.functions import Left

from apps.core.db.id_lists import list_ids
from apps.execution.wait_reasons import Audience, explain_run_waits
from apps.health import reasons
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.verification.models import Verification, VerificationQuerySet
from apps.workflows.after.waits import explain_waits
from apps.workflows.freshness import GRACE, OUTDATED, plan
from apps.workflows.models import Freshness, LastOutcome, Limit, Schedule, Workflow


class Health(models.TextChoices):
    """Worst first."""

    FAILING = "failing"
    STALE = "stale"
    PAUSED = "paused"
    NEVER_RUN = "never_run", "Never run"
    OK = "ok", "OK"


UNHEALTHY = (Health.FAILING, Health.STALE)
DIFFERENCES, INVALID = "differences", "invalid_definition"
SCHEDULER_DELAY = timedelta(seconds=30)  # past this, a slot that was not started is the cause
CLOSED = {"suspended": reasons.SUSPENDED, "deleting": reasons.DELETING}
MAX_NAMED_IDS = 2_000
LARGE_TENANT = 200  # workflows. Naming its id is then quicker than naming theirs.

Cause = tuple[str, int | None, str]  # the reason, the run and the error code


class Assessment(NamedTuple):
    workflow_id: int
    workflow_name: str
    tenant_id: int
    health: Health
    reason: str
    data_as_of: datetime | None
    run_id: int | None = None  # the run that shows the cause; without one, the workflow's page does
    error_code: str = ""  # of the run that failed, or else `differences` or `invalid_definition`

    @property
    def is_unhealthy(self) -> bool:
        return self.health in UNHEALTHY

    @property
    def is_failing(self) -> bool:
        return self.health == Health.FAILING

    def find_url(self, tenant_slug: str) -> str:
        """Return the address of the page that shows the cause. Reversing 10,000 URLs would be too slow."""
        page = f"runs/{self.run_id}" if self.run_id else f"workflows/{quote(self.workflow_name)}"
        return f"/t/{tenant_slug}/{page}/"


def assess(workflows: QuerySet[Workflow], now: datetime) -> list[Assessment]:
    """Return the health of each workflow, in the queryset's order. An archived one has none."""
    return explain(classify(workflows, now), now)


def classify(workflows: QuerySet[Workflow], now: datetime) -> list[Assessment]:
    """Assess in two queries, leaving to `explain` the reasons of troubles and the runs of stale workflows."""
    is_planned = Q(freshness__time_zone=F("tenant__time_zone"))
    unfired = Q(freshness__due_slot__lt=now - GRACE, schedule__next_slot__lte=F("freshness__due_slot"))
    state = Case(
        When(tenant__deleting_since__isnull=False, then=Value("deleting")),
        When(tenant__suspended_at__isnull=False, then=Value("suspended")),
        When(freshness__invalid_version=F("version"), then=Value(Health.FAILING.value)),
        When(is_planned & (Q(freshness__stale_at__lte=now) | unfired), then=Value(Health.STALE.value)),
        When(schedule__is_enabled=False, then=Value(Health.PAUSED.value)),
        When(freshness__ended_well_at=None, then=Value(Health.NEVER_RUN.value)),
        default=Value(Health.OK.value),
    )
    flag = Case(When(is_planned | Q(freshness=None), then=Value("")), default=Value("outdated"))
    fields = ("pk", "name", "tenant", "freshness__data_as_of", "freshness__last_outcome", state, flag)
    rows = list(workflows.filter(archived_at=None).values_list(*fields))
    tenants = {row[2] for row in rows}
    is_large_tenant = len(tenants) == 1 and len(rows) > LARGE_TENANT
    failing = _find_failing(
        Q(workflow__tenant__in=tenants) if is_large_tenant else _name([row[0] for row in rows])
    )
    healths = {health.value: health for health in Health} | dict.fromkeys(CLOSED, Health.PAUSED)
    found: list[Assessment] = []
    outdated = {}
    for pk, name, tenant, as_of, outcome, value, is_outdated in rows:
        health, reason, run, code = healths[value], "", None, ""
        if value in CLOSED:
            reason = CLOSED[value]
        elif health is Health.FAILING:
            reason, code = reasons.INVALID, INVALID
        elif pk in failing:
            health, (run, code) = Health.FAILING, failing[pk]
        elif health is Health.OK:
            reason = reasons.LAST_RUN[outcome]
        elif health is Health.NEVER_RUN:
            reason = reasons.NO_SUCCESS if outcome else reasons.NEVER_RUN
        if is_outdated and value not in CLOSED and health is not Health.FAILING:
            outdated[pk] = len(found)
        found.append(Assessment(pk, name, tenant, health, reason, as_of, run, code))
    for pk in outdated.keys() & explain_stale(_name(list(outdated)), now) if outdated else ():
        found[outdated[pk]] = found[outdated[pk]]._replace(health=Health.STALE, reason="")
    return found


def list_unresolved() -> QuerySet[Run]:
    """Return the runs that make their workflows failing."""
    return Run.objects.unresolved().filter(backfill=None).order_by()


def _find_failing(scope: Q) -> dict[int, tuple[int, str]]:
    """Return each workflow's newest unresolved failure, or else the run that found differences in it."""
    # As subqueries for each workflow, these look so costly that PostgreSQL spends 60 ms compiling them.
    failures = list_unresolved().filter(scope).values_list("workflow")
    differences = _find_differences().filter(scope).values_list("workflow")
    both = differences.annotate(last=Max("run"), code=Value(DIFFERENCES)).union(
        failures.annotate(last=Max("pk"), code=Value("")), all=True
    )
    found = {}
    for workflow, run, code in both:
        if not code or workflow not in found:
            found[workflow] = run, code
    return found


def explain(assessments: Sequence[Assessment], now: datetime) -> list[Assessment]:
    """Add what `classify` left out. That costs several times as much, so ask only for what is shown."""
    kinds = defaultdict(list)
    for one in assessments:
        if not one.reason:
            kinds[one.error_code or one.health].append(one)
    causes: dict[int, Cause] = {}
    for kind, some in kinds.items():
        scope = _name([one.workflow_id for one in some])
        if kind == Health.FAILING:
            found = _explain_failures([one.run_id for one in some])
        elif kind == Health.STALE:
            found = {pk: (*cause, "") for pk, cause in explain_stale(scope, now).items()}
        else:
            found = _explain_paused(scope) if kind == Health.PAUSED else _explain_differences(scope)
        for one in some:
            causes[one.workflow_id] = found.get(one.workflow_id, (reasons.CHANGING, None, ""))
    return [
        Assessment(*one[:4], cause[0], one.data_as_of, *cause[1:])
        if (cause := causes.get(one.workflow_id))
        else one
        for one in assessments
    ]


def _name(ids: list[int]) -> Q:
    """For many workflows, it is quicker to find all of the site's troubles than to name whose are wanted."""
    return Q(workflow__in=list_ids(ids)) if len(ids) <= MAX_NAMED_IDS else Q()


def assess_for(member: Member, now: datetime, only: Q | None = None) -> list[Assessment]:
    """Assess the workflows that a member may see, and say nothing of the runs that they may not."""
    return explain_to(member, classify(Workflow.objects.restrict(member).filter(only or Q()), now), now)


def explain_to(member: Member, assessments: Sequence[Assessment], now: datetime) -> list[Assessment]:
    found = explain(assessments, now)
    if member.role.is_admin:
        return found
    if member.sees_only_own_runs:
        found = [one._replace(reason=reasons.WITHOUT_RUN.get(one.health, one.reason)) for one in found]
    runs = Run.objects.restrict(member).filter(pk__in={one.run_id for one in found if one.run_id})
    visible = {None, *runs.values_list("pk", flat=True)}
    hidden: dict[str, Any] = {"reason": reasons.HIDDEN, "run_id": None, "error_code": ""}
    return [one if one.run_id in visible else one._replace(**hidden) for one in found]


def _explain_failures(run_ids: list[int | None]) -> dict[int, Cause]:
    error = Left("error", reasons.MAX_ERROR_LENGTH + 1)
    runs = Run.objects.filter(pk__in=run_ids).order_by()
    rows = runs.values_list("workflow", "pk", "error_code", "status", "error_step", error)
    return {workflow: (reasons.explain_failure(pk, *facts), pk, code) for workflow, pk, code, *facts in rows}


def _find_differences() -> VerificationQuerySet:
    """Return the differences that Verify found, unless their alert was dismissed."""
    left = Verification.objects.outstanding().order_by()
    return left.exclude(workflow__freshness__differences_dismissed_at__gte=F("verified_at"))


def _explain_differences(scope: Q) -> dict[int, Cause]:
    figures = Max("run"), Sum("differences"), Count("identity", distinct=True)
    sums = _find_differences().filter(scope).values_list("workflow").annotate(*figures)
    return {
        workflow: (reasons.explain_differences(rows, tables), run, DIFFERENCES)
        for workflow, run, rows, tables in sums
    }


def _explain_paused(scope: Q) -> dict[int, Cause]:
    fields = ("workflow", "switched_at", "switched_by", "workflow__tenant__time_zone")
    rows = Schedule.objects.filter(scope, is_enabled=False).values_list(*fields)
    return {pk: (reasons.explain_pause(*facts), None, "") for pk, *facts in rows}


def explain_stale(scope: Q, now: datetime) -> dict[int, tuple[str, int | None]]:
    """Return, for each stale workflow, the reason and the run that shows the cause."""
    unfired = Q(due_slot__lt=now - GRACE, workflow__schedule__next_slot__lte=F("due_slot"))
    rows = Freshness.objects.filter(scope, Q(stale_at__lte=now) | unfired | OUTDATED)
    suspects = list(map(reasons.Facts._make, rows.values_list(*reasons.FACT_FIELDS)))
    # Until the scheduler has stored them, as after an upgrade or a change of time zone.
    ids = [facts.workflow for facts in suspects if facts.planned_in != facts.time_zone]
    outdated = Freshness.objects.select_related("workflow__tenant").in_bulk(ids)
    active = _find_active(scope) if suspects else {}
    waits = _explain_waits([facts.workflow for facts in suspects if facts.is_after])
    found = {}
    for facts in suspects:
        if row := outdated.get(facts.workflow):
            plan(row)
            facts = facts._replace(stale_at=row.stale_at, limit=row.limit, due_slot=row.due_slot)
        if _is_stale(facts, now):
            cause, run = _find_cause(facts, active.get(facts.workflow), waits.get(facts.workflow), now)
            found[facts.workflow] = f"{reasons.explain_limit(facts)} {cause}".strip(), run
    return found


def _explain_waits(ids: list[int]) -> dict[int, str]:
    # Naming the inputs of thousands would take a third of the page's time.
    return explain_waits(ids) if len(ids) <= MAX_NAMED_IDS else dict.fromkeys(ids, reasons.NO_INPUT)


def _is_stale(facts: reasons.Facts, now: datetime) -> bool:
    if facts.stale_at and facts.stale_at <= now:
        return True
    # A slot that was never started need not wait for the one after it.
    return bool(facts.next_slot and facts.due_slot and facts.next_slot <= facts.due_slot < now - GRACE)


def _find_cause(
    facts: reasons.Facts, active: tuple[int, str, str] | None, wait: str | None, now: datetime
) -> tuple[str, int | None]:
    run = facts.last_run if facts.refusal is not None else None
    if active:
        return reasons.explain_active(*active), active[0]
    if facts.limit == Limit.EMPTIED:
        return "", run
    if facts.is_enabled is False:
        return reasons.explain_pause(facts.switched_at, facts.switched_by, facts.time_zone), None
    if facts.next_slot and facts.next_slot < now - SCHEDULER_DELAY:
        return reasons.NO_SCHEDULER, None
    if facts.is_after and facts.last_outcome in ("", LastOutcome.NEW_DATA):
        return wait or reasons.HELD, None
    if facts.last_outcome == LastOutcome.NEW_DATA:
        return reasons.NO_RUN_SINCE, None
    return f"{reasons.LAST_RUN[facts.last_outcome]} {facts.refusal or wait or ''}", run


def _find_active(scope: Q) -> dict[int, tuple[int, str, str]]:
    """Return each workflow's oldest active run: its id, its status and why it waits."""
    runs = Run.objects.active().regular().filter(scope, is_routine=False)
    oldest = {row[0]: row[1:] for row in runs.order_by("-id").values_list("workflow", "pk", "status")}
    ids = [pk for pk, _ in oldest.values()][:MAX_NAMED_IDS]
    found = explain_run_waits(Audience.ANYONE, ids)
    waits = {pk: " ".join(one.reason for one in some[:2]) for pk, some in found.items()}
    return {workflow: (pk, status, waits.get(pk, "")) for workflow, (pk, status) in oldest.items()}
