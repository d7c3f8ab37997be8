"""Keyset pagination in any sort order: each page starts after the sort values of the last row seen."""

from datetime import date, datetime, timedelta
from typing import Any

from django.core import signing
from django.core.exceptions import ValidationError
from django.db.models import DateTimeField, F, QuerySet, Value
from django.db.models.functions import Now
from django.utils import timezone

from apps.ui.pagination import Key, fetch, find_ids, read_keys

MICROSECOND = timedelta(microseconds=1)


def read_after(rows: QuerySet[Any], cursor: str | None, size: int) -> tuple[list[Any], str | None]:
    """Return a page of rows, and the next page's cursor if there is one."""
    keys = read_keys(rows)
    # The signature protects the values from changes, and ties them to this list and sort order.
    salt = f"{rows.model._meta.label} {keys} as of"
    moment, values = timezone.now().isoformat(), []
    if cursor:
        try:
            moment, *values = signing.Signer(salt=salt).unsign_object(cursor)
        except signing.BadSignature:
            raise ValidationError({"cursor": "It is not from this list. Start again without it."}) from None
    rows = _stop_clock(rows, keys, datetime.fromisoformat(moment))
    ids = find_ids(rows, size + 1, [_unpack(value) for value in values])
    names = {f"sort_value_{number}": F(key.name) for number, key in enumerate(keys)}
    page = fetch(rows.annotate(**names), ids)[:size]
    if len(ids) <= size or not page:
        return page, None
    values = [_pack(getattr(page[-1], name)) for name in names]
    return page, signing.Signer(salt=salt).sign_object([moment, *values], compress=True)


def _stop_clock(rows: QuerySet[Any], keys: list[Key], moment: datetime) -> QuerySet[Any]:
    """Sort every page as of one moment. A duration that grows would otherwise bring its row up again."""
    rows = rows.all()
    annotations: Any = rows.query.annotations
    for name in annotations.keys() & {key.name for key in keys}:
        annotations[name] = annotations[name].replace_expressions({Now(): Value(moment, DateTimeField())})
    return rows


def _pack(value: Any) -> Any:
    if isinstance(value, timedelta):
        return {"microseconds": value // MICROSECOND}
    return value.isoformat() if isinstance(value, date | datetime) else value


def _unpack(value: Any) -> Any:
    return timedelta(**value) if isinstance(value, dict) else value
