"""Makes a sql step's outputs of its last query."""

from typing import Any

from apps.engine.connectors.sql.select_reader import SelectReader
from apps.engine.outputs import to_value


def read_first_row(reader: SelectReader) -> dict[str, Any]:
    """It reads to the end, where the query may yet fail."""
    first: dict[str, Any] = {}
    for rows in reader.scan():
        first = first or next(iter(rows.slice(0, 1).to_pylist()), {})
    return {name: to_value(text, reader.columns[name].kind) for name, text in first.items()}
