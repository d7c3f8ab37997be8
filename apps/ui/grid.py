"""The grid that renders every list. A list declares a table, a filter set and a restricted queryset."""

from collections.abc import Callable, Sequence
from typing import Any

import django_tables2
from django.db.models import QuerySet
from django.http import Http404
from django.template.loader import render_to_string
from django.utils.functional import cached_property
from django.utils.safestring import SafeString

from apps.ui import pagination
from apps.ui.bulk_actions import SelectionAction
from apps.ui.controls import Control, Heading, toggle_sort
from apps.ui.filters import FilterSet
from apps.ui.panels import BUSY_REFRESH_SECONDS, IDLE_REFRESH_SECONDS, Panel

PAGE_SIZES = (10, 25, 50, 100, 200)
BUSY_BACKSTOP_SECONDS = 15  # What a busy row waits for can depend on the clock, and on other tenants.


class Grid(Panel):
    template_name = "ui/grid.html"
    table_class: type[django_tables2.Table]
    filterset_class: type[FilterSet] | None = None
    default_sort = ""
    # Without a unique last sort key, a row could appear on two pages or on none.
    tie_breaker = "-pk"
    optional_columns: Sequence[str] = ()  # hidden by default; any of these enables the column chooser
    fixed_columns: Sequence[str] = ()  # buttons and links, which are neither hidden nor exported
    toolbar_filters: Sequence[str] = ("q",)  # they have a place of their own, so no menu or chip
    is_dense = False
    reuses_rows = False  # Set it if a row depends on its record alone. Only changed rows are then rendered.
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

    def get_row_url(self, record: Any) -> str:
        """Return the page that a double click opens."""
        return ""

    def list_selection_actions(self) -> Sequence[SelectionAction]:
        return ()

    @cached_property
    def filterset(self) -> Any:
        if self.filterset_class is None:
            return None
        prefix = self.prefix.removesuffix("-") or None
        return self.filterset_class(
            self.get_state(), self.get_queryset(), request=self.request, prefix=prefix
        )

    @cached_property
    def controls(self) -> dict[str, Control]:
        filters, state = self.filterset.filters if self.filterset else {}, self.get_state()
        return {
            name: Control(name, one, self.prefix, state) for name, one in filters.items() if name != "sort"
        }

    @cached_property
    def table(self) -> Any:
        table = self.table_class(self.filterset.qs if self.filterset else self.get_queryset())
        table.request = self.request
        if self.optional_columns:
            names = {name for name in table.columns.names() if name not in self.fixed_columns}
            shown = names.intersection(self.get_parameter("columns").split(",")) or names - {
                *self.optional_columns
            }
            for name in names - shown:
                table.columns.hide(name)
        return table

    @property
    def hides_others_runs(self) -> bool:
        """Say whether the role leaves rows out, so that an empty list does not mean that nothing ran."""
        member = getattr(self.request, "member", None)
        if not (member and member.sees_only_own_runs):
            return False
        return bool(getattr(getattr(self.get_queryset().model, "ownership", None), "starter", None))

    @property
    def size(self) -> int:
        default = self.page_size if self.whole_page else self.shared_page_size
        return next((size for size in PAGE_SIZES if str(size) == self.get_parameter("size")), default)

    def render(self) -> SafeString:
        if name := self.request.headers.get("Towpath-Choices"):
            return self.render_choices(name)
        return super().render()

    def render_choices(self, name: str) -> SafeString:
        """Render a filter menu's choices. They load when the menu opens, since finding them can be slow."""
        control = self.controls.get(name)
        if control is None or control.filter.kind != "values":
            raise Http404
        chosen = [value for value, _ in control.chosen]
        choices = control.filter.list_choices(self.get_queryset(), chosen)
        context = {"control": control, "choices": choices, "ticked": len(chosen), "is_loaded": True}
        return render_to_string("ui/grid/choices.html", context)

    def get_context(self) -> dict[str, Any]:
        rows, keys, sortable = self._sort()
        page = pagination.get_page(rows, self.size, self.get_parameter("page"))
        records = page.rows
        self.add_details(records)
        if is_busy := any(map(self.is_busy, records)):
            self.max_age_seconds = min(self.max_age_seconds, BUSY_BACKSTOP_SECONDS)
        headings = [
            self._make_heading(column, keys, column.name in sortable) for column in self.table.columns
        ]
        return {
            **self._describe_filters(headings),
            "headers": headings,
            "rows": records,
            "choosable": [one for one in self.table.columns.iterall() if one.name not in self.fixed_columns],
            "selection_actions": self.list_selection_actions(),
            "page": page,
            "page_sizes": PAGE_SIZES,
            "previous_url": page.has_previous and self.url_with(page=page.number - 1),
            "next_url": page.has_next and self.url_with(page=page.number + 1),
            "refresh_seconds": BUSY_REFRESH_SECONDS if is_busy else IDLE_REFRESH_SECONDS,
        }

    def _sort(self) -> tuple[QuerySet[Any], list[str], set[str]]:
        """Return the rows in order, the keys that the user chose, and the columns that can sort."""
        if self.filterset and "sort" in self.filterset.filters:
            keys = self.filterset.form.cleaned_data["sort"] if self.filterset.is_valid() else []
            return self.filterset.qs, keys, set(self.filterset.filters["sort"].keys)
        sortable = {column.name for column in self.table.columns.iterall() if column.orderable}
        named = {key.removeprefix("-"): key for key in self.get_parameter("sort").split(",")}
        keys = [key for name, key in named.items() if name in sortable]
        self.table.order_by = keys or self.default_sort
        rows = self.table.data.data
        return rows.order_by(*rows.query.order_by, self.tie_breaker), keys, sortable

    def _make_heading(self, column: Any, chosen: list[str], is_sortable: bool) -> Heading:
        name, classes = column.name, column.column.attrs.get("cell", {}).get("class", "")
        control = next((one for one in self.controls.values() if one.filter.column == name), None)
        if not is_sortable:
            return Heading(name, column.header, classes, control)
        keys = chosen or [self.default_sort]
        descending_first = column.column.initial_sort_descending
        # The user did not choose the default order, so Shift-click does not add to it.
        alone = toggle_sort(keys, name, descending_first=descending_first)[0]
        added = toggle_sort(chosen, name, descending_first=descending_first)[1]
        rank = next((at for at, key in enumerate(keys, 1) if key.removeprefix("-") == name), None)
        return Heading(
            name,
            column.header,
            classes,
            control,
            direction="" if rank is None else "ascending" if name in keys else "descending",
            rank=rank if len(keys) > 1 else None,
            sort_url=self.url_with(sort=alone, page=None),
            added_sort_url=self.url_with(sort=",".join(added) or None, page=None),
        )

    def render_row(self, record: Any, headings: Sequence[Heading], draw: Callable[[Any], str]) -> str:
        """`draw` renders the part of the template that is inside `{% gridrow %}`, given its `row`."""

        def render() -> str:
            row = django_tables2.rows.BoundRow(record, self.table)
            cells = [(heading, row.get_cell(heading.name)) for heading in headings]
            return draw({"record": record, "url": self.get_row_url(record), "cells": cells})

        # The record's related rows and details are part of the key too.
        return self.reuse(record, render) if self.reuses_rows else render()

    def _describe_filters(self, headings: Sequence[Heading]) -> dict[str, Any]:
        def url_without(*names: str) -> str:
            return self.url_with(page=None, **dict.fromkeys(names))

        in_use = [one for one in self.controls.values() if one.summary]
        in_menus = [one for one in self.controls.values() if one.name not in self.toolbar_filters]
        shown = {heading.name for heading in headings}
        more = [one for one in in_menus if one.filter.column not in shown]
        problems = self.filterset.list_problems() if self.filterset else []
        wrong = list(self.filterset.errors) if problems else []
        return {
            "search": self.controls.get("q"),
            "more": sorted(more, key=lambda one: bool(one.filter.column)),
            "more_count": sum(bool(one.summary) for one in more),
            "chips": [(one, url_without(*one.names)) for one in in_menus if one.summary],
            "filtered": "&".join(f"{one.name}={one.summary}" for one in in_use),
            "problems": problems,
            "clear_url": url_without(*wrong, *(name for one in in_use for name in one.names)),
        }
