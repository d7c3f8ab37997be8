import django_filters

from apps.locks.models import Lock
from apps.ui.grid import SearchFilter


class LockFilterSet(django_filters.FilterSet):  # type: ignore[misc]
    q = SearchFilter(fields=["label", "node__run__workflow__name"], id_field="node__run_id")
    state = django_filters.ChoiceFilter(label="State", choices=Lock.State.choices, empty_label="Any state")
