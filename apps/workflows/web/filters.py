from django.db.models import Q, Subquery
from django.utils.functional import cached_property

from apps.core.db.search import find_labelled, match_labels
from apps.core.formats import format_watermark
from apps.health.assess import Health
from apps.health.web.filters import HealthFilter, classify_rows
from apps.permissions.models import Member
from apps.runs.latest import find_last_run
from apps.runs.models import Run
from apps.runs.status import DISPLAY_CHOICES
from apps.runs.templatetags.runs import no_run_label
from apps.runs.web.filters import STATUS_LABELS, match_problem
from apps.ui import filters
from apps.ui.pagination import among

SWITCHED = [("True", "On"), ("False", "Off")]


class WorkflowSearch(filters.SearchFilter):
    """Also finds a workflow by its health, and by its last run's status, error and warning."""

    member: Member

    def match_word(self, word: str) -> Q:
        last = self._last_runs
        runs = Run.objects.filter(among(list(last.values())))
        matching = runs.filter(match_problem(self.member, word) | match_labels(STATUS_LABELS, word))
        ids = list(matching.order_by().values_list("workflow", flat=True))
        if find_labelled([(None, no_run_label(self.member))], word):
            ids += self.rows.exclude(among(list(last))).values_list("pk", flat=True)
        if kinds := find_labelled(Health.choices, word):
            ids += [pk for pk, health in self._health.items() if health in kinds]
        return super().match_word(word) | among(ids)

    @cached_property
    def _last_runs(self) -> dict[int, int]:
        last = Subquery(find_last_run(self.member).values("pk")[:1])
        return {pk: run for pk, run in self.rows.order_by().values_list("pk", last) if run}

    @cached_property
    def _health(self) -> dict[int, Health]:
        return {one.workflow_id: one.health for one in classify_rows(self.rows)}


class WatermarkSearch(filters.SearchFilter):
    """Also finds a time as the list shows it, in the tenant's time zone."""

    def match_word(self, word: str) -> Q:
        times = self.rows.filter(value__endswith="+00").values_list("pk", "value")
        ids = find_labelled(((pk, format_watermark(value)) for pk, value in times), word)
        return super().match_word(word) | among(ids)


class WorkflowFilterSet(filters.FilterSet):
    q = WorkflowSearch(
        fields=["name", "description", "source_module", "schedule__words"], placeholder="Search workflows"
    )
    enabled = filters.ValueListFilter(
        "schedule__is_enabled", column="enabled", label="Enabled", choices=SWITCHED
    )
    health = HealthFilter(column="health")
    status = filters.ValueListFilter(
        "last_status", column="status", label="Last Status", choices=DISPLAY_CHOICES
    )


class SiteScheduleFilterSet(filters.FilterSet):
    q = filters.SearchFilter(
        fields=["tenant__name", "tenant__slug", "name", "schedule__words"], placeholder="Search schedules"
    )
    tenant = filters.ValueListFilter("tenant__slug", column="tenant", label="Tenant")
    enabled = WorkflowFilterSet.base_filters["enabled"]


class WatermarkFilterSet(filters.FilterSet):
    q = WatermarkSearch(fields=["stream", "target", "column", "value"], placeholder="Search watermarks")
