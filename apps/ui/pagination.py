"""Finds a page of a long list without counting or sorting all of its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import F, OrderBy, Q, QuerySet, Subquery

from apps.core.db.id_lists import list_ids
from apps.core.db.sorting import MostlyField

COUNT_LIMIT = 1_000
# The database scans the rows before a page, so paging ends here. Filters, the API and exports go further.
MAX_PAGED_ROWS = 100_000


@dataclass(frozen=True)
class Total:
    count: int
    is_exact: bool  # otherwise there are more than `count`

    def __str__(self) -> str:
        return f"{self.count:,}" if self.is_exact else f"more than {self.count:,}"

    def __bool__(self) -> bool:
        return self.count > 0


@dataclass(frozen=True)
class RowPage:
    rows: list[Any]
    number: int
    size: int
    total: Total
    has_next: bool

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)

    @property
    def has_previous(self) -> bool:
        return self.number > 1

    @property
    def start_index(self) -> int:
        return (self.number - 1) * self.size + bool(self.rows)

    @property
    def end_index(self) -> int:
        return (self.number - 1) * self.size + len(self.rows)


@dataclass(frozen=True)
class Key:
    """One sort key. Nulls go last, as users expect; databases disagree on the default."""

    name: str
    descending: bool

    @property
    def order(self) -> OrderBy:
        return OrderBy(F(self.name), descending=self.descending, nulls_last=None if self.is_id else True)

    @property
    def is_id(self) -> bool:
        return self.name in ("pk", "id")

    def after(self, value: object) -> Q:
        later = Q((f"{self.name}__{'lt' if self.descending else 'gt'}", value))
        return later if self.is_id else later | self.at(None)

    def at(self, value: object) -> Q:
        return Q((self.name, value))


def read_keys(rows: QuerySet[Any]) -> list[Key]:
    """Return the queryset's sort keys, ending with the id so that each row is on exactly one page."""
    keys = []
    order: Any
    for order in rows.query.order_by or rows.model._meta.ordering:
        if isinstance(order, str):
            keys.append(Key(order.removeprefix("-"), order.startswith("-")))
        else:
            keys.append(Key(order.expression.name, order.descending))
        if keys[-1].is_id:
            return keys
    return [*keys, Key("pk", descending=True)]


def sort_fully(rows: QuerySet[Any]) -> QuerySet[Any]:
    return rows.order_by(*(key.order for key in read_keys(rows)))


def among(ids: Sequence[Any]) -> Q:
    return Q(pk__in=list_ids(ids) if all(isinstance(pk, int) for pk in ids) else ids)


def count_rows(rows: QuerySet[Any], limit: int = COUNT_LIMIT) -> Total:
    count = rows.order_by().values("pk")[: limit + 1].count()
    return Total(min(count, limit), is_exact=count <= limit)


def get_page(rows: QuerySet[Any], size: int, number: str | int | None = 1) -> RowPage:
    """Return a page of rows: the first if `number` is invalid, and the last if it is too high."""
    text = str(number)
    asked = max(int(text), 1) if text.isdecimal() and len(text) < 20 else 1
    asked = min(asked, MAX_PAGED_ROWS // size)
    ids, total = find_first_ids(rows, asked * size + 1)
    shown = min(asked, max(-(-len(ids) // size), 1))
    has_next = len(ids) > shown * size and shown < MAX_PAGED_ROWS // size
    return RowPage(fetch(rows, ids[(shown - 1) * size : shown * size]), shown, size, total, has_next)


def fetch(rows: QuerySet[Any], ids: Sequence[int]) -> list[Any]:
    found = {row.pk: row for row in _narrow(rows, ids).order_by()}
    return [found[pk] for pk in ids if pk in found]


def find_first_ids(rows: QuerySet[Any], count: int) -> tuple[list[int], Total]:
    """Return the ids of the list's first rows, in order, and the list's total."""
    keys = read_keys(rows)
    # Unsorted, the database is free to use the index that suits the filters. A narrow filter runs only once.
    some = list(rows.order_by().values_list("pk", flat=True)[: COUNT_LIMIT + 1])
    if len(some) <= COUNT_LIMIT:
        return _sort_ids(_narrow(rows, some), keys, count), Total(len(some), is_exact=True)
    ids = list(dict.fromkeys(_take(rows, keys, count)))  # A row that changes meanwhile could come twice.
    if len(ids) < count:
        return ids, Total(len(ids), is_exact=True)
    return ids, Total(max(COUNT_LIMIT, count - 1), is_exact=False)


def _narrow(rows: QuerySet[Any], ids: Sequence[int]) -> QuerySet[Any]:
    """Select rows that already passed the filters. The filters are dropped, so a worse index is not used."""
    if rows.query.group_by is not None or rows.query.distinct or rows.query.is_empty():
        return rows.filter(among(ids))
    bare = rows.all()  # Django has no public way to drop a filter.
    bare.query.clear_where()
    # A filter across a relation to many leaves its join behind, which would repeat rows.
    return (bare if _joins_only_parents(bare) else rows).filter(among(ids))


def _joins_only_parents(rows: QuerySet[Any]) -> bool:
    joins = [getattr(table, "join_field", None) for table in rows.query.alias_map.values()]
    return all(join is None or join.many_to_one or join.one_to_one for join in joins)


def _sort_ids(rows: QuerySet[Any], keys: Sequence[Key], count: int) -> list[int]:
    return list(rows.order_by(*(key.order for key in keys)).values_list("pk", flat=True)[:count])


def _take(rows: QuerySet[Any], keys: Sequence[Key], count: int) -> list[int]:
    """Sort one key at a time, so that a plain index on each serves both directions and any mix of keys.

    The last value on the page splits the rows into the few before it and those tied with it.
    """
    key, *rest = keys
    if not rest or count <= 0:
        return _sort_ids(rows, keys, max(count, 0))
    if isinstance(value := rows.query.annotations.get(key.name), MostlyField):
        usual = _take(rows.exclude(value.exceptions), [Key(value.field_name, key.descending), *rest], count)
        unusual = _sort_ids(rows.filter(value.exceptions), keys, count)
        return _sort_ids(_narrow(rows, usual + unusual), keys, count)
    if ids := _take_from_first_parents(rows, key, rest, count):
        return ids
    filled = rows.filter(Q((f"{key.name}__isnull", False)))
    ordered = filled.order_by(OrderBy(F(key.name), descending=key.descending))
    first = list(ordered.values_list("pk", key.name)[:count])
    edge = first[-1][1] if len(first) == count else None
    ids = _sort_ids(_narrow(rows, [pk for pk, value in first if value != edge]), keys, count)
    return ids + _take(rows.filter(key.at(edge)), rest, count - len(ids))


def _take_from_first_parents(rows: QuerySet[Any], key: Key, rest: Sequence[Key], count: int) -> list[int]:
    """Sort by a parent's field, which no index serves, by reading only the rows of the first parents.

    Return no ids if those rows do not fill the page, or if the key is not a parent's field.
    """
    relation, _, name = key.name.partition("__")
    if not name:
        return []
    parents = rows.model._meta.get_field(relation).related_model.objects
    first = parents.order_by(Key(name, key.descending).order).values(name)[:1]
    tied = list(parents.filter(Q((name, Subquery(first)))).values_list("pk", flat=True)[: COUNT_LIMIT + 1])
    if len(tied) > COUNT_LIMIT:
        return []
    ids = _take(rows.filter(Q((f"{relation}__in", tied))), rest, count)
    return ids if len(ids) == count else []
