"""Lists a loop's items: the rows of a query, or the files that match a wildcard."""

import json
from typing import Any

from apps.engine.connectors import connect_queried, connect_store
from apps.engine.connectors.database import SqlSource
from apps.engine.definition.copy import SourceSpec
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.limits import make_storable
from apps.engine.outputs import to_value

MAX_BYTES = 20 * 1024 * 1024


def list_query(endpoint: Endpoint, query: str, job: Job, limit: int) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    size = 0
    with connect_queried(endpoint, job.monitor) as database:
        if isinstance(database, SqlSource):
            # One row past the limit is enough to refuse, however many there are.
            query = f"SELECT * FROM ({database.parse_query(query).text}) AS items LIMIT {limit + 1}"
        reader = database.read(SourceSpec(connection=endpoint.name, query=query), job.parameters)
        if len(set(reader.names)) < len(reader.names):
            raise StepError("repeated_column", "Two columns of the loop's query have one name. Rename one.")
        kinds = {column.name: column.kind for column in reader.select(dict.fromkeys(reader.names))}
        for batch in reader.batches():
            rows = batch.data.to_pylist()
            if batch.rejects or any("\0" in text for row in rows for text in row.values() if text):
                raise StepError("bad_item", "The loop's query returns bytes among its text. Leave them out.")
            added = [{name: to_value(text, kinds[name]) for name, text in row.items()} for row in rows]
            items += added
            size += len(json.dumps(added, ensure_ascii=False).encode())
            _check_size("The loop's query", len(items), size, limit)
    return items


def list_files(endpoint: Endpoint, pattern: str, job: Job, limit: int) -> list[str]:
    with connect_store(endpoint, job.monitor) as store:
        names = [file.path for file in store.list_files(pattern, missing_ok=True)]
    for name in names:
        # Such a name cannot be passed on exactly, and what is left of it may match another file.
        if (shown := make_storable(name)) != name:
            message = f"The name of {shown} in connection {endpoint.name} is not UTF-8. Rename the file."
            raise StepError("bad_path", message)
    _check_size(pattern, len(names), sum(map(len, names)), limit)
    return names


def _check_size(origin: str, count: int, size: int, limit: int) -> None:
    if count > limit:
        raise StepError("too_many_items", f"{origin} gives over {limit:,} items, a loop's limit. Narrow it.")
    if size > MAX_BYTES:
        message = f"{origin} gives over {MAX_BYTES // 2**20} MB of items. Loop over keys, not whole rows."
        raise StepError("too_many_items", message)
