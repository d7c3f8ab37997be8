"""Draws an admin list as the grid draws its table, so that it fits a phone in the same way."""

import re
from typing import Any

from django.contrib.admin.templatetags.admin_list import items_for_result, result_headers
from django.contrib.admin.views.main import ChangeList
from django.utils.safestring import mark_safe

ACTION_COLUMNS = ("links", "controls", "remove", "revoke")
MAX_UNWRAPPED_LENGTH = 20
DENSE_COLUMN_COUNT = 7
_CELL = re.compile(r"<t[dh][^>]*>(.*)</t[dh]>", re.DOTALL)
_TAG = re.compile(r"<[^>]*>")


def make_table(changes: ChangeList) -> dict[str, Any]:
    """Return the context of admin/table.html."""
    names, headings = changes.list_display, list(result_headers(changes))
    title = next(name for name in names if name != "id")

    def make_cell(name: Any, heading: dict[str, Any], item: str) -> tuple[str, str, str]:
        content = _CELL.sub(r"\1", item)  # Django has escaped it.
        classes = "tp-name" if name == title else _choose_class(name, _TAG.sub("", content))
        return classes, heading["text"], mark_safe(content)

    return {
        **_describe_page(changes),
        "cl": changes,
        "headings": [
            (heading, name in ACTION_COLUMNS) for heading, name in zip(headings, names, strict=True)
        ],
        "is_dense": len(names) >= DENSE_COLUMN_COUNT,
        "rows": [
            list(map(make_cell, names, headings, items_for_result(changes, row, None)))
            for row in changes.result_list
        ],
    }


def _describe_page(changes: Any) -> dict[str, Any]:
    if page := getattr(changes, "page", None):  # A LongChangeList does not count every row.
        total, has_next = str(page.total), page.has_next
    else:
        page = changes.paginator.get_page(changes.page_num)
        total, has_next = f"{changes.result_count:,}", page.has_next()
    return {
        "page": page,
        "total": total,
        "previous_url": page.number > 1 and changes.get_query_string({"p": page.number - 1}),
        "next_url": has_next and changes.get_query_string({"p": page.number + 1}),
    }


def _choose_class(name: str, text: str) -> str:
    if name in ACTION_COLUMNS:
        return "tp-action"
    if text in ("-", "&nbsp;"):
        return "tp-blank"
    return "tp-wrap" if len(text) > MAX_UNWRAPPED_LENGTH else ""
