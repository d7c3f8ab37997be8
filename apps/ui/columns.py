"""Kinds of column that look the same in every grid."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

import django_tables2
from django.utils.html import format_html

from apps.core.formats import format_ago, format_count, format_due, format_duration, format_name, format_time


def styled(classes: str) -> Mapping[str, Mapping[str, str]]:
    return {"cell": {"class": classes}}


class TextColumn(django_tables2.Column):  # type: ignore[misc]
    """Text of any length, which wraps once the table has no more room."""

    attrs = styled("tp-wrap")


class NameColumn(TextColumn):
    """What a row is known by. On a phone it is the title of the row's card."""

    attrs = styled("tp-name")

    def render(self, value: object) -> str:
        return format_name(value)


class TimeColumn(django_tables2.Column):  # type: ignore[misc]
    """A time that reads "3 min ago"."""

    attrs = styled("tp-time")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, initial_sort_descending=True, **kwargs)

    def render(self, value: datetime) -> str:
        return format_ago(value)


class DueColumn(TimeColumn):
    """When something should next happen."""

    def render(self, value: datetime) -> str:
        return format_due(value)


class ExactTimeColumn(TimeColumn):
    """A time to the second, with "3 min ago" under it."""

    def render(self, value: datetime) -> str:
        return format_html('{}<small class="tp-ago">{}</small>', format_time(value), format_ago(value))


class CountColumn(django_tables2.Column):  # type: ignore[misc]
    attrs = styled("tp-number")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, initial_sort_descending=True, **kwargs)

    def render(self, value: int) -> str:
        return format_count(value)


class DurationColumn(CountColumn):
    def render(self, value: timedelta) -> str:  # type: ignore[override]
        return format_duration(value)
