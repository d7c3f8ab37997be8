"""Finds the steps that load or read a column of a table, from the definitions of a tenant's workflows."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from django.db.models import F

from apps.engine.columns import fold_name
from apps.engine.definition.check import CheckSpec
from apps.engine.definition.copy import DELETED_AT, CopySpec
from apps.engine.definition.placeholders import PLACEHOLDER
from apps.engine.definition.sql import SqlSpec
from apps.engine.definition.step import Step
from apps.workflows.after.tables import TableIndex
from apps.workflows.models import TableUse, Workflow
from apps.workflows.replicas import list_copies
from apps.workflows.target_names import expand_name, strip_schema
from apps.workflows.validity import get_valid_definition

_ALL_COLUMNS = re.compile(r"(?:\bselect|\bdistinct|[,.])\s*\*|\binsert\s+into\s+\S+\s+(?:values|select)\b")


@dataclass(frozen=True)
class ColumnUse:
    workflow: Workflow
    step: str
    role: str  # completes "The step ..."
    # Set if the step loads the column only while its source has one of this name. Only the ledger knows.
    copied_from: str = ""


@dataclass(frozen=True)
class _Read:
    texts: list[str]  # the names and expressions that need columns
    takes_all: bool = False
    excluded: tuple[str, ...] = ()


class ColumnUses:
    def __init__(self, tenant_id: int, connection: str, table: str, column: str) -> None:
        self.index = TableIndex(tenant_id)
        self.keys = self.index.find_keys(connection, table)
        self.table, self.bare_name, self.column = table, strip_schema(table), column

    def find_all(self) -> list[ColumnUse]:
        """Return the uses in the tenant's live workflows. A step may have several."""
        live = Workflow.objects.filter(tenant=self.index.tenant_id, archived_at=None)
        return list(
            dict.fromkeys(use for one in live.select_related("version") for use in self._find_in(one))
        )

    def is_shared(self) -> bool:
        """Return whether a live workflow of another tenant writes the table."""
        uses = TableUse.objects.filter(
            identity__in=[key for key in self.keys if isinstance(key, str)],
            is_read=False,
            version=F("workflow__version"),
            workflow__archived_at=None,
        )
        return uses.exclude(workflow__tenant=self.index.tenant_id).exists()

    def _find_in(self, workflow: Workflow) -> Iterator[ColumnUse]:
        # Parsing thousands of definitions takes seconds, and most cannot mean the table.
        text = workflow.version.source.casefold() if workflow.version else ""
        is_plain = re.fullmatch(r"[a-z0-9_]+", self.bare_name)  # so YAML has no other way to write it
        if is_plain and not any(sign in text for sign in (self.bare_name, "{{", "replicate")):
            return
        if not (definition := get_valid_definition(workflow)):
            return
        renamed = {own.table for spec in definition.replicates.values() for own in spec.tables.values()}

        def may_concern(connection: str, target: str) -> bool:
            return self.bare_name in target.casefold() or any(one and one in target for one in renamed)

        is_ours = partial(self._is_table, workflow)
        for step, copy in list_copies(workflow, is_wanted=may_concern):
            if is_ours(copy.target.connection, copy.target.table, is_read=False):
                role, source = _explain_load(copy, self.column)
                if role:
                    yield ColumnUse(workflow, step, role, source)
            for table, named in _list_read(copy):
                if is_ours(copy.source.connection, table, is_read=True) and self._is_among(named):
                    yield ColumnUse(workflow, step, "reads it")
        for name, spec in definition.steps_by_id.items():
            for connection, sql, passes_on in _list_sql(spec):
                if _names(sql, self.bare_name) and is_ours(connection, self.table, is_read=True):
                    if _names(sql, self.column):
                        yield ColumnUse(workflow, name, "names it in its SQL")
                    elif passes_on and _ALL_COLUMNS.search(sql.casefold()):
                        yield ColumnUse(workflow, name, "has SQL that may take all of the table's columns")

    def _is_table(self, workflow: Workflow, connection: str, table: str | None, *, is_read: bool) -> bool:
        names = expand_name(workflow, connection, table, is_read=is_read) if table else []
        return any(self.keys & self.index.find_keys(connection, name) for name in names)

    def _is_among(self, read: _Read) -> bool:
        is_named = any(_names(text, self.column) for text in read.texts)
        return is_named or (read.takes_all and not _holds(read.excluded, self.column))


def _explain_load(copy: CopySpec, column: str) -> tuple[str, str]:
    """Return the `role` and `copied_from` of a column of the copy's target. Both are empty if it has none."""
    if _holds((*copy.target.key, *copy.target.scope), column):
        return "finds its rows by it", ""
    marks = [DELETED_AT] if copy.deletes == "mark" else []
    if _holds((*copy.constants, *copy.compute, *copy.stamps, *marks), column):
        return "fills it", ""
    source = next((old for old, new in copy.rename.items() if _holds([new], column)), "")
    if not source and _holds(copy.rename, column):
        return "", ""
    source = source or column
    if _holds(copy.exclude, source) or not (_takes_all(copy) or _holds(copy.columns, source)):
        return "", ""
    is_cursor = _holds(_list_cursors(copy), source)
    return "loads it, and follows it as its cursor" if is_cursor else "loads it", source


def _list_read(copy: CopySpec) -> Iterator[tuple[str | None, _Read]]:
    """Yield each table that a copy reads, with what it takes from it."""
    texts = [*copy.columns, *copy.rename, *copy.cast, *copy.mask, *copy.compute.values(), copy.where or ""]
    yield copy.source.table, _Read([*texts, *_list_cursors(copy)], _takes_all(copy), copy.exclude)
    if copy.incremental and (runs := copy.incremental.runs):
        yield runs.table, _Read([runs.column])
    if copy.incremental and (deletions := copy.incremental.deletions):
        key = [deletions.key] if isinstance(deletions.key, str) else deletions.key or copy.target.key
        yield deletions.table, _Read([deletions.column, *key], takes_all=not key)


def _list_sql(step: Step) -> Iterator[tuple[str, str, bool]]:
    """Yield the connection of each piece of a step's SQL, its text, and whether its rows go anywhere."""
    if (loop := step.for_each) and loop.connection and loop.query:
        yield loop.connection, loop.query, True
    match spec := step.action:
        case SqlSpec():
            yield spec.connection, spec.run, True
        case CheckSpec():
            yield spec.connection, spec.query, False
        case CopySpec():
            feeds = (spec.incremental.runs, spec.incremental.deletions) if spec.incremental else ()
            for part in (spec.source, *feeds):
                if part and part.query:
                    yield spec.source.connection, part.query, True


def _takes_all(copy: CopySpec) -> bool:
    return not copy.columns or any(map(PLACEHOLDER.search, copy.columns))


def _list_cursors(copy: CopySpec) -> list[str]:
    if copy.replica:
        return list(copy.replica.cursor)
    return [copy.incremental.column] if copy.incremental and copy.incremental.column else []


def _holds(names: Iterable[str], name: str) -> bool:
    return fold_name(name) in map(fold_name, names)


def _names(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<![\w:]){re.escape(name.strip().casefold())}(?!\w)", text.casefold()))
