"""The base classes of the model admins on both sites."""

import html
import re
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NoReturn

from django.contrib import admin, messages
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.http import Http404, HttpRequest
from django.urls import URLPattern
from django.utils.html import format_html_join, strip_tags
from django.utils.safestring import SafeData
from unfold.admin import ModelAdmin
from unfold.views import ChangeList

from apps.core.db.search import Label
from apps.ui.filters import SearchFilter
from apps.ui.pagination import get_page


def format_links(urls: Mapping[str, str]) -> str:
    """Render a link for each label and its URL."""
    return format_html_join(" ", '<a class="tp-link" href="{1}">{0}</a>', urls.items())


def display_field(name: str, title: str, render: Callable[[Any], str]) -> Any:
    """Return a model admin's method that shows a field in the same format as the other pages."""

    @admin.display(description=title, ordering=name.replace(".", "__"))
    def display(self: ModelAdmin, row: Any) -> str:
        return "-" if (value := attrgetter(name)(row)) is None else render(value)

    return display


class BaseAdmin(ModelAdmin):  # type: ignore[misc]
    route: str  # its URL path within the site
    empty_hint = ""
    list_per_page = 50
    list_max_show_all = 0
    search_class = SearchFilter
    search_labels: Sequence[Label] = ()
    search_id_field = ""

    def get_urls(self) -> list[URLPattern]:
        # Changes are in the audit trail, so the admin's own history stays empty.
        return [url for url in super().get_urls() if not (url.name or "").endswith("_history")]

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        return False  # By default a URL can filter a list by any column, even a hidden one.

    def message_user(self, request: HttpRequest, message: str, *args: Any, **kwargs: Any) -> None:
        # Pages show every message as text, and the admin's own hold a link to the row.
        text = html.unescape(strip_tags(message)) if isinstance(message, SafeData) else message
        super().message_user(request, text, *args, **kwargs)

    def _get_obj_does_not_exist_redirect(self, *args: Any) -> NoReturn:
        # The admin would redirect to the home page. Unlike `get_object`, this follows the permission check.
        raise Http404

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        """Search as a grid does."""
        search = self.search_class(
            fields=self.search_fields, labels=self.search_labels, id_field=self.search_id_field
        )
        try:
            text = search.field.clean(search_term)
        except ValidationError as error:
            messages.error(request, error.messages[0])
            return queryset.none(), False
        return search.search(queryset, text, getattr(request, "member", None)), False

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        title = str(self.opts.verbose_name_plural)
        return super().changelist_view(
            request, {"title": title[0].upper() + title[1:], **(extra_context or {})}
        )


class LongChangeList(ChangeList):  # type: ignore[misc]
    """A list that is paged as a grid is, without counting or sorting the whole table."""

    def get_ordering_field(self, field_name: str) -> Any:
        # Django applies `sortable_by` to the headings, but not to a sort that is typed into the URL.
        return super().get_ordering_field(field_name) if field_name in self.sortable_by else None

    def get_results(self, request: HttpRequest) -> None:
        self.page = page = get_page(self.queryset, self.list_per_page, self.page_num)
        self.result_list, self.result_count, self.full_result_count = page.rows, page.total.count, None


class ReadOnlyAdmin(BaseAdmin):
    """A searchable list of a table of any size, and a page for each row. Both show only the named fields."""

    actions = None
    search_id_field = "pk"
    show_facets = admin.ShowFacets.NEVER  # Facets count every matching row.
    sortable_by: tuple[str, ...] = ()  # only columns with an index
    link_filters: tuple[str, ...] = ()  # foreign keys that other pages' links filter by

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def get_urls(self) -> list[URLPattern]:
        return [url for url in super().get_urls() if (url.name or "").endswith(("_changelist", "_change"))]

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return LongChangeList

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        rows: QuerySet[Any] = super().get_queryset(request)
        return rows.select_related(*self.list_select_related)  # for a row's own page too

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        exact = re.fullmatch(r"(\w+?)(__id|__name)?__exact", lookup)
        # PostgreSQL raises an error for a NUL character.
        return exact is not None and exact[1] in (*self.list_filter, *self.link_filters) and "\0" not in value
