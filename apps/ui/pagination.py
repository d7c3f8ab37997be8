"""Finds a page of a long list without counting or sorting all of its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import AutoField, F, OrderBy, Q, QuerySet

from apps.core.db.id_lists import list_ids
from apps.core.db.sorting import MostlyField

COUNT_LIMIT = 1_000
# The database scans the rows before a page, so paging ends here. Filters, the API and exports go further.
MAX_PAGED_ROWS = 100_000
NEAR_IDS_FOR_A_ROW = 150  # A list in the order of its ids first looks among this many for each row it needs.
MAX_GATHERED_ROWS = 30_000
MAX_PARENT_VALUES = 1_000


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

    def beyond(self, value: object) -> Q:
        """Match the values that come later, but not nulls, which would keep an index from serving it."""
        return Q((f"{self.name}__{'lt' if self.descending else 'gt'}", value))

    def filled(self, after: Sequence[Any]) -> Q:
        return self.beyond(after[0]) if after else Q((f"{self.name}__isnull", False))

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
    return [found[pk] for pk in dict.fromkeys(ids) if pk in found]


def find_first_ids(rows: QuerySet[Any], count: int) -> tuple[list[int], Total]:
    """Return the ids of the list's first rows, in order, and the list's total."""
    keys = read_keys(rows)
    if (few := _gather(rows, COUNT_LIMIT)) is not None:
        return _sort_ids(_narrow(rows, few), keys, count), Total(len(few), is_exact=True)
    ids = list(dict.fromkeys(_take(rows, keys, count)))  # A row that changes meanwhile could come twice.
    if len(ids) < count:
        return ids, Total(len(ids), is_exact=True)
    return ids, Total(max(COUNT_LIMIT, count - 1), is_exact=False)


def find_ids(rows: QuerySet[Any], count: int, after: Sequence[Any] = ()) -> list[int]:
    """Return the ids of the list's first rows, or of those after the row that has these sort values.

    A row that changes meanwhile can come twice, and `fetch` gives it once.
    """
    keys = read_keys(rows)
    if len(keys) > 1 and (few := _gather(rows, COUNT_LIMIT)) is not None:
        return _sort_ids(_narrow(rows, few), keys, count, after)
    return _take(rows, keys, count, after)


def _gather(rows: QuerySet[Any], limit: int) -> list[int] | None:
    """Return all the ids, or None if there are more than `limit`.

    Unsorted, the database is free to use the index that suits the filters. A narrow filter runs only once.
    """
    ids = list(rows.order_by().values_list("pk", flat=True)[: limit + 1])
    return ids if len(ids) <= limit else None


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


def _sort_ids(rows: QuerySet[Any], keys: Sequence[Key], count: int, after: Sequence[Any] = ()) -> list[int]:
    later, tied = Q(), Q()
    for key, value in zip(keys, after, strict=False):
        if value is not None:  # Nulls sort last.
            later |= tied & (key.beyond(value) if key.is_id else key.beyond(value) | key.at(None))
        tied &= key.at(value)
    ordered = rows.filter(later).order_by(*(key.order for key in keys))
    return list(ordered.values_list("pk", flat=True)[:count])


def _take(rows: QuerySet[Any], keys: Sequence[Key], count: int, after: Sequence[Any] = ()) -> list[int]:
    """Sort one key at a time, so that a plain index on each serves both directions and any mix of keys.

    The last value on the page splits the rows into the few before it and those tied with it.
    """
    key, *rest = keys
    if count <= 0:
        return []
    if not rest:
        return _take_by_id(rows, key, count, after)
    if isinstance(value := rows.query.annotations.get(key.name), MostlyField):
        plain = [Key(value.field_name, key.descending), *rest]
        usual = _take(rows.exclude(value.exceptions), plain, count, after)
        unusual = _sort_ids(rows.filter(value.exceptions), keys, count, after)
        return _sort_ids(_narrow(rows, usual + unusual), keys, count)
    ids = _take(rows.filter(key.at(after[0])), rest, count, after[1:]) if after else []
    if after and after[0] is None:
        return ids
    if "__" in key.name and len(ids) < count:
        found, after = _take_by_parent(rows, keys, count - len(ids), after)
        ids += found
    if len(ids) == count:
        return ids
    ordered = rows.filter(key.filled(after)).order_by(OrderBy(F(key.name), descending=key.descending))
    first = list(ordered.values_list("pk", key.name)[: count - len(ids)])
    edge = first[-1][1] if len(ids) + len(first) == count else None
    if before := [pk for pk, value in first if value != edge]:
        ids += _sort_ids(_narrow(rows, before), keys, count)
    return ids + _take(rows.filter(key.at(edge)), rest, count - len(ids))


def _take_by_id(rows: QuerySet[Any], key: Key, count: int, after: Sequence[Any]) -> list[int]:
    """Read the nearest ids in order. Once few of them match, find the rest by the filters' indexes.

    Left to itself, the database expects matches to be spread evenly, and reads every run since an old outage.
    """
    if not isinstance(rows.model._meta.pk, AutoField):
        return _sort_ids(rows, [key], count, after)
    ids: list[int] = []
    end = after[0] if after else next(iter(_sort_ids(rows.model._base_manager.all(), [key], 1)), 0)
    while True:
        end += count * NEAR_IDS_FOR_A_ROW * (-1 if key.descending else 1)
        near = rows.filter(Q(("pk__gte" if key.descending else "pk__lte", end)))
        found = _sort_ids(near, [key], count - len(ids), after)
        ids, after = ids + found, [end]
        if len(ids) == count or end <= 0:
            return ids
        if len(found) < count / 5:
            break
    if (later := _gather(rows.filter(key.beyond(end)), MAX_GATHERED_ROWS)) is None:
        return ids + _sort_ids(rows, [key], count - len(ids), after)
    return ids + sorted(later, reverse=key.descending)[: count - len(ids)]


def _take_by_parent(
    rows: QuerySet[Any], keys: Sequence[Key], count: int, after: Sequence[Any]
) -> tuple[list[int], Sequence[Any]]:
    """Sort by a parent's field, which no index serves, by reading only the rows of the first parents.

    Return the ids and, for when those are too few, the value after which to go on.
    """
    key, *rest = keys
    relation, _, name = key.name.partition("__")
    own = Key(name, key.descending)
    parents = rows.model._meta.get_field(relation).related_model._base_manager.filter(own.filled(after))
    values = list(parents.order_by(own.order).values_list(name, flat=True).distinct()[:MAX_PARENT_VALUES])
    ids, step = list[int](), 1
    while values and len(ids) < count:
        some = rows.filter(Q((f"{key.name}__in", values[:step])))
        if step == 1:
            ids += _take(some, rest, count - len(ids))
        elif (few := _gather(some, max(count, COUNT_LIMIT))) is not None:
            ids += _sort_ids(_narrow(rows, few), keys, count - len(ids))
        else:
            step = 1
            continue
        after, values, step = values[:step][-1:], values[step:], step * 4
    return ids, after
