import django_filters

from apps.runs.status import Status
from apps.ui.grid import SearchFilter


class RunFilterSet(django_filters.FilterSet):  # type: ignore[misc]
    q = SearchFilter(
        fields=["workflow__name", "started_by", "error"], id_field="pk", placeholder="Search jobs"
    )
    status = django_filters.ChoiceFilter(label="Status", choices=Status.choices, empty_label="Any status")


class SiteRunFilterSet(RunFilterSet):
    q = SearchFilter(
        fields=["tenant__name", "tenant__slug", "workflow__name", "started_by", "error"],
        id_field="pk",
        placeholder="Search jobs and tenants",
    )
