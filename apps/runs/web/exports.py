"""The list of runs, as an export."""

from collections.abc import Sequence
from typing import Any

from django.db.models import Case, F, QuerySet, When
from django.db.models.functions import Now
from django.http import QueryDict

from apps.core.errors import Invalid
from apps.exports.sources import Column, Source
from apps.nodes.nested_workflows import NESTED_FAILED, reveal_errors
from apps.permissions.actions import Action
from apps.runs.api.filters import ApiRunFilterSet, SiteApiRunFilterSet
from apps.runs.figures import DISPLAY_STATUS, ELAPSED, RECORDS_LOADED, WALL_TIME
from apps.runs.models import ExecutionType, Run, Scope, Trigger
from apps.runs.status import ACTIVE, LABELS
from apps.runs.web.filters import RunFilterSet, SiteRunFilterSet
from apps.ui.pagination import among

RECORDS, STORED_RECORDS = (Case(When(is_counted=True, then=one)) for one in (RECORDS_LOADED, F("loaded")))
WALL_TIME_SO_FAR = Case(When(status__in=ACTIVE, then=Now() - F("started_at")), default=WALL_TIME)
# For scripts, these three columns have the stored value, and the page's is under another name.
AS_SHOWN = {"status": "display_status", "records": "records_loaded", "duration": "elapsed"}
COLUMNS = {
    "id": Column("Job ID", "id"),
    "workflow": Column("Workflow Name", "workflow_name"),
    "started": Column("Start Date", "started_at", is_time=True),
    "status": Column("Status", DISPLAY_STATUS, LABELS, script_value="status"),
    "duration": Column("Duration (seconds)", ELAPSED, script_value=WALL_TIME_SO_FAR),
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
    "records": Column("Records", RECORDS, script_value=STORED_RECORDS),
    "trigger": Column("Trigger", "trigger", dict(Trigger.choices)),
    "display_status": Column("Status", DISPLAY_STATUS, LABELS),
    "records_loaded": Column("Records", RECORDS),
    "elapsed": Column("Duration (seconds)", ELAPSED),
    "sql_rows": Column("Rows Written by SQL", "sql_loaded"),
}


class RunSource(Source):
    name = "jobs"

    @property
    def default_columns(self) -> list[str]:  # type: ignore[override]
        return [*([] if self.member else ["tenant"]), *list(COLUMNS)[:9]]

    def get_rows(self) -> QuerySet[Run]:
        return (Run.objects.restrict(self.member, "view") if self.member else Run.objects.all()).history()

    def find_rows(self, query: QueryDict, *, for_scripts: bool) -> QuerySet[Any]:
        own, site = (
            (ApiRunFilterSet, SiteApiRunFilterSet) if for_scripts else (RunFilterSet, SiteRunFilterSet)
        )
        kind = own if self.member else site
        filters = kind(query, self.get_rows(), member=self.member, user_id=self.user.pk)
        if not for_scripts and filters.errors:
            raise Invalid(" ".join(filters.list_problems()))
        # A page's address also holds its page number and columns.
        return filters.require_rows(also_known=() if for_scripts else query)

    def get_columns(self) -> dict[str, Column]:
        columns = {**COLUMNS, "trace": Column("Stack Trace", self._get_trace())}
        tenant = {"tenant": Column("Tenant", "tenant__name"), "tenant_slug": Column("Slug", "tenant__slug")}
        return columns if self.member else tenant | columns

    def complete_for_json(self, names: list[str]) -> list[str]:
        return list(dict.fromkeys([*names, *(AS_SHOWN[name] for name in names if name in AS_SHOWN)]))

    def correct(self, rows: dict[int, Sequence[Any]], names: Sequence[str]) -> None:
        """Give the errors of nested workflows of other types to those who may view them, as the list does."""
        if not (texts := {"error", "trace"}.intersection(names)):
            return
        redacted = Run.objects.filter(among(list(rows)), error_code=NESTED_FAILED)
        runs = list(redacted.only("error_step", "error_code", "error", "trace"))
        reveal_errors(self.member, runs)
        for run in runs:
            rows[run.pk] = row = list(rows[run.pk])
            for name in texts:
                if row[place := names.index(name)] is not None:
                    row[place] = getattr(run, name)

    def _get_trace(self) -> Any:
        if self.member is None or self.member.role.is_admin:
            return "trace"
        # A stack trace can quote SQL.
        return Case(When(type__in=self.member.find_types(Action.VIEW_OBJECTS), then=F("trace")), default=None)
