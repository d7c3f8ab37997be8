"""Keeps a load from deleting or overwriting the rows that other tenants have loaded into the same table.

Rows do not say whose they are. So the ledger lists the tenants that have loaded a table, each with the
values of its `constants` and `scope`, and a value that only one of them uses marks that tenant's rows.
Where no value does, the ledger records each tenant's keys.
"""

import re
import time
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from apps.engine.connectors.database import ALL_ROWS, Condition, Database, TableInfo
from apps.engine.connectors.sql.temp_tables import Scratch
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.load.history import TargetHistory
from apps.engine.load.key_owners import KeyOwners
from apps.engine.load.scope import find_column, match_any, match_scope, read_value

# A column in which one tenant has used more values, such as the day's date, marks nobody's rows.
MAX_VALUES = 100
DATE = re.compile(r"\d{4}-\d\d-\d\d")
# By column, the values that a tenant has used, or None for too many.
Marks = dict[str, list[str] | None]


class Owners:
    """The tenants that may have rows in a table or a file."""

    def __init__(self, history: TargetHistory, job: Job) -> None:
        self.history, self.tenant = history, job.stream.partition("/")[0]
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
        """This tenant's marks, once it has loaded rows with these values."""
        marks = dict(self.listed.get(self.tenant, {}))
        for column, value in fixed.items():
            if (used := marks.get(column, [])) is not None and value not in used:
                marks[column] = [*used, value] if len(used) < MAX_VALUES else None
        return marks

    def note_load(self, fixed: Mapping[str, str], *, has_recorded_keys: bool) -> None:
        self.listed[self.tenant] = self.extend_marks(fixed)
        if not has_recorded_keys and (keys := self.history.state.get("keys")):
            keys["complete"].pop(self.tenant, None)


class Guard:
    """Judges one load into one table. Where no other tenant has loaded it, it sends no statement."""

    def __init__(
        self,
        database: Database,
        table: TableInfo,
        owners: Owners,
        constants: Mapping[str, object],
        scope: Mapping[str, str],
        key: Sequence[str] = (),
    ) -> None:
        """`scope` is as `read_scope` gives it. `key` is that of a merge."""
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
        """An append never asks, so its user need not be allowed to read the table."""
        if self.owners.others and not self.database.has_rows(self.table.name):
            self.owners.clear()
        return bool(self.owners.others)

    def check_emptying(self) -> None:
        """Before all rows of the scope are deleted."""
        if not self.is_shared:
            return
        theirs = self._match_unmarked() if all(map(self._list_sure, self.owners.others)) else ALL_ROWS
        if theirs and self.database.has_rows(self.table.name, match_scope(self.scope) & theirs):
            raise self.refuse("delete")
        if not self.scope:
            self.owners.clear()

    def match_theirs(self, written: Collection[str]) -> Condition | None:
        """The rows that a merge of these columns must leave alone, if there are any."""
        if not self.is_shared:
            return None
        alike = [marks for marks in self.owners.others if not self._tell_apart(marks)]
        if alike and self.owners.tenant not in self.owners.listed:
            return ALL_ROWS
        theirs = self._match_unmarked()
        unwritten = {column.name for column in self.table.columns} - set(written)
        for column in sorted(unwritten):
            if used := sorted({value for marks in alike for value in marks.get(column) or ()}):
                marked = match_any({column: used}, f"theirs{len(theirs.values) if theirs else 0}_")
                theirs = theirs | marked if theirs else marked
        return theirs

    def check_keys(self, scratch: Scratch, rows: int, changed: str, verb: str, *, inserts: bool) -> None:
        """Before the target's rows that match a staged key, and the condition `changed`, are written."""
        if rows and self._keys and not self._keys.admit(scratch, rows, changed, inserts=inserts):
            raise self.refuse(verb)

    def note_load(self) -> None:
        self.owners.note_load(self.fixed, has_recorded_keys=self._keys is not None)

    @cached_property
    def _keys(self) -> KeyOwners | None:
        """None unless this is a merge, and another tenant's rows may pass for its own."""
        owners = self.owners
        if not self.key or not self.is_shared or all(map(self._list_lasting, owners.others)):
            return None
        is_newcomer = owners.tenant not in owners.listed
        return KeyOwners(owners.history, owners.tenant, self.key, is_newcomer=is_newcomer)

    def refuse(self, verb: str) -> StepError:
        telling = sorted({column for marks in self.owners.others for column in self._list_lasting(marks)})
        column = next(iter(telling), "customer")
        how = "in the place of the constant" if telling else "in every tenant's copy"
        message = (
            f"This would {verb} rows that another tenant has loaded into {self.table.name}, so nothing was "
            f"changed. To share the table, add `scope: {{{column}: $(tenant)}}` to `to`, {how}."
        )
        if not find_column(self.table, column):
            message += f" The table needs the column {column}, filled in its rows."
        if self.table.key and column not in self.table.key:
            message += f" Add {column} to its primary key too, or drop the table and Reset its workflows."
        return StepError("shared_table", message)

    def _tell_apart(self, theirs: Marks) -> list[str]:
        """The best of the columns in which this load's value is none of theirs, as far as is known.

        The others are left out since this tenant's own earlier rows may have any value in them.
        """
        ranks = {
            column: (
                column in self.scope and not DATE.match(value),
                self.owners.tenant in value.lower(),
                column in self.scope,
                column in self.key,
                column in theirs,
                not DATE.match(value),
            )
            for column, value in self.fixed.items()
            if (used := theirs.get(column, [])) is not None
            and value not in used
            and (column in self.scope or self.ours[column] is not None)
            # Their source may give them the same dates.
            and (used or not DATE.match(value))
        }
        return [column for column, rank in ranks.items() if rank == max(ranks.values())]

    def _list_sure(self, theirs: Marks) -> list[str]:
        return [column for column in self._tell_apart(theirs) if self._is_sure(column, theirs)]

    def _list_lasting(self, theirs: Marks) -> list[str]:
        """Dates are left out, since the other tenant may load the same day later."""
        return [column for column in self._list_sure(theirs) if not DATE.match(self.fixed[column])]

    def _is_sure(self, column: str, theirs: Marks) -> bool:
        """Whether none of their rows can pass for this tenant's."""
        if column in self.scope:
            return True
        if used := theirs.get(column):
            return set(used).isdisjoint(self.ours[column] or ())
        return self.owners.tenant in self.fixed[column].lower()

    def _match_unmarked(self) -> Condition | None:
        """The rows that lack this tenant's marks, unless the scope alone keeps the others' rows out."""
        told = [self._tell_apart(marks) for marks in self.owners.others]
        columns = {column for telling in told if self.scope.keys().isdisjoint(telling) for column in telling}
        return (
            ~match_any({name: self.ours[name] or [] for name in sorted(columns)}, "ours") if columns else None
        )
