"""One load with dlt, run by the Python of dlt's own environment. It prints its seconds and peak memory.

It is tuned as dlt's manual advises: Arrow batches with stated types, so that nothing is normalised row by
row; connectorx to read a table; parquet files, which ADBC copies into PostgreSQL; and several files, so that
they load side by side.
"""

import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import dlt
import pyarrow as pa
from dlt.sources.sql_database import sql_table
from pyarrow import csv

BATCH_ROWS = 100_000
TYPES = {
    "id": pa.int64(),
    "shop": pa.int64(),
    **dict.fromkeys(("name", "digest", "tag"), pa.string()),
    "price": pa.decimal128(12, 2),
    "weight": pa.float64(),
    "paid": pa.bool_(),
    "day": pa.date32(),
    "seen": pa.timestamp("us"),
}


def read_csv(path: str) -> Iterator[pa.RecordBatch]:
    yield from csv.open_csv(
        path,
        csv.ReadOptions(block_size=100 * BATCH_ROWS),
        csv.ParseOptions(newlines_in_values=True),
        csv.ConvertOptions(
            column_types=TYPES, true_values=["t"], false_values=["f"], strings_can_be_null=True
        ),
    )


def load(source: str, source_table: str, target: str, table: str, mode: str, folder: str) -> float:
    if target.startswith("sqlite"):
        destination, dataset = dlt.destinations.sqlalchemy(target), "main"
    else:
        destination, dataset = dlt.destinations.postgres(target), "public"
    pipeline = dlt.pipeline("bench", pipelines_dir=folder, destination=destination, dataset_name=dataset)
    # As on Towpath's worker, a small load comes first, and pays for the imports and for dlt's own tables.
    pipeline.run(pa.table({"id": [1]}), table_name="dlt_warm", loader_file_format="parquet")
    started = time.monotonic()
    if source.endswith(".csv"):
        rows = dlt.resource(read_csv(source), name=table)
    else:
        streaming = {"conn": source, "return_type": "arrow_stream"}
        rows = sql_table(
            source.replace("postgresql:", "postgresql+psycopg2:"),
            source_table,
            backend="connectorx",
            backend_kwargs=streaming,
            chunk_size=BATCH_ROWS,
        )
    # connectorx may end with an empty batch, and dlt cannot load the empty file that it would make of it.
    rows.add_filter(lambda batch: len(batch) > 0)
    rows.apply_hints(table_name=table, columns={"seen": {"data_type": "timestamp", "timezone": False}})
    if mode == "merge":
        rows.apply_hints(primary_key="id", write_disposition={"disposition": "merge", "strategy": "upsert"})
    pipeline.run(rows, loader_file_format="parquet")
    return time.monotonic() - started


if __name__ == "__main__":
    os.environ["DATA_WRITER__FILE_MAX_ITEMS"] = str(BATCH_ROWS)
    source, source_table, target, table, mode = sys.argv[1:]
    if target.startswith("sqlite"):
        os.environ["LOAD__WORKERS"] = "1"  # A SQLite file has one writer.
    with tempfile.TemporaryDirectory(prefix="towpath-dlt-") as folder:
        seconds = load(source, source_table, target, table, mode, folder)
    peak_kb = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(json.dumps([seconds, int(peak_kb) / 1024]))
