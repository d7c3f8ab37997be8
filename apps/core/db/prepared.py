"""Queries that are compiled once, for the path that every node takes.

Building and compiling a queryset costs about ten times what the database takes to answer a small one.
"""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

from django.db import DatabaseError, connection
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Expression, Field, Model, QuerySet
from django.db.models.query import get_related_populators  # type: ignore[attr-defined]

P = ParamSpec("P")
M = TypeVar("M", bound=Model)
Row = TypeVar("Row")
Fields = list["Field[Any, Any]"]


class Blank(Expression):
    """Stands in the SQL's parameters for an argument that comes later."""

    def __init__(self, position: int) -> None:
        super().__init__(output_field=Field())
        self.position = position

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, list[Any]]:
        return "%s", [self]


class Query:
    def __init__(self, queryset: QuerySet[Any, Any]) -> None:
        self.compiler = queryset.query.get_compiler(connection=connection)
        self.sql, self.parameters = self.compiler.as_sql()
        self.columns = [column for column, _, _ in self.compiler.select]
        self.converters = self.compiler.get_converters(self.columns)
        self.model: type[Model] | None = queryset.model if queryset.query.default_cols else None
        if self.model:
            info: Any = self.compiler.klass_info
            self.names = [self.columns[at].target.attname for at in info["select_fields"]]
            self.related = get_related_populators(info, self.compiler.select, connection.alias)

    def run(self, arguments: Sequence[object]) -> list[Any]:
        values = [_adapt(arguments[one.position]) if type(one) is Blank else one for one in self.parameters]
        with connection.cursor() as cursor:
            cursor.execute(self.sql, values)
            rows = self.compiler.apply_converters(cursor.fetchall(), self.converters)
        if self.model:
            return [self._build(self.model, row) for row in rows]
        return [row[0] if len(self.columns) == 1 else tuple(row) for row in rows]

    def _build(self, model: type[Model], row: Sequence[Any]) -> Model:
        instance = model.from_db(connection.alias, self.names, row[: len(self.names)])
        for related in self.related:
            related.populate(row, instance)
        return instance


def prepared(build: Callable[P, QuerySet[Any, Row]]) -> Callable[P, list[Row]]:
    """Turn a function that builds a queryset into one that gives its rows.

    It may only compare fields with its arguments, which are positional: numbers, text, times, UUIDs or None.
    The queryset gives whole models, or a `values_list` that is flat for one column.
    """

    @cache
    def compile_for(are_none: tuple[bool, ...]) -> Query:
        blanks = [None if is_none else Blank(position) for position, is_none in enumerate(are_none)]
        return Query(build(*blanks))  # type: ignore[arg-type, call-arg]

    @wraps(build)
    def run(*arguments: P.args, **keywords: P.kwargs) -> list[Row]:
        assert not keywords, f"{build.__name__} takes its arguments by position"
        return compile_for(tuple(one is None for one in arguments)).run(arguments)

    return run


def execute(sql: str, *parameters: object) -> list[tuple[Any, ...]]:
    """Run SQL that the ORM cannot write, such as an UPDATE that returns rows."""
    with connection.cursor() as cursor:
        cursor.execute(sql, [_adapt(one) for one in parameters])
        return list(cursor.fetchall()) if cursor.description else []


def fetch(model: type[M], pk: int) -> M:
    """The same as `model.objects.get(pk=pk)`."""
    for found in _prepare_fetch(model).run([pk]):
        return found  # type: ignore[no-any-return]
    raise model.DoesNotExist(pk)  # type: ignore[attr-defined]


def store(instance: Model, /, **changes: object) -> None:
    """Set some fields of a saved row to plain values, as `save(update_fields=...)` does."""
    for name, value in changes.items():
        setattr(instance, name, value)
    sql, fields = _prepare_store(type(instance), tuple(changes))
    with connection.cursor() as cursor:
        cursor.execute(sql, [*_read_values(instance, fields, cursor.db), instance.pk])
        if not cursor.rowcount:
            raise DatabaseError(f"{type(instance).__name__} {instance.pk} is gone.")


def insert(instance: Model) -> None:
    """Save a new row of plain values and give it its id. It calls no `save` method and sends no signal."""
    sql, fields = _prepare_insert(type(instance))
    with connection.cursor() as cursor:
        cursor.execute(sql, _read_values(instance, fields, cursor.db))
        [(instance.pk,)] = cursor.fetchall()
    instance._state.adding, instance._state.db = False, connection.alias


def _read_values(instance: Model, fields: Fields, database: BaseDatabaseWrapper) -> list[Any]:
    return [field.get_db_prep_save(getattr(instance, field.attname), database) for field in fields]


@cache
def _prepare_insert(model: type[Model]) -> tuple[str, Fields]:
    quote, meta = connection.ops.quote_name, model._meta
    fields = [field for field in meta.concrete_fields if not field.primary_key]
    columns, blanks = ", ".join(quote(field.column) for field in fields), ", ".join("%s" for _ in fields)
    sql = f"INSERT INTO {quote(meta.db_table)} ({columns}) VALUES ({blanks})"
    return f"{sql} RETURNING {quote(meta.pk.column)}", fields


@cache
def _prepare_fetch(model: type[Model]) -> Query:
    return Query(model._base_manager.filter(pk=Blank(0)).order_by())


@cache
def _prepare_store(model: type[Model], names: tuple[str, ...]) -> tuple[str, Fields]:
    quote, meta = connection.ops.quote_name, model._meta
    fields = [field for field in meta.concrete_fields if field.name in names]
    assert len(fields) == len(names), f"{model.__name__} lacks one of {names}"
    changes = ", ".join(f"{quote(field.column)} = %s" for field in fields)
    return f"UPDATE {quote(meta.db_table)} SET {changes} WHERE {quote(meta.pk.column)} = %s", fields


def _adapt(value: object) -> Any:
    if isinstance(value, datetime):
        return connection.ops.adapt_datetimefield_value(value)
    if isinstance(value, UUID) and not connection.features.has_native_uuid_field:
        return value.hex
    return value
