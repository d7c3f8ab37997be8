from apps.ui import filters


class TableFilterSet(filters.FilterSet):
    q = filters.SearchFilter(fields=["name"])
