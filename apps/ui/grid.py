"""The one grid behind every list. A list declares a table, a filter set and a restricted queryset."""

from collections.abc import Sequence
from typing import Any

import django_filters
import django_tables2
from django import forms
from django.core.paginator import Page, Paginator
from django.db.models import F, OrderBy, Q, QuerySet

from apps.ui.panels import BUSY_REFRESH_SECONDS, IDLE_REFRESH_SECONDS, Panel


class SearchFilter(django_filters.CharFilter):  # type: ignore[misc]
    """Finds the rows in which each word is in one of `fields`, or is the number in `id_field`."""

    def __init__(self, *, fields: Sequence[str], id_field: str = "", placeholder: str = "Search") -> None:
        widget = forms.SearchInput({"placeholder": placeholder, "autocomplete": "off"})
        super().__init__(label="Search", max_length=200, widget=widget)
        self.fields = fields
        self.id_field = id_field

    def filter(self, qs: QuerySet[Any], value: str | None) -> QuerySet[Any]:
        for word in (value or "").split():
            found = Q()
            for field in self.fields:
                found |= Q(**{f"{field}__icontains": word})
            if self.id_field and (number := word.removeprefix("#")).isdecimal():
                found |= Q(**{self.id_field: int(number)})
            qs = qs.filter(found)
        return qs


class Grid(Panel):
    template_name = "ui/grid.html"
    table_class: type[django_tables2.Table]
    filterset_class: type[django_filters.FilterSet] | None = None
    default_sort: str | None = None
    # Sort keys that can be NULL. Databases disagree on where those rows go; readers want them last.
    nullable: Sequence[str] = ()
    # Without a last word on ties, a row could turn up on two pages or on none.
    tie_breaker = "-pk"
    page_size = 50
    shared_page_size = 10
    empty_title = "Nothing here yet"
    empty_hint = ""
    no_match_title = "Nothing found"

    def get_queryset(self) -> QuerySet[Any]:
        raise NotImplementedError

    def is_busy(self, record: Any) -> bool:
        """Say whether a row is about to change, which makes the grid update more often."""
        return False

    def add_details(self, records: Sequence[Any]) -> None:
        """Attach to one page's records whatever is cheaper to look up for that page alone."""

    def get_page(self, rows: QuerySet[Any], size: int, number: str | None) -> "Page[Any]":
        return Paginator(self._sort_fully(rows), size).get_page(number)

    def get_context(self) -> dict[str, Any]:
        state = self.get_state()
        rows, form = self.get_queryset(), None
        if self.filterset_class:
            prefix = self.prefix.removesuffix("-") or None
            filterset = self.filterset_class(state, rows, request=self.request, prefix=prefix)
            form = filterset.form
            form.auto_id = f"{self.id}-filter-%s"
            # Ignoring a bad value would show more than was asked for, as if it all matched.
            rows = filterset.qs if filterset.is_valid() else rows.none()

        table = self.table_class(rows)
        table.request = self.request
        table.order_by = state.get(self.prefix + "sort", "")
        if not table.order_by and self.default_sort:
            table.order_by = self.default_sort

        size = self.page_size if self.whole_page else self.shared_page_size
        page = self.get_page(table.data.data, size, state.get(self.prefix + "page"))
        records = list(page)
        self.add_details(records)
        busy = any(map(self.is_busy, records))
        return {
            "form": form,
            "filtered": form is not None and form.has_changed(),
            "sort": state.get(self.prefix + "sort", ""),
            "headers": [(column, self._get_sort_url(column)) for column in table.columns],
            "rows": [django_tables2.rows.BoundRow(record, table) for record in records],
            "page": page,
            "previous_url": page.has_previous() and self.url_with(page=page.number - 1),
            "next_url": page.has_next() and self.url_with(page=page.number + 1),
            "refresh_seconds": BUSY_REFRESH_SECONDS if busy else IDLE_REFRESH_SECONDS,
        }

    def _sort_fully(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        keys: list[Any] = []
        for key in rows.query.order_by:
            if isinstance(key, str) and (name := key.removeprefix("-")) in self.nullable:
                key = OrderBy(F(name), descending=name != key, nulls_last=True)
            keys.append(key)
        return rows.order_by(*keys, self.tie_breaker)

    def _get_sort_url(self, column: Any) -> str:
        if not column.orderable:
            return ""
        return self.url_with(sort=column.order_by_alias.next, page=None)
