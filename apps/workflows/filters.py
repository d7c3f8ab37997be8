import django_filters

from apps.runs.status import Status
from apps.ui.grid import SearchFilter


class WorkflowFilterSet(django_filters.FilterSet):  # type: ignore[misc]
    q = SearchFilter(fields=["name", "description", "source_module"], placeholder="Search workflows")
    status = django_filters.ChoiceFilter(
        "last_status", label="Last status", choices=Status.choices, empty_label="Any last status"
    )
