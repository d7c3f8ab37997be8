"""Filters for lists. Each says how it is rendered (`kind`) and on which `column`, if any."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import TYPE_CHECKING, Any

import django_filters
from django import forms
from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db.models import Exists, Q, QuerySet
from django.http import QueryDict
from django.utils import timezone

from apps.core.db.search import MAX_SEARCH_LENGTH, MAX_WORDS, Label, match_labels, match_text, split_words
from apps.core.db.time_of_day import match_time_of_day
from apps.ui.pagination import sort_fully
from apps.ui.ranges import RangeField

if TYPE_CHECKING:
    from apps.permissions.models import Member

MAX_TEXT_LENGTH = MAX_SEARCH_LENGTH
MAX_VALUES = 500
MAX_CHOICES = 2_000
MAX_NUMBER = 2**63 - 1
MAX_SECONDS = 10**9

Rows = QuerySet[Any]


class Filter(django_filters.Filter):  # type: ignore[misc]
    kind: str

    def __init__(self, field_name: str | None = None, *, column: str = "", **options: Any) -> None:
        super().__init__(field_name, **options)
        self.column = column

    def filter(self, qs: Rows, value: Any) -> Rows:
        is_empty = value is None or value is False or value in ("", [])
        return qs if is_empty else qs.filter(self.match(value))

    def match(self, value: Any) -> Q:
        return Q((self.field_name, value))


class TextFilter(Filter):
    kind = "text"
    field_class = forms.CharField

    def __init__(self, field_name: str | None = None, **options: Any) -> None:
        super().__init__(field_name, max_length=MAX_TEXT_LENGTH, **options)

    def match(self, value: str) -> Q:
        return match_text([self.field_name], value)


def _limit_words(text: str) -> None:
    if len(text.split()) > MAX_WORDS:
        raise forms.ValidationError(f"Search for {MAX_WORDS} words at most.")


def read_id(word: str) -> int | None:
    number = word.removeprefix("#")
    return int(number) if number.isdecimal() and int(number) <= MAX_NUMBER else None


class SearchFilter(TextFilter):
    """Finds the rows in which each word is in one of `fields` or `labels`, or is the number in `id_field`.

    A subclass adds whatever else its rows show, and restricts anything that it reads beyond `rows`.
    """

    kind = "search"
    rows: Rows
    member: "Member | None"  # None for the whole site

    def __init__(
        self,
        *,
        fields: Sequence[str],
        labels: Sequence[Label] = (),
        id_field: str = "",
        placeholder: str = "Search",
    ) -> None:
        too_long = {"max_length": f"Search for {MAX_TEXT_LENGTH} characters at most."}
        widget = forms.SearchInput({"placeholder": placeholder, "autocomplete": "off"})
        super().__init__(label="Search", widget=widget, validators=[_limit_words], error_messages=too_long)
        self.fields, self.labels, self.id_field = fields, labels, id_field

    def filter(self, qs: Rows, value: str) -> Rows:
        return self.search(qs, value, self.parent.viewer) if value else qs

    def search(self, rows: Rows, text: str, member: "Member | None") -> Rows:
        """Narrow rows that the member may see. What a subclass caches lasts for this one search."""
        bound = copy(self)
        bound.rows, bound.member = rows, member
        return rows.filter(*map(bound.match_word, split_words(text)))

    def match_word(self, word: str) -> Q:
        found = match_text(self.fields, word) | match_labels(self.labels, word)
        if self.id_field and (number := read_id(word)) is not None:
            found |= Q((self.id_field, number))
        return found


class ValuesField(forms.Field):
    widget = forms.SelectMultiple

    def __init__(self, *, each: forms.Field, **options: Any) -> None:
        super().__init__(**options)
        self.each = each

    def to_python(self, value: Any) -> list[Any]:
        if len(value or ()) > MAX_VALUES:
            raise forms.ValidationError(f"Choose {MAX_VALUES} values at most.")
        return [self.each.clean(one) for one in dict.fromkeys(value or ()) if one != ""]

    def has_changed(self, initial: Any, data: Any) -> bool:
        return any(data or ())


class ValueListFilter(Filter):
    """Matches any of several values. The valid ones are `choices`, or else whatever `each` accepts."""

    kind = "values"
    field_class = ValuesField

    def __init__(
        self,
        field_name: str | None = None,
        *,
        choices: Sequence[tuple[str, Any]] = (),
        each: forms.Field | None = None,
        find: Callable[[Rows], Rows] | None = None,
        **options: Any,
    ) -> None:
        """`find` returns the (value, label) pairs of the list's rows faster than the default query."""
        self.labels, self.find = dict(choices), find
        if choices:
            wrong = f"%(value).60s is not one of: {', '.join(self.labels)}."
            each = forms.ChoiceField(choices=choices, error_messages={"invalid_choice": wrong})
        super().__init__(field_name, each=each or forms.CharField(max_length=MAX_TEXT_LENGTH), **options)

    def match(self, value: list[Any]) -> Q:
        return Q((f"{self.field_name}__in", value))

    def get_label(self, value: object) -> str:
        return str(self.labels.get(str(value), value))

    def list_choices(self, rows: Rows, chosen: Sequence[str] = ()) -> list[tuple[str, str]]:
        """Return the (value, label) pairs that occur in the rows, with the chosen ones first."""
        rows = rows.order_by()
        if self.labels:
            tests = [Exists(rows.filter(self.match([value]))) for value in self.labels]
            occurs = next(iter(rows.model.objects.order_by().values_list(*tests)[:1]), ())
            pairs = [
                (value, self.get_label(value)) for value, yes in zip(self.labels, occurs, strict=False) if yes
            ]
        elif self.find:
            pairs = list(self.find(rows)[:MAX_CHOICES])
        else:
            values = rows.order_by(self.field_name).values_list(self.field_name, flat=True).distinct()
            pairs = [(value, value) for value in values[:MAX_CHOICES]]
        found = {str(value): str(label) for value, label in pairs if value not in (None, "")}
        top = {value: found.get(value, self.get_label(value)) for value in chosen}
        return list((top | found).items())


class NumberFilter(Filter):
    kind = "number"
    field_class = forms.IntegerField

    def __init__(self, field_name: str | None = None, **options: Any) -> None:
        super().__init__(field_name, min_value=0, max_value=MAX_NUMBER, **options)


class SwitchField(forms.Field):
    widget = forms.TextInput  # A checkbox would read any misspelling as "on".

    def to_python(self, value: Any) -> bool:
        if (word := (value or "0").lower()) not in ("1", "true", "on", "0", "false", "off"):
            raise forms.ValidationError("Use true or false.")
        return word in ("1", "true", "on")

    def has_changed(self, initial: Any, data: Any) -> bool:
        return (data or "0").lower() not in ("0", "false", "off")


class SwitchFilter(Filter):
    kind = "switch"
    field_class = SwitchField


class BooleanField(SwitchField):
    def to_python(self, value: Any) -> Any:
        return super().to_python(value) if value else None


class BooleanFilter(SwitchFilter):
    """For the API. Unlike a switch, it narrows the list when false too."""

    field_class = BooleanField

    def filter(self, qs: Rows, value: bool | None) -> Rows:
        return qs if value is None else qs.filter(self.match(value))


class RangeFilter(Filter):
    """Whole numbers, both ends included."""

    kind = "range"
    field_class = RangeField

    def __init__(self, field_name: str | None = None, **options: Any) -> None:
        super().__init__(field_name, end=self.make_end(), **options)

    def make_end(self) -> forms.Field:
        return forms.IntegerField(min_value=0, max_value=MAX_NUMBER)

    def match(self, value: Sequence[Any]) -> Q:
        return match_range(self.field_name, *value)

    def find_highest(self, rows: Rows) -> Any:
        """Return the highest value, where the slider ends, or None if there are no rows."""
        filled = rows.filter(Q((f"{self.field_name}__isnull", False)))
        return filled.order_by(f"-{self.field_name}").values_list(self.field_name, flat=True).first()


def match_range(field: str, low: object, high: object, upper: str = "lte") -> Q:
    return Q(*((f"{field}__{how}", end) for how, end in (("gte", low), (upper, high)) if end is not None))


class DurationFilter(RangeFilter):
    """In seconds."""

    kind = "duration"

    def make_end(self) -> forms.Field:
        return forms.FloatField(min_value=0, max_value=MAX_SECONDS)

    def match(self, value: Sequence[Any]) -> Q:
        return super().match([None if end is None else timedelta(seconds=end) for end in value])

    def find_highest(self, rows: Rows) -> float | None:
        longest = super().find_highest(rows)
        return None if longest is None else float(longest.total_seconds())


class DateRangeFilter(RangeFilter):
    """Whole days, both ends included. For a timestamp, they are days in the list's time zone."""

    kind = "dates"

    def make_end(self) -> forms.Field:
        return forms.DateField(
            input_formats=["%Y-%m-%d"],
            widget=forms.DateInput({"type": "date"}),
            validators=[MinValueValidator(date(1900, 1, 1)), MaxValueValidator(date(2999, 12, 31))],
            error_messages={"invalid": "Write a date as 2026-01-31."},
        )

    def match(self, value: Sequence[Any]) -> Q:
        if self.model._meta.get_field(self.field_name).get_internal_type() == "DateField":
            return super().match(value)
        first, last = value
        return match_days(self.field_name, first, last, self.parent.zone)


def match_days(field: str, first: date | None, last: date | None, zone: tzinfo) -> Q:
    days = (first, last and last + timedelta(days=1))
    start, end = (day and datetime.combine(day, time(), zone).astimezone(UTC) for day in days)
    return match_range(field, start, end, "lt")


class TimeOfDayFilter(RangeFilter):
    """On each day, from the first time up to but not including the second, which may be past midnight."""

    kind = "times"

    def __init__(self, field_name: str | None = None, **options: Any) -> None:
        super().__init__(field_name, wraps=True, **options)

    def make_end(self) -> forms.Field:
        wrong = {"invalid": "Write a time as 23:30."}
        return forms.TimeField(widget=forms.TimeInput({"type": "time"}), error_messages=wrong)

    def match(self, value: Sequence[Any]) -> Q:
        name, now = self.field_name, timezone.now()
        moments = self.model.objects.filter(Q((f"{name}__isnull", False))).values_list(name, flat=True)
        first, last = (moments.order_by(order).first() or now for order in (name, f"-{name}"))
        start, end = (one or time() for one in value)
        return match_time_of_day(name, start, end, self.parent.zone, (first, last))


class SortField(forms.CharField):
    def __init__(self, *, keys: Mapping[str, str], **options: Any) -> None:
        super().__init__(max_length=MAX_TEXT_LENGTH, **options)
        self.keys = keys

    def clean(self, value: Any) -> list[str]:
        chosen: dict[str, str] = {}
        for key in filter(None, map(str.strip, super().clean(value).split(","))):
            if (name := key.removeprefix("-")) not in self.keys:
                raise forms.ValidationError(f"There is no sort by {name}. Use {', '.join(self.keys)}.")
            chosen.setdefault(name, key)
        return list(chosen.values())


class SortFilter(Filter):
    """Sorts by comma-separated names, with `-` for descending. `keys` gives their fields or expressions."""

    kind = "sort"
    field_class = SortField

    def __init__(self, keys: Mapping[str, Any], *, default: str) -> None:
        super().__init__(label="Sort", keys=keys, widget=forms.HiddenInput)
        self.keys, self.default = keys, default

    def filter(self, qs: Rows, value: list[str]) -> Rows:
        keys = [(key.startswith("-"), key.removeprefix("-")) for key in value or self.default.split(",")]
        order = []
        for descending, name in keys:
            if not isinstance(field := self.keys[name], str):
                qs, field = qs.annotate(**{f"sort_{name}": field}), f"sort_{name}"
            order.append("-" * descending + field)
        return sort_fully(qs.order_by(*order))


class FilterSet(django_filters.FilterSet):  # type: ignore[misc]
    """A list's filters for pages, the API and exports. Without a request, pass `member` and `zone`."""

    def __init__(
        self,
        data: QueryDict | None = None,
        queryset: Rows | None = None,
        *,
        member: "Member | None" = None,
        zone: tzinfo | None = None,
        **options: Any,
    ) -> None:
        super().__init__(QueryDict() if data is None else data, queryset, **options)
        self.member = member or getattr(self.request, "member", None)
        self.zone = zone or (self.member.tenant.zone if self.member else timezone.get_current_timezone())

    @property
    def viewer(self) -> "Member | None":
        """The member who is asking, also where the API passes only its request. None is the whole site."""
        token_holder = getattr(self.request, "auth", None)
        return self.member or (token_holder if hasattr(token_holder, "role") else None)

    def filter_queryset(self, queryset: Rows) -> Rows:
        # Ignoring a bad value would show more than was asked for, as if it all matched.
        return queryset.none() if self.errors else super().filter_queryset(queryset)

    def list_parameters(self) -> list[str]:
        """Return the names of the query parameters, without any prefix."""
        return [
            name + suffix
            for name, one in self.filters.items()
            for suffix in (("_from", "_to") if isinstance(one, RangeFilter) else ("",))
        ]

    def require_rows(self, also_known: Iterable[str] = ()) -> Rows:
        """Return the rows or raise ValidationError, also for a mistyped name, which would filter nothing."""
        known = self.list_parameters()
        if unknown := sorted(set(self.data) - {*known, *also_known}):
            raise ValidationError({unknown[0][:60]: f"Unknown. The filters are: {', '.join(known)}."})
        if self.errors:
            raise ValidationError({name: list(texts) for name, texts in self.errors.items()})
        rows: Rows = self.qs
        return rows

    def list_problems(self) -> list[str]:
        return [
            f"{self.filters[name].label}: {text}" for name, texts in self.errors.items() for text in texts
        ]
