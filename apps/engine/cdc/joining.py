"""Decides which tables of a step need a node of their own, before the log is applied to the others."""

from collections.abc import Sequence
from typing import Any

from apps.engine.cdc import open_log
from apps.engine.cdc.positions import Positions, choose_options
from apps.engine.connectors import connect_database, find_endpoint
from apps.engine.definition.replicate import LOG, ReplicateSpec
from apps.engine.job import Job

Item = dict[str, Any]


def plan_items(spec: ReplicateSpec, items: Sequence[Item], job: Job) -> list[Item]:
    """Return the loop's items: the tables that load alone, and then the log with its `tables`.

    A table that is yet to join the log is in both. Its first load stores the item's `log`.
    """
    logged = [item for item in items if _follows_log(spec, item)]
    with (
        connect_database(find_endpoint(job.endpoints, spec.source.connection), job.monitor) as source,
        connect_database(find_endpoint(job.endpoints, spec.target.connection), job.monitor) as target,
    ):
        tables, joining = Positions(spec, logged, job, target).tables, {}
        options = choose_options(spec, job, source, target)
        job.register_log(options)
        if new := [table for table in tables if not table.state]:
            log = open_log(source, options)
            start = log.prepare([table.source for table in tables])
            found = log.open_snapshot([table.source for table in new])
            joining = {
                table.item["table"]: table.make_state(found[table.source], job, start)
                for table in new
                if table.source in found
            }
    followed = {item["table"] for item in logged} - joining.keys()
    alone = [
        item | {"log": joining[item["table"]]} if item["table"] in joining else item
        for item in items
        if item["table"] not in followed
    ]
    return [*alone, {"table": LOG, "tables": logged}]


def _follows_log(spec: ReplicateSpec, item: Item) -> bool:
    replica = spec.make_copy(item).replica
    return bool(replica and replica.follows_log and not (replica.is_gone or item.get("refusal")))
