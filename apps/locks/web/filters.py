from apps.core.db.search import label_values
from apps.locks.models import Lock
from apps.ui import filters

SEARCH_FIELDS = ("label", "node__run__workflow_name", "node__path")
SITE_SEARCH_FIELDS = (*SEARCH_FIELDS, "node__tenant__name", "node__tenant__slug")
LABELS = label_values("state", Lock.State.choices)


class LockFilterSet(filters.FilterSet):
    q = filters.SearchFilter(fields=SEARCH_FIELDS, labels=LABELS, id_field="node__run_id")
    label = filters.ValueListFilter(column="label", label="Table")
    state = filters.ValueListFilter(column="state", label="State", choices=Lock.State.choices)


class AllLocksFilterSet(LockFilterSet):
    q = filters.SearchFilter(fields=SITE_SEARCH_FIELDS, labels=LABELS, id_field="node__run_id")
