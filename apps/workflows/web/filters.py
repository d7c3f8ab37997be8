from apps.health.web.filters import HealthFilter
from apps.runs.status import DISPLAY_CHOICES
from apps.ui import filters

SWITCHED = [("True", "On"), ("False", "Off")]


class WorkflowFilterSet(filters.FilterSet):
    q = filters.SearchFilter(fields=["name", "description", "source_module"], placeholder="Search workflows")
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
    q = filters.SearchFilter(fields=["stream", "target", "column"], placeholder="Search watermarks")
