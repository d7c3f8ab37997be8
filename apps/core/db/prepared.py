"""Queries that are compiled and planned once, for the path that every node takes.

For a small query, Django's building and compiling and PostgreSQL's planning cost far more than running it.
Django has no public way to reuse a compiled query, so its compiler's internals are used here, and only here.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar
from uuid import UUID
from weakref import WeakKeyDictionary

from django.db import DEFAULT_DB_ALIAS, DatabaseError, connection, connections
from django.db.models import Expression, Field, Model, QuerySet
from django.db.models.query import get_related_populators  # type: ignore[attr-defined]

# A plan that was made for an empty table must not outlive its growth by long.
EXECUTIONS_PER_PLAN = 5_000
MAX_PREPARED_ROWS = 8  # in one INSERT, since each number of rows is a statement of its own

P = ParamSpec("P")
M = TypeVar("M", bound=Model)
Row = TypeVar("Row")
Fields = list["Field[Any, Any]"]


class Blank(Expression):
    """A placeholder among the SQL's parameters for an argument that is passed at each call."""

    def __init__(self, position: int) -> None:
        super().__init__(output_field=Field())
        self.position = position

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, list[Any]]:
        return "%s", [self]


@dataclass
class Session:
    """The statements that one connection to PostgreSQL has prepared."""

    names: set[str] = field(default_factory=set)
    executions: int = 0


_sessions: WeakKeyDictionary[object, Session] = WeakKeyDictionary()
_numbers = itertools.count()


class Statement:
    """SQL whose parameters are constants and blanks."""

    def __init__(self, sql: str, parameters: Sequence[object]) -> None:
        self.sql, self.parameters = sql, parameters
        self.has_rows = sql.startswith(("SELECT", "WITH")) or " RETURNING " in sql
        self.positions = [one.position for one in parameters if isinstance(one, Blank)]
        self.name = f"towpath_{next(_numbers)}"
        blanks = ", ".join(["%s"] * len(self.positions))
        self.call = f"EXECUTE {self.name}({blanks})" if blanks else f"EXECUTE {self.name}"

    def run(self, arguments: Sequence[Any]) -> list[tuple[Any, ...]]:
        with connection.cursor() as cursor:
            # Behind a pooler, the next transaction may be on a connection that has not prepared it.
            if cursor.db.vendor == "postgresql" and not cursor.db.settings_dict.get(
                "DISABLE_SERVER_SIDE_CURSORS"
            ):
                with cursor.db.wrap_database_errors:
                    self._prepare(cursor.db.connection)
                cursor.execute(self.call, [arguments[at] for at in self.positions])
            else:
                values: list[Any] = [
                    arguments[one.position] if isinstance(one, Blank) else one for one in self.parameters
                ]
                cursor.execute(self.sql, values)
            return list(cursor.fetchall()) if self.has_rows else []

    def _prepare(self, driver: Any) -> None:
        """Use the driver's own connection, so that Django's log of queries is the same on every call."""
        session = _sessions.setdefault(driver, Session())
        session.executions += 1
        if session.executions % EXECUTIONS_PER_PLAN == 0:
            driver.execute("DISCARD PLANS")
        if self.name not in session.names:
            # Constants go into the text, where the planner can match them with partial indexes.
            numbers = iter(range(1, len(self.positions) + 1))
            marks = tuple(f"${next(numbers)}" if isinstance(one, Blank) else "%s" for one in self.parameters)
            constants: list[Any] = [one for one in self.parameters if not isinstance(one, Blank)]
            driver.execute(f"PREPARE {self.name} AS {self.sql.replace('%%', '%%%%') % marks}", constants)
            session.names.add(self.name)


class Query:
    def __init__(self, queryset: QuerySet[Any, Any]) -> None:
        self.compiler = queryset.query.get_compiler(connection=connection)
        self.statement = Statement(*self.compiler.as_sql())
        self.columns = [column for column, _, _ in self.compiler.select]
        self.converters = self.compiler.get_converters(self.columns)
        self.model: type[Model] | None = queryset.model if queryset.query.default_cols else None
        if self.model:
            info: Any = self.compiler.klass_info
            self.names = [self.columns[at].target.attname for at in info["select_fields"]]
            self.related = get_related_populators(info, self.compiler.select, connection.alias)

    def run(self, arguments: Sequence[object]) -> list[Any]:
        found = self.statement.run([_adapt(one) for one in arguments])
        rows = self.compiler.apply_converters(found, self.converters)
        if self.model:
            return [self._build(self.model, row) for row in rows]
        return [row[0] if len(self.columns) == 1 else tuple(row) for row in rows]

    def _build(self, model: type[Model], row: Sequence[Any]) -> Model:
        instance = model.from_db(connection.alias, self.names, row[: len(self.names)])
        for related in self.related:
            related.populate(row, instance)
        return instance


def prepared(build: Callable[P, QuerySet[Any, Row]]) -> Callable[P, list[Row]]:
    """Turn a function that builds a queryset into one that returns its rows.

    It may only compare fields with its arguments, which are positional: numbers, text, times, UUIDs or None.
    The queryset returns whole models, or a `values_list` that is flat for one column.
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
    return _parse(sql, len(parameters)).run([_adapt(one) for one in parameters])


def fetch(model: type[M], pk: int) -> M:
    """Return the same as `model.objects.get(pk=pk)`."""
    for found in _prepare_fetch(model).run([pk]):
        return found  # type: ignore[no-any-return]
    raise model.DoesNotExist(pk)  # type: ignore[attr-defined]


def store(instance: Model, /, **changes: object) -> None:
    """Set some fields of a saved row to plain values, as `save(update_fields=...)` does."""
    for name, value in changes.items():
        setattr(instance, name, value)
    statement, fields = _prepare_store(type(instance), tuple(changes))
    if not statement.run([*_read_values(instance, fields), instance.pk]):
        raise DatabaseError(f"{type(instance).__name__} {instance.pk} is gone.")


def insert(instance: Model) -> None:
    """Save a new row of plain values and give it its id. It calls no `save` method and sends no signal."""
    statement, fields = _prepare_insert(type(instance), 1, "")
    [(instance.pk,)] = statement.run(_read_values(instance, fields, is_new=True))
    instance._state.adding, instance._state.db = False, connection.alias


def insert_all(instances: Sequence[Model], *, on_conflict: str = "") -> None:
    """Save a few new rows of one model, without giving them ids. `on_conflict` follows ON CONFLICT."""
    for start in range(0, len(instances), MAX_PREPARED_ROWS):
        rows = instances[start : start + MAX_PREPARED_ROWS]
        statement, fields = _prepare_insert(type(rows[0]), len(rows), on_conflict)
        statement.run([value for row in rows for value in _read_values(row, fields, is_new=True)])


def _read_values(instance: Model, fields: Fields, *, is_new: bool = False) -> list[Any]:
    database = connections[DEFAULT_DB_ALIAS]  # The proxy would look it up again for each field.
    return [field.get_db_prep_save(field.pre_save(instance, is_new), database) for field in fields]


@cache
def _parse(sql: str, count: int) -> Statement:
    return Statement(sql, [Blank(position) for position in range(count)])


@cache
def _prepare_insert(model: type[Model], rows: int, on_conflict: str) -> tuple[Statement, Fields]:
    quote, meta = connection.ops.quote_name, model._meta
    fields = [field for field in meta.concrete_fields if not field.primary_key and not field.generated]
    columns, blanks = ", ".join(quote(field.column) for field in fields), ", ".join("%s" for _ in fields)
    sql = f"INSERT INTO {quote(meta.db_table)} ({columns}) VALUES {', '.join([f'({blanks})'] * rows)}"
    sql += f" ON CONFLICT {on_conflict}" if on_conflict else ""
    return _parse(f"{sql} RETURNING {quote(meta.pk.column)}", rows * len(fields)), fields


@cache
def _prepare_fetch(model: type[Model]) -> Query:
    return Query(QuerySet(model).filter(pk=Blank(0)).order_by())


@cache
def _prepare_store(model: type[Model], names: tuple[str, ...]) -> tuple[Statement, Fields]:
    quote, meta = connection.ops.quote_name, model._meta
    fields = [field for field in meta.concrete_fields if field.name in names]
    assert len(fields) == len(names), f"{model.__name__} lacks one of {names}"
    changes = ", ".join(f"{quote(field.column)} = %s" for field in fields)
    sql = f"UPDATE {quote(meta.db_table)} SET {changes} WHERE {quote(meta.pk.column)} = %s RETURNING 1"
    return _parse(sql, len(fields) + 1), fields


def _adapt(value: object) -> Any:
    if isinstance(value, datetime):
        return connection.ops.adapt_datetimefield_value(value)
    if isinstance(value, UUID) and not connection.features.has_native_uuid_field:
        return value.hex
    return value
