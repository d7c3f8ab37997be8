"""Dump tables as JSON lines and load them back exactly, a page at a time.

Django's dumpdata cuts times to milliseconds, and loaddata saves rows one by one.
"""

import base64
import json
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import IO, Any

from django.db import connection, connections
from django.db.models import JSONField, Model, QuerySet
from django.utils.duration import duration_string

PAGE_ROWS = 500


def list_fields(model: type[Model]) -> list[str]:
    return [field.name for field in model._meta.local_concrete_fields if not field.generated]


def write_rows(model: type[Model], file: IO[bytes]) -> int:
    rest = rows = QuerySet[Any](model).order_by("pk").values_list("pk", *list_fields(model))
    count = 0
    while page := list(rest[:PAGE_ROWS]):
        file.write("".join(json.dumps(row[1:], default=_format_value) + "\n" for row in page).encode())
        rest, count = rows.filter(pk__gt=page[-1][0]), count + len(page)
    return count


def load_rows(model: type[Model], names: list[str], lines: Iterable[bytes]) -> None:
    """Insert rows without saving models, so that no signal fires and `auto_now` fields keep their values."""
    fields: list[Any] = [model._meta.get_field(name) for name in names]
    quote = connection.ops.quote_name
    table = f"{quote(model._meta.db_table)} ({', '.join(quote(field.column) for field in fields)})"
    rows: Any = _read(fields, lines)
    with connection.cursor() as cursor, connection.wrap_database_errors:
        if connection.vendor == "sqlite":
            cursor.executemany(f"INSERT INTO {table} VALUES ({', '.join(['%s'] * len(fields))})", rows)
            return
        with cursor.copy(f"COPY {table} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)


def _format_value(value: object) -> str:
    """Format a value as its field's `to_python` parses it."""
    if isinstance(value, bytes | memoryview):
        return base64.b64encode(value).decode()
    return duration_string(value) if isinstance(value, timedelta) else str(value)


def _read(fields: list[Any], lines: Iterable[bytes]) -> Iterator[list[Any]]:
    database = connections[connection.alias]  # Going through the proxy for each value would double the time.
    for line in lines:
        yield [
            None
            if value is None and (field.null or not isinstance(field, JSONField))
            else field.get_db_prep_value(field.to_python(value), database)
            for field, value in zip(fields, json.loads(line), strict=True)
        ]
