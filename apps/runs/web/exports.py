"""The list of runs, as an export."""

from typing import Any

from django.db.models import Case, F, QuerySet, When
from django.db.models.functions import Now
from django.http import QueryDict

from apps.core.errors import Invalid
from apps.exports.sources import Column, Source
from apps.permissions.actions import Action
from apps.runs.models import ExecutionType, Run, Scope, Trigger
from apps.runs.status import ACTIVE, Status
from apps.runs.web.filters import RunFilterSet, SiteRunFilterSet

ELAPSED = Case(When(status__in=ACTIVE, then=Now() - F("started_at")), default=F("duration"))
COLUMNS = {
    "id": Column("Job ID", "id"),
    "workflow": Column("Workflow Name", "workflow_name"),
    "started": Column("Start Date", "started_at", is_time=True),
    "status": Column("Status", "status", dict(Status.choices)),
    "duration": Column("Duration (seconds)", ELAPSED),
    "execution_type": Column("Execution Type", "execution_type", dict(ExecutionType.choices)),
    "scope": Column("Run Scope", "scope", dict(Scope.choices)),
    "for_date": Column("Current Date", "for_date"),
    "restarts": Column("Restarted", "restarts"),
    "version": Column("Version", "version__number"),
    "external_id": Column("External ID", "external_id"),
    "finished": Column("End Date", "finished_at", is_time=True),
    "parameters": Column("Parameters", "parameters"),
    "error": Column("Error Stack", "error"),
    "note": Column("Note", "note"),
    "started_by": Column("Started By", "started_by"),
    "records": Column("Records", Case(When(is_counted=True, then=F("loaded")))),
    "trigger": Column("Trigger", "trigger", dict(Trigger.choices)),
}


class RunSource(Source):
    name = "jobs"

    @property
    def default_columns(self) -> list[str]:  # type: ignore[override]
        return [*([] if self.member else ["tenant"]), *list(COLUMNS)[:9]]

    def get_rows(self) -> QuerySet[Run]:
        return (Run.objects.restrict(self.member, "view") if self.member else Run.objects.all()).history()

    def find_rows(self, query: QueryDict, *, for_scripts: bool) -> QuerySet[Any]:
        kind = RunFilterSet if self.member else SiteRunFilterSet
        filters = kind(
            query, self.get_rows(), member=self.member, user_id=self.user.pk, every_scope=for_scripts
        )
        if not for_scripts and filters.errors:
            raise Invalid(" ".join(filters.list_problems()))
        # A page's address also holds its page number and columns.
        return filters.require_rows(also_known=() if for_scripts else query)

    def get_columns(self) -> dict[str, Column]:
        columns = {**COLUMNS, "trace": Column("Stack Trace", self._get_trace())}
        tenant = {"tenant": Column("Tenant", "tenant__name"), "tenant_slug": Column("Slug", "tenant__slug")}
        return columns if self.member else tenant | columns

    def _get_trace(self) -> Any:
        if self.member is None or self.member.role.is_admin:
            return "trace"
        # A stack trace can quote SQL.
        return Case(When(type__in=self.member.find_types(Action.VIEW_OBJECTS), then=F("trace")), default=None)
