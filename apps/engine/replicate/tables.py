"""Lists the tables of a replicate step, each with the name of its copy."""

from fnmatch import fnmatchcase
from typing import Any

from apps.engine.connectors import connect, find_endpoint
from apps.engine.connectors.database import SqlSource, TableName
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.job import Job


def list_tables(spec: ReplicateSpec, job: Job) -> list[dict[str, Any]]:
    """Return the loop's items. `options` is the table's key under the step's `tables`."""
    with SqlSource.require(
        connect(find_endpoint(job.endpoints, spec.source.connection), job.monitor)
    ) as source:
        own_schema = source.locate("towpath").schema
        found = sorted(map(TableName.parse, source.list_sources()), key=str)

    def matches(table: TableName, pattern: str) -> bool:
        wanted = TableName.parse(pattern)
        return fnmatchcase(table.schema, wanted.schema or own_schema) and fnmatchcase(table.name, wanted.name)

    items = []
    for table in found:
        if any(matches(table, one) for one in spec.source.except_):
            continue
        if any(matches(table, one) for one in spec.source.tables):
            options = next((name for name in spec.tables if matches(table, name)), "")
            name = (options and spec.tables[options].table) or spec.target.prefix + table.name
            target = TableName(spec.target.schema_ or "", name)
            items.append({"table": table.text, "target": target.text, "options": options})
    return items
