"""Decides which tables of a step need a node of their own, before the log is applied to the others."""

from collections.abc import Mapping, Sequence
from typing import Any

from apps.engine.cdc import open_log
from apps.engine.cdc.positions import Positions, choose_options, hash_address, name_source, register
from apps.engine.connectors import connect_database, find_endpoint
from apps.engine.connectors.sql.embedded import EmbeddedDatabase
from apps.engine.connectors.tables import TableName
from apps.engine.definition.replicate import LOG, ReplicateSpec
from apps.engine.job import Job

Item = dict[str, Any]


def plan_items(spec: ReplicateSpec, items: Sequence[Item], job: Job) -> list[Item]:
    """Return the loop's items: the tables that load alone, and then the log with its `tables`.

    A table that is yet to join the log is in both. Its first load stores the item's `log`.
    """
    logged = [item for item in items if follows_log(spec, item)]
    gone = [item for item in items if item.get("gone") and _asks_for_log(spec, item)]
    with connect_database(find_endpoint(job.endpoints, spec.source.connection), job.monitor) as source:
        # The target is closed first, since making a slot may take long, and a DuckDB file would stay locked.
        with connect_database(find_endpoint(job.endpoints, spec.target.connection), job.monitor) as target:
            target.set_read_only()
            is_empty = isinstance(target, EmbeddedDatabase) and not target.path.exists()
            positions = None if is_empty else Positions(spec, [*logged, *gone], job, target)
            tables, seq = (positions.tables, positions.seq) if positions else ([], 0)
            options = choose_options(spec, job, source, target)
        register(options, job, source)
        settled = {
            one.item["table"] for one in tables if (one.is_gone if one.item.get("gone") else one.state)
        }
        joining = {}
        if new := {name_source(item): item["table"] for item in logged if item["table"] not in settled}:
            log = open_log(source, options)
            position = log.prepare([name_source(item) for item in logged], list(new))
            start = {"address": hash_address(spec, job), "position": position, "step_seq": seq}
            found = log.open_snapshot(list(new))
            joining = {
                table: start | {"shape": found[one].shape} for one, table in new.items() if one in found
            }
    alone = [
        item | {"log": joining[item["table"]]} if item["table"] in joining else item
        for item in items
        if item["table"] not in settled
    ]
    return [*alone, {"table": LOG, "tables": logged}]


def follows_log(spec: ReplicateSpec, item: Mapping[str, Any]) -> bool:
    """Return whether a listed table is one of those to which the log is applied."""
    return not (item.get("gone") or item.get("refusal")) and _asks_for_log(spec, item)


def _asks_for_log(spec: ReplicateSpec, item: Mapping[str, Any]) -> bool:
    keys = spec.find_options(item.get("schema", ""), TableName.parse(item["table"]).name)
    own = spec.tables[keys[0]] if keys else spec
    return (own if "changes" in own.model_fields_set else spec).changes == "log"
