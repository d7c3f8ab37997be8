"""Lists the tables of a replicate step, each with the name of its copy."""

import json
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any
from uuid import uuid4

from apps.engine.columns import fold_name
from apps.engine.connectors import connect, connect_database, find_endpoint
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import Database, SqlSource
from apps.engine.connectors.sql.embedded import EmbeddedDatabase
from apps.engine.connectors.tables import TableName
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.replicate.catalog import TOWPATH_TABLE, Catalog, SourceTable
from apps.engine.replicate.presence import VIEW_NOTE
from apps.engine.replicate.selection import Chosen, TableSelector

POSTGRESQL_NAME_BYTES = 63
MYSQL_NAME_LENGTH = 64
NAMES_IN_MESSAGE = 10


def list_tables(
    spec: ReplicateSpec, job: Job, others: Mapping[str, ReplicateSpec] | None = None
) -> list[dict[str, Any]]:
    """Return the loop's items. `others` are the workflow's other replicate steps, by id.

    An item has the source's `table` and `schema`, and the copy's name as `target`. It may also have:
    new, gone   the table has appeared since the first load, or the source has lost it
    is_parent   tables that inherit from it have items of their own
    is_view     no wildcard would take it
    refusal     why it must fail
    """
    with ExitStack() as stack:
        source = stack.enter_context(
            connect(find_endpoint(job.endpoints, spec.source.connection), job.monitor)
        )
        target = stack.enter_context(
            connect_database(find_endpoint(job.endpoints, spec.target.connection), job.monitor)
        )
        source.set_read_only()
        target.set_read_only()
        return _Listing(spec, job, source, target).list_items(others or {})


class _Listing:
    def __init__(self, spec: ReplicateSpec, job: Job, source: Connector, target: Database) -> None:
        self.spec, self.job, self.source, self.target = spec, job, source, target
        self.catalog = Catalog(source)
        self.selector = TableSelector(spec, self.catalog)
        # A file that the first load will create cannot be opened for reading.
        self.has_target = not isinstance(target, EmbeddedDatabase) or target.path.exists()

    def list_items(self, others: Mapping[str, ReplicateSpec]) -> list[dict[str, Any]]:
        selector, chosen = self.selector, self.selector.choose()
        copies = {table: selector.name_copy(table) for table in chosen.tables}
        loaded = self._read_loaded()
        gone = self._find_gone(loaded, copies)
        if not (copies or gone):
            raise self._refuse_no_tables(chosen)
        known = {table.folded for table in loaded}
        new = [table for table in chosen.tables if table.folded not in known]
        refusals = self._find_clashes(copies, loaded, others) | selector.check_options(chosen, loaded)
        self._check_own_copies(copies)
        self._report(chosen, is_first=not loaded)

        # A missing table that was never loaded fails alone.
        lost = {table.folded for table in gone}
        missing = {table: selector.name_copy(table) for table in chosen.missing if table.folded not in lost}
        refusals |= {table: self._explain_missing(table, chosen) for table in missing}
        parents, added = {one for table in chosen.tables for one in table.parents}, set(new if loaded else ())
        items = []
        for table, copy in (copies | missing | gone).items():
            flags = {
                "new": table in added,
                "gone": table in gone,
                "is_parent": (table.schema, table.name) in parents,
                "is_view": table.sort != "table",
                "refusal": refusals.get(table) or self._explain_long_name(table, copy),
            }
            item = {"table": self.catalog.format_name(table), "schema": table.schema, "target": copy.text}
            items.append(item | {flag: value for flag, value in flags.items() if value})
        return items

    def _refuse_no_tables(self, chosen: Chosen) -> StepError:
        """Refuse a step that finds no table at all, which is most likely a wrong name or database."""
        own, advice = self.catalog.own_schema, "Check the names, and the user's privileges."
        if chosen.excepted:
            advice = "`except` leaves out all that do."
        elif chosen.views:
            advice = f"A wildcard takes no view, so name each one, such as {chosen.views[0].name}."
        elif own and self.catalog.system != "sqlite":
            advice += f" A name without a schema is looked for in {own}."
        names = _abridge(list(self.spec.source.tables))
        return StepError(
            "no_tables", f"No table in connection {self.source.endpoint.name} matches {names}. {advice}"
        )

    def _report(self, chosen: Chosen, *, is_first: bool) -> None:
        monitor, connection = self.job.monitor, self.source.endpoint.name
        monitor.log(f"Tables to replicate from {connection}: {len(chosen.tables):,}.")
        if chosen.unmatched:
            monitor.warn(f"No table in connection {connection} matches {_abridge(chosen.unmatched)}.")
        if chosen.views:
            views = _abridge(sorted(map(self.catalog.format_name, chosen.views)))
            monitor.log(f"Left out, since a view, or a foreign or virtual table, must be named: {views}.")
        for schema in sorted({table.schema for table in chosen.tables}):
            if self.selector.has_wildcard(schema) and self.catalog.hides_tables(schema):
                (monitor.warn if is_first else monitor.log)(
                    f"Connection {connection} sees only some tables of {schema}, so a wildcard may miss "
                    f"others. Grant its user SELECT on {schema}.*, or name each table."
                )

    def _read_loaded(self) -> dict[SourceTable, list[str]]:
        """Return the source tables that this step has loaded, each with its streams in the ledger."""
        if not (self.job.stream and self.has_target):
            return {}
        loop, loaded = self.job.stream, dict[SourceTable, list[str]]()
        prefix = f"{loop[:-1]}, " if loop.endswith("]") else f"{loop}["
        for stream in self.target.open_ledger().list_streams(prefix):
            # A stream is named: the prefix, the table as JSON, `] > `, and the target.
            with suppress(ValueError, StepError):
                text, end = json.JSONDecoder().raw_decode(stream, len(prefix))
                if isinstance(text, str) and stream.startswith("] > ", end):
                    name = TableName.parse(text)
                    table = SourceTable(name.schema or self.catalog.own_schema, name.name)
                    loaded.setdefault(table, []).append(stream)
        return loaded

    def _find_gone(
        self, loaded: Mapping[SourceTable, list[str]], copies: Mapping[SourceTable, TableName]
    ) -> dict[SourceTable, TableName]:
        """Return the loaded tables that the definition still asks for and the source has lost."""
        present = {(table.schema, table.name) for table in copies}
        taken, gone = {self._place(copy).folded for copy in copies.values()}, {}
        for table, streams in loaded.items():
            if (table.schema, table.name) in present or not self.selector.would_take(table):
                continue
            copy = self.selector.name_copy(table)
            if self._place(copy).folded in taken or self._explain_long_name(table, copy):
                continue  # Another table has taken over the copy.
            held = self.target.locate(copy.text)
            stream = next((one for one in streams if one.endswith(f"] > {held}")), None)
            latest = self.target.open_ledger().read_latest(stream) if stream else None
            notes = latest.summary | (latest.state or {}) if latest else {}
            if notes.get(VIEW_NOTE) and not self.selector.is_named(table):
                continue  # The step had named this view, and has only a wildcard for it now.
            # A reset, or dropping the copy, ends the reports.
            if latest and latest.state and self.target.has_table(held):
                gone[table] = copy
        return gone

    def _explain_missing(self, table: SourceTable, chosen: Chosen) -> str:
        name = self.catalog.format_name
        alike = (
            one for one in chosen.seen if one.name.lower() == table.name.lower() and one.sort != "system"
        )
        advice = f"Did you mean {name(other)}?" if (other := next(alike, None)) else "Check its name."
        return f"There is no table {name(table)} in connection {self.source.endpoint.name}. {advice}"

    def _explain_long_name(self, table: SourceTable, copy: TableName) -> str:
        if self.target.system == "postgresql" and len(copy.name.encode()) > POSTGRESQL_NAME_BYTES:
            limit = f"PostgreSQL's {POSTGRESQL_NAME_BYTES} bytes"
        elif self.target.system == "mysql" and len(copy.name) > MYSQL_NAME_LENGTH:
            limit = f"MySQL's {MYSQL_NAME_LENGTH} characters"
        else:
            return ""
        return f"The name {copy.name} is longer than {limit}. {self._advise_rename(table)}."

    def _advise_rename(self, table: SourceTable) -> str:
        return (
            f"Give the copy another name with `tables: {{{self.catalog.format_name(table)}: {{table: ...}}}}`"
        )

    @cached_property
    def _target_schema(self) -> str:
        return Catalog(self.target).own_schema

    def _place(self, copy: TableName) -> SourceTable:
        """Return a copy as the target's catalog would list it."""
        return SourceTable(copy.schema or self._target_schema, copy.name)

    def _find_clashes(
        self,
        copies: Mapping[SourceTable, TableName],
        loaded: Collection[SourceTable],
        others: Mapping[str, ReplicateSpec],
    ) -> dict[SourceTable, str]:
        """Return a refusal for each table whose copy has another's name, unless only it has been loaded.

        Letter case is ignored, as when a load finds its table.
        """
        schemas = {self._place(copy).schema.lower() for copy in copies.values()}
        owners = {
            name: f"{table} of the step `{step}`"
            for step, other in others.items()
            for name, table in self._list_copies_of(other, schemas).items()
        }
        sharers: dict[tuple[str, str], list[SourceTable]] = {}
        for table, copy in copies.items():
            sharers.setdefault(self._place(copy).folded, []).append(table)
        name, refusals = self.catalog.format_name, {}
        for place, tables in sharers.items():
            earlier = [table for table in tables if SourceTable(table.schema, table.name) in loaded]
            for table in tables:
                rivals = (name(other) for other in tables if other != table and earlier != [table])
                if TOWPATH_TABLE.fullmatch(copies[table].name):
                    message = (
                        f"The copy of {name(table)} would be {copies[table]}, which is Towpath's own table."
                    )
                    refusals[table] = f"{message} {self._advise_rename(table)}."
                elif rival := owners.get(place) or next(rivals, None):
                    refusals[table] = (
                        f"Both {rival} and {name(table)} would be copied to {copies[table]}. "
                        f"{self._advise_rename(table)}, leave one out with `except`, or give each a step "
                        "with its own `schema` or `prefix`."
                    )
        return refusals

    def _list_copies_of(self, other: ReplicateSpec, schemas: set[str]) -> dict[tuple[str, str], str]:
        """Return another step's tables by their copies' names, if it may write this step's rows."""
        ours = {fold_name(column): value for column, value in self.spec.target.scope.items()}
        if any(ours.get(fold_name(column), value) != value for column, value in other.target.scope.items()):
            return {}
        endpoints, monitor = self.job.endpoints, self.job.monitor
        # If the other step cannot be listed, it fails by itself, and checks this one once it can be.
        with suppress(StepError):
            with connect(find_endpoint(endpoints, other.target.connection), monitor) as target:
                if other.target.connection != self.spec.target.connection and not _is_same_database(
                    target, self.target
                ):
                    return {}
                own_schema = other.target.schema_ or Catalog(target).own_schema
            if own_schema.lower() not in schemas and not any(one.table for one in other.tables.values()):
                return {}
            with connect(find_endpoint(endpoints, other.source.connection), monitor) as source:
                source.set_read_only()
                selector = TableSelector(other, Catalog(source))
                copies = {table: selector.name_copy(table) for table in selector.choose().tables}
            return {
                SourceTable(copy.schema or own_schema, copy.name).folded: selector.catalog.format_name(table)
                for table, copy in copies.items()
            }
        return {}

    def _check_own_copies(self, copies: Mapping[SourceTable, TableName]) -> None:
        """Refuse a copy that the step would also read."""
        sources = {table.folded for table in copies}
        for table, copy in copies.items():
            held = self._place(copy)
            if not self.selector.would_take(held):
                continue
            if not _is_same_database(self.source, self.target):
                return
            label, name = self.catalog.format_name(table), self.catalog.format_name(held)
            start = "The source and the target are one database, and"
            if held.folded == table.folded or (held.folded in sources and not self.spec.target.prefix):
                message = f"{start} the copy of {label} would overwrite the source table {name}."
                raise StepError("overwrites_source", f"{message} Give `to` another `schema` or a `prefix`.")
            prefix = self.spec.target.prefix
            own = f"{prefix}*" if prefix and copy.name.startswith(prefix) else name
            raise StepError(
                "replicates_copies",
                f"{start} the step would replicate {name}, its own copy of {label}. "
                f'Add `except: ["{own}"]` to `from`, or give `to` a `schema` that `tables` does not match.',
            )


def _is_same_database(one: Connector, other: Database) -> bool:
    """Return whether a table's qualified name means the same table in both connections."""
    if isinstance(other, EmbeddedDatabase):
        return isinstance(one, EmbeddedDatabase) and one.path == other.path
    if not isinstance(one, SqlSource):
        ours, theirs = one.endpoint, other.endpoint
        is_same_server = (ours.host, ours.port, ours.via) == (
            theirs.host,
            theirs.port or theirs.kind.port,
            theirs.via,
        )
        return is_same_server and (other.system == "mysql" or ours.database == theirs.database)
    if one.system != other.system or one.identify_server() != other.identify_server():
        return False
    if one.system == "mysql" and one.endpoint.via != other.endpoint.via:
        # Two networks' servers may have one name or id. Only one server has the same named locks.
        name = f"towpath {uuid4()}"
        one.query("SELECT GET_LOCK(:name, 0)", name=name)
        return bool(other.query("SELECT IS_USED_LOCK(:name)", name=name)[0][0])
    if one.system != "postgresql":
        return True
    # A server that was restored from another's backup has its id. Only a standby also follows its changes.
    sql = "SELECT pg_is_in_recovery(), extract(epoch FROM pg_postmaster_start_time())"
    [(is_standby, started)] = one.query(sql)
    return bool(is_standby or started == other.query(sql)[0][1])


def _abridge(names: list[str]) -> str:
    more = len(names) - NAMES_IN_MESSAGE
    return ", ".join(names[:NAMES_IN_MESSAGE]) + (f" and {more:,} more" if more > 0 else "")
