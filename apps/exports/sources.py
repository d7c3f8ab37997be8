"""The base class for a list that can be exported."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import Any

from django.contrib.auth.models import User
from django.db.models import Func, QuerySet
from django.http import QueryDict
from django.utils.module_loading import autodiscover_modules

from apps.core.db.id_lists import IdTable
from apps.permissions.actions import READING
from apps.permissions.models import Member

BATCH_ROWS = 2_000

_sources: dict[str, type["Source"]] = {}


@dataclass(frozen=True)
class Column:
    title: str
    value: Any  # a field's name or an expression
    labels: Mapping[Any, str] | None = None  # the page's labels for stored values
    is_time: bool = False
    script_value: Any = None  # in place of `value`, where the API's field of this name differs from the page
    convert: Callable[[Any], Any] | None = None

    def show(self, values: Sequence[Any], *, for_scripts: bool) -> Iterable[Any]:
        """Return the cells for what the query gave."""
        if self.is_time:  # This is several times as fast as `replace(tzinfo=UTC)`.
            return [moment and datetime.combine(moment, moment.time(), UTC) for moment in values]
        if self.labels and not for_scripts:
            return map(self.labels.get, values, values)
        return map(self.convert, values) if self.convert else values


class _WithoutZone(Func):
    """Reads a timestamp as naive UTC. From PostgreSQL, one with a zone is parsed more slowly."""

    template = "%(expressions)s"

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        return self.as_sql(compiler, connection, template="(%(expressions)s AT TIME ZONE 'UTC')")


class Source:
    """A list as one user sees it: as a member of a tenant or, without one, in the site console."""

    name: str  # Unique among lists. Exports store it, and it begins the file's name.
    default_columns: Sequence[str]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _sources[cls.name] = cls

    def __init__(self, user: User, member: Member | None) -> None:
        self.user, self.member = user, member

    def get_rows(self) -> QuerySet[Any]:
        """Return all rows that the user may see."""
        raise NotImplementedError

    def find_rows(self, query: QueryDict, *, for_scripts: bool) -> QuerySet[Any]:
        """Return the rows, filtered and sorted as in the list. A bad value raises Invalid."""
        raise NotImplementedError

    def get_columns(self) -> Mapping[str, Column]:
        raise NotImplementedError

    def complete_for_json(self, names: list[str]) -> list[str]:
        """Return the columns that say in JSON what these say on the page."""
        return names

    def correct(self, rows: dict[int, Sequence[Any]], names: Sequence[str]) -> None:
        """Replace the rows whose values a query alone cannot give. `rows` is a batch, by id."""

    def list_rights(self) -> list[str]:
        """Return the user's permissions. A file can be downloaded only while its owner keeps them all."""
        if self.member is None or self.member.role.is_admin:
            return ["all"]
        granted = [f"{action} {name}" for action in READING for name in self.member.find_types(action)]
        return granted if self.member.role.own_runs_only else [*granted, "others' runs"]

    def make_header(self, names: Sequence[str], zone: tzinfo, *, for_scripts: bool) -> list[str]:
        columns = [self.get_columns()[name] for name in names]
        titles = [f"{column.title} ({zone})" if column.is_time else column.title for column in columns]
        return list(names) if for_scripts else titles

    def read(self, ids: Sequence[int], names: Sequence[str], *, for_scripts: bool) -> Iterator[list[Any]]:
        """Yield batches in the order of `ids`. No query stays open between them, so the caller may write."""
        columns = [self.get_columns()[name] for name in names]
        chosen = ((one, (for_scripts and one.script_value) or one.value) for one in columns)
        values = (_WithoutZone(value) if column.is_time else value for column, value in chosen)
        rows = self.get_rows().order_by().values_list(*values, "pk")
        for start in range(0, len(ids), BATCH_ROWS):
            some = ids[start : start + BATCH_ROWS]
            found = {row[-1]: row for row in rows.filter(pk__in=IdTable(some))}
            self.correct(found, names)
            cells = zip(*filter(None, map(found.get, some)), strict=True)
            # This leaves out the last column, which is the id.
            shown = [one.show(its, for_scripts=for_scripts) for one, its in zip(columns, cells, strict=False)]
            yield list(zip(*shown, strict=True))


def find_source(name: str) -> type[Source]:
    autodiscover_modules("web.exports")
    return _sources[name]
