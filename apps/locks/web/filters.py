from apps.locks.models import Lock
from apps.ui import filters


class LockFilterSet(filters.FilterSet):
    q = filters.SearchFilter(fields=["label", "node__run__workflow_name"], id_field="node__run_id")
    label = filters.ValueListFilter(column="label", label="Table")
    state = filters.ValueListFilter(column="state", label="State", choices=Lock.State.choices)
