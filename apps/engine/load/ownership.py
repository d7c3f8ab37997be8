"""Keeps a load from deleting or overwriting the rows that other tenants have loaded into the same table.

Rows carry no tenant. So the ledger lists the tenants that have loaded a table, each with its marks: the
values of its `constants` and `scope`. A value that only one tenant uses identifies that tenant's rows. Where
there is no such value, the ledger records each tenant's keys.
"""

import re
import time
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from apps.engine.connectors.database import Database
from apps.engine.connectors.sql.temp_tables import TempTable
from apps.engine.connectors.tables import ALL_ROWS, Condition, TableInfo
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.load.history import TargetHistory
from apps.engine.load.key_owners import KeyOwners
from apps.engine.load.scope import find_column, match_any, match_scope, read_value

# A column in which one tenant has used more values, such as a date, identifies no tenant's rows.
MAX_VALUES = 100
DATE = re.compile(r"\d{4}-\d\d-\d\d")
# By column, the values that a tenant has used, or None for too many.
Marks = dict[str, list[str] | None]


class Owners:
    """The tenants that may have rows in a table or a file."""

    def __init__(self, history: TargetHistory, job: Job) -> None:
        self.history, self.tenant = history, job.stream.partition("/")[0]
        self.slug = self.tenant.partition("~")[0]  # A tenant that reuses a deleted one's slug has a suffix.
        self.listed: dict[str, Marks] = history.state.setdefault("tenants", {})
        # The portal also knows of loads that went through another ledger, or came before this list.
        for tenant, loaded_at in job.find_loaders(self.listed.keys()).items():
            if loaded_at.timestamp() > history.state.get("cleared_at", 0):
                self.listed[tenant] = {}

    @property
    def others(self) -> list[Marks]:
        return [marks for tenant, marks in self.listed.items() if tenant != self.tenant]

    def clear(self) -> None:
        """Note that none of the other tenants' rows is left."""
        if self.others:
            self.history.state["cleared_at"] = time.time()
            self.history.state.pop("keys", None)
            for tenant in self.listed.keys() - {self.tenant}:
                del self.listed[tenant]

    def extend_marks(self, fixed: Mapping[str, str]) -> Marks:
        """Return this tenant's marks as they will be once it has loaded rows with these values."""
        marks = dict(self.listed.get(self.tenant, {}))
        for column, value in fixed.items():
            if (used := marks.get(column, [])) is not None and value not in used:
                marks[column] = [*used, value] if len(used) < MAX_VALUES else None
        return marks

    def note_load(self, fixed: Mapping[str, str], *, has_recorded_keys: bool) -> None:
        self.listed[self.tenant] = self.extend_marks(fixed)
        if not has_recorded_keys and (keys := self.history.state.get("keys")):
            keys["complete"].pop(self.tenant, None)


class OwnershipGuard:
    """Checks one load into one table. If no other tenant has loaded the table, it sends no statement."""

    def __init__(
        self,
        database: Database,
        table: TableInfo,
        owners: Owners,
        constants: Mapping[str, object],
        scope: Mapping[str, str],
        key: Sequence[str] = (),
    ) -> None:
        """`scope` comes from `read_scope`. `key` is the merge key, if any."""
        self.database, self.table, self.owners, self.scope, self.key = database, table, owners, scope, key
        self.fixed = {
            column.name: held
            for name, value in constants.items()
            if isinstance(value, str)
            and (column := find_column(table, name))
            and (held := read_value(column, value)) is not None
        } | dict(scope)
        self.ours = owners.extend_marks(self.fixed)

    @cached_property
    def is_shared(self) -> bool:
        """Whether other tenants have rows here. An append never asks, so it needs no right to read."""
        if self.owners.others and not self.database.has_rows(self.table.name):
            self.owners.clear()
        return bool(self.owners.others)

    def check_emptying(self) -> None:
        """Refuse to delete all rows of the scope if some may be another tenant's."""
        if not self.is_shared:
            return
        theirs = self._match_unmarked() if all(map(self._list_exclusive, self.owners.others)) else ALL_ROWS
        if theirs and self.database.has_rows(self.table.name, match_scope(self.scope) & theirs):
            raise self.refuse("delete")
        if not self.scope:
            self.owners.clear()

    def match_other_tenants(self, written: Collection[str]) -> Condition | None:
        """Return a condition for the rows that a merge of these columns must not change, if any."""
        if not self.is_shared:
            return None
        indistinct = [marks for marks in self.owners.others if not self._list_distinguishing(marks)]
        if indistinct and self.owners.tenant not in self.owners.listed:
            return ALL_ROWS
        theirs = self._match_unmarked()
        unwritten = {column.name for column in self.table.columns} - set(written)
        for column in sorted(unwritten):
            if used := sorted({value for marks in indistinct for value in marks.get(column) or ()}):
                marked = match_any({column: used}, f"theirs{len(theirs.values) if theirs else 0}_")
                theirs = theirs | marked if theirs else marked
        return theirs

    def check_keys(self, temp_table: TempTable, rows: int, changed: str, verb: str, *, inserts: bool) -> None:
        """Refuse if another tenant owns a row that matches a staged key and the condition `changed`."""
        if rows and self._keys and not self._keys.claim_keys(temp_table, rows, changed, inserts=inserts):
            raise self.refuse(verb)

    @property
    def records_keys(self) -> bool:
        """Whether new rows must be staged, so that `check_keys` can record their keys."""
        return self._keys is not None

    def note_load(self) -> None:
        self.owners.note_load(self.fixed, has_recorded_keys=self.records_keys)

    @cached_property
    def _keys(self) -> KeyOwners | None:
        """The record of keys, if this is a merge and no column separates this tenant's rows from others'."""
        owners = self.owners
        if not self.key or not self.is_shared or all(map(self._list_tenant_columns, owners.others)):
            return None
        is_new_tenant = owners.tenant not in owners.listed
        return KeyOwners(owners.history, owners.tenant, self.key, is_new_tenant=is_new_tenant)

    def refuse(self, verb: str) -> StepError:
        distinguishing = sorted(
            {column for marks in self.owners.others for column in self._list_tenant_columns(marks)}
        )
        column = next(iter(distinguishing), "customer")
        how = "in the place of the constant" if distinguishing else "in every tenant's copy"
        message = (
            f"This would {verb} rows that another tenant has loaded into {self.table.name}, so nothing was "
            f"changed. To share the table, add `scope: {{{column}: $(tenant)}}` to `to`, {how}."
        )
        if not find_column(self.table, column):
            message += f" The table needs the column {column}, filled in its rows."
        if self.table.key and column not in self.table.key:
            message += f" Add {column} to its primary key too, or drop the table and Reset its workflows."
        return StepError("shared_table", message)

    def _list_distinguishing(self, theirs: Marks) -> list[str]:
        """Return the best-ranked columns in which this load's value is not one of the other tenant's.

        Lower-ranked columns are left out, since this tenant's own earlier rows may have any value in them.
        """
        ranks = {
            column: (
                column in self.scope and not DATE.match(value),
                self.owners.slug in value.lower(),
                column in self.scope,
                column in self.key,
                column in theirs,
                not DATE.match(value),
            )
            for column, value in self.fixed.items()
            if (used := theirs.get(column, [])) is not None
            and value not in used
            and (column in self.scope or self.ours[column] is not None)
            # The other tenant's source may hold the same dates.
            and (used or not DATE.match(value))
        }
        return [column for column, rank in ranks.items() if rank == max(ranks.values())]

    def _list_exclusive(self, theirs: Marks) -> list[str]:
        return [column for column in self._list_distinguishing(theirs) if self._is_exclusive(column, theirs)]

    def _list_tenant_columns(self, theirs: Marks) -> list[str]:
        """Return the exclusive columns except dates, since the other tenant may load the same day later."""
        return [column for column in self._list_exclusive(theirs) if not DATE.match(self.fixed[column])]

    def _is_exclusive(self, column: str, theirs: Marks) -> bool:
        """Return whether no row of the other tenant can have this tenant's value in the column."""
        if column in self.scope:
            return True
        if used := theirs.get(column):
            return set(used).isdisjoint(self.ours[column] or ())
        return self.owners.slug in self.fixed[column].lower()

    def _match_unmarked(self) -> Condition | None:
        """Return a condition for rows without this tenant's marks, unless the scope already excludes them."""
        by_tenant = [self._list_distinguishing(marks) for marks in self.owners.others]
        columns = {
            column
            for distinguishing in by_tenant
            if self.scope.keys().isdisjoint(distinguishing)
            for column in distinguishing
        }
        return (
            ~match_any({name: self.ours[name] or [] for name in sorted(columns)}, "ours") if columns else None
        )
