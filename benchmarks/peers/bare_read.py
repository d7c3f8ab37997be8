"""Reads a table or a workbook with one library, and prints the seconds, the CPU seconds and the rows read."""

import json
import sys
import time
from importlib import import_module
from types import ModuleType

BATCH_ROWS = 10_000


def read_with_sqlite3(library: ModuleType, url: str, table: str) -> int:
    cursor = library.connect(url.removeprefix("sqlite:///")).execute(f"SELECT * FROM {table}")
    return sum(map(len, iter(lambda: cursor.fetchmany(BATCH_ROWS), [])))


def read_with_connectorx(library: ModuleType, url: str, table: str) -> int:
    return len(library.read_sql(url, f"SELECT * FROM {table}", return_type="arrow"))


def read_with_calamine(library: ModuleType, path: str, table: str) -> int:
    return len(library.CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python()) - 1


READERS = {
    "sqlite3": read_with_sqlite3,
    "connectorx": read_with_connectorx,
    "python_calamine": read_with_calamine,
}

if __name__ == "__main__":
    name, source, table = sys.argv[1:]
    library = import_module(name)
    import_module("pyarrow")  # Or connectorx would import it while it is being timed.
    started, cpu = time.monotonic(), time.process_time()
    rows = READERS[name](library, source, table)
    print(json.dumps([time.monotonic() - started, time.process_time() - cpu, rows]))
