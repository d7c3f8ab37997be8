"""Reads and extends one copy's stream in its target's ledger."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from apps.engine.columns import fold_name
from apps.engine.connectors import connect
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import Database
from apps.engine.connectors.tables import TableInfo, TableName
from apps.engine.connectors.web.service import WebService
from apps.engine.definition.change_choices import WatermarkChoice, WatermarkChoices
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.files import SEPARATOR
from apps.engine.errors import StepError
from apps.engine.incremental.cursor import RESET
from apps.engine.incremental.files import NewFiles
from apps.engine.incremental.pages import NewRecords
from apps.engine.incremental.rows import NewRows
from apps.engine.incremental.selection import Selection
from apps.engine.job import Job, Mark
from apps.engine.ledger import Entry, Ledger
from apps.engine.load.history import TargetHistory, name_history
from apps.engine.load.scope import find_column, match_scope, read_scope
from apps.engine.load.state_parts import StateParts
from apps.engine.transform.layout import list_copied

KEPT_FINGERPRINT = "fingerprint_before_reset"


class Stream:
    def __init__(self, target: Connector, ledger: Ledger, spec: CopySpec, step: str) -> None:
        self.spec, self.step, self.target, self.ledger = spec, step, target, ledger
        self.former = ""  # the table's name before its database or schema was renamed
        self.table = target.locate(spec.target.table or "") if isinstance(target, Database) else None
        self.destination = str(self.table or spec.target.path)
        # A file's name may hold the day's date, and the watermark must outlast it.
        self.name = f"{step} > {self.table or 'files'}"
        self.latest, history = ledger.read_each([self.name, name_history(self.destination)])
        self.state: dict[str, Any] = (self.latest and self.latest.state) or {}
        if (choices := spec.choices) and choices.made and self.state.get("epoch", 0) < choices.made[-1].epoch:
            self.state = self._apply_choices(ledger, choices) | {"epoch": choices.made[-1].epoch}
        # Of the last load's rows. Apart from it, a stream that was reset must have no state.
        self.fingerprint: str = self.state.get("fingerprint") or self.state.get(KEPT_FINGERPRINT, "")
        self.state = {key: value for key, value in self.state.items() if key != KEPT_FINGERPRINT}
        # The target's columns that the source has filled, so that losing one is noticed.
        self.fed: dict[str, str] | None = self.state.get("fed")
        # The child tables that have followed every load of this one.
        self.children: list[str] = self.state.get("children", [])
        if spec.source.flatten and self.fed:
            self.spec = spec.with_hints(known=tuple(self.fed.values()))
        self.parts = StateParts(ledger, self.name)
        self.history = TargetHistory(ledger, self.destination, history, self.former)

    def _apply_choices(self, ledger: Ledger, choices: WatermarkChoices) -> dict[str, Any]:
        """Apply the keep-or-reset choices: return the state kept from a former target, or none if reset."""
        reset = ledger.read_latest(choices.prefix)
        reached = ((reset and reset.state) or {}).get("epoch", 0)
        for choice, earlier in reversed(list(zip(choices.made, (None, *choices.made), strict=False))):
            if choice.connection is None or choice.epoch <= reached:
                break
            # Only a portal that was restored from a backup can have forgotten a choice, and ask for it again.
            if (earlier.epoch if earlier else 0) < self.state.get("epoch", 0) < choice.epoch:
                return self.state
            # The connection was given another address, and the ledger has moved there with the rows.
            if choice.is_moved and (moved := self._find_moved(earlier.epoch if earlier else 0)):
                return moved
            state = self._read_former(ledger, choice, choices)
            # Otherwise the target changed again before anything was written to this one.
            if earlier is None or state.get("epoch", 0) >= earlier.epoch:
                return {
                    key: value for key, value in state.items() if key not in ("has_table", "has_rows", "fed")
                }
        return {}

    def _find_moved(self, epoch: int) -> dict[str, Any]:
        """Return this ledger's newest state that has reached the epoch, whatever the database was called."""
        names, start = [self.name], f"{self.step} > "
        if self.table and self.table.schema and not TableName.parse(self.spec.target.table or "").schema:
            names += [one for one in self.ledger.list_streams(start) if one.endswith(f".{self.table.name}")]
        records = [record for name in names if (record := self.ledger.read_latest(name))]
        newest = max(records, key=lambda record: (record.state or {}).get("epoch", 0), default=None)
        if not newest or not newest.state or newest.state.get("epoch", 0) < epoch:
            return {}
        self.former = newest.stream.removeprefix(start)
        return newest.state

    def _read_former(
        self, ledger: Ledger, choice: WatermarkChoice, choices: WatermarkChoices
    ) -> dict[str, Any]:
        def read(target: Connector, ledger: Ledger) -> dict[str, Any]:
            table = target.locate(choice.table or "") if isinstance(target, Database) else None
            latest = ledger.read_latest(f"{self.step} > {table or 'files'}")
            return (latest and latest.state) or {}

        assert choice.connection
        if choice.connection == self.spec.target.connection:
            return read(self.target, ledger)
        try:
            with connect(choices.find_endpoint(choice.connection)) as former:
                former.set_read_only()
                return read(former, former.open_ledger())
        except StepError as error:
            raise StepError(
                "watermark_unreachable",
                f"The kept watermark is stored in {choice.connection}, which cannot be read ({error.code}). "
                "Fix that connection, or Reset the workflow and then set the watermark by hand.",
            ) from None

    def is_ahead_of(self, date: str) -> bool:
        """Return whether a run for a later date has moved the cursor's watermark."""
        has_cursor = self.way in ("a column", "runs") and self.state.get("watermark")
        return bool(date and has_cursor and date < self.state.get("for_date", ""))

    @property
    def way(self) -> str:
        if not (incremental := self.spec.incremental):
            return "all rows"
        if incremental.state:
            return "a tap's state"
        return "files" if incremental.files else "runs" if incremental.runs else "a column"

    @property
    def was_reset(self) -> bool:
        """Whether the watermark was reset because the source or the definition changed."""
        return self.state.keys() == {"epoch"}

    @property
    def loads_missing(self) -> bool:
        """Whether a merge also loads the keys that its target lacks. They may be left out on purpose."""
        incremental = self.spec.incremental
        if not incremental or incremental.runs or incremental.deletions or incremental.drained:
            return False
        return self.spec.deletes != "keep" and not self.state.get("is_set_by_hand")

    @property
    def has_table(self) -> bool:
        return bool(self.table and isinstance(self.target, Database) and self.target.inspect(self.table))

    def check_table(self) -> None:
        if not self.state.get("has_table") or self.spec.replica:
            return
        if not self.has_table:
            what = "is gone"
        elif self._was_recreated():
            what = "was dropped, and another step has created it again"
        else:
            return
        raise StepError(
            "table_gone",
            f"{self.destination} {what}, but its watermark says that rows were loaded into it. "
            "Reset the workflow to load them all again.",
        )

    def _was_recreated(self) -> bool:
        if self.spec.incremental and self.spec.incremental.drained:
            return False
        return self.history.state.get("created_at") not in (None, self.state.get("created_at"))

    def _check_not_emptied(self) -> None:
        # This is queried even on a first load, since some systems cannot answer afterwards.
        if (
            self._had_rows is False
            and self.state.get("has_rows")
            and self.state.get("scope", {}) == self.spec.target.scope
        ):
            raise StepError(
                "table_emptied",
                f"{self.destination} is empty, but its watermark says that rows were loaded into it. Reset "
                "the workflow to load them all again, or set the watermark to go on without them. If the "
                "table is emptied on purpose, add `drained: true` to `incremental`.",
            )

    @cached_property
    def _had_rows(self) -> bool | None:
        return self._find_rows(before_load=True)

    def _find_rows(self, *, before_load: bool) -> bool | None:
        """Return whether the scope holds any row, or None if that does not matter or cannot be seen."""
        target, incremental = self.target, self.spec.incremental
        if not self.table or not isinstance(target, Database) or not incremental or incremental.drained:
            return None
        if self.spec.replica:
            return None
        if not before_load and not target.in_transaction:
            # The load is only staged, where no query finds it.
            return bool(target.monitor.counts.loaded) or self._had_rows
        if not (table := target.inspect(self.table)):
            return False
        scope = self.spec.target.scope
        if not all(find_column(table, name) for name in scope):
            return None
        # A user may be allowed to insert and no more, and on PostgreSQL a refusal ends the transaction.
        may_read = "SELECT 1 WHERE has_any_column_privilege(CAST(:name AS text), 'SELECT')"
        if target.system == "postgresql" and not target.query(may_read, name=self.table.sql):
            return None
        try:
            rows = match_scope(read_scope(table, scope))
            sql = f"SELECT 1 FROM {self.table.sql} WHERE {rows.sql} LIMIT 1"
            return bool((target.peek if before_load else target.query)(sql, **rows.values))
        except StepError as error:
            if error.code != "insufficient_privilege":
                raise
            return None

    def check_columns(self, offered: Sequence[str]) -> None:
        """Refuse to load if a target column may have been renamed, since it would be left empty."""
        assert self.table
        assert isinstance(self.target, Database)
        if self.spec.replica or not self.fed or not (table := self.target.inspect(self.table)):
            return
        spec = self.spec
        renamed = {fold_name(old): new for old, new in spec.rename.items()}
        sent = {
            fold_name(renamed.get(fold_name(name), name))
            for name in spec.columns or offered
            if fold_name(name) not in map(fold_name, spec.exclude)
        }
        present = {fold_name(column.name): column.name for column in table.columns}
        filled = sent | set(map(fold_name, (*spec.compute, *spec.constants, *spec.stamps, *table.computed)))
        unfilled = [name for folded, name in present.items() if folded not in filled]
        if spec.source.flatten and spec.target.new_columns != "add":
            self._check_not_opened(list_copied(offered, spec), table)
        guesses = " or ".join(unfilled[:5])
        for column, source in self.fed.items():
            if unfilled and fold_name(column) in sent - present.keys():
                raise StepError(
                    "lost_column",
                    f"Earlier runs loaded {source} into {column}, which {table.name} no longer has, so "
                    f"nothing was loaded. If it was renamed, add `rename: {{{source}: {guesses}}}`. "
                    f"If it was dropped, add `exclude: [{source}]`.",
                )

    def _check_not_opened(self, copied: dict[str, str], table: TableInfo) -> None:
        """Refuse to empty an object's column while the table has none for the object's keys."""
        for column, source in (self.fed or {}).items():
            opened = [name for name, own in copied.items() if own.startswith(source + SEPARATOR)]
            if opened and not any(find_column(table, name) for name in opened):
                raise StepError(
                    "lost_column",
                    f"Earlier runs loaded {source} into {column}, and {table.name} has no column for "
                    f"its keys, such as {opened[0]}. Add `new_columns: add` to `to`, or do not flatten it.",
                )

    def list_added_children(self) -> list[str]:
        """Return the child tables that earlier loads have left out."""
        return [name for name in self.spec.tables[1:] if self.fed and name not in self.children]

    def has_column_to_fill(self, offered: Sequence[str], made: Sequence[str] = ()) -> bool:
        """Return whether the copy would load a column that the rows of its earlier loads lack."""
        if not (offered and self.fed) or self.spec.target.mode == "append":
            return False
        new = [
            name
            for name, source in list_copied(offered, self.spec).items()
            if source not in self.fed.values()
        ]
        assert self.table and isinstance(self.target, Database)
        if not (new or made) or not (table := self.target.inspect(self.table)):
            return False
        new += [name for name in made if not find_column(table, name)]
        columns = [find_column(table, name) for name in new]
        adds = self.spec.target.new_columns == "add"
        return any(column.name not in (*table.computed, *self.fed) if column else adds for column in columns)

    def check_filtered(self, filtered: Sequence[str]) -> None:
        """Refuse to delete rows that may only have been hidden from this read."""
        spec = self.spec
        deletes = spec.target.mode == "replace" or bool(spec.incremental and spec.incremental.deletions)
        if not (deletes or spec.deletes != "keep") or spec.allow_filtered:
            return
        if new := sorted(set(filtered) - set(self.state.get("filtered", filtered))):
            raise StepError(
                "source_filtered",
                f"Row-level security now applies to {', '.join(new)} in {spec.source.connection}, which it "
                f"did not at the last load, so {self.destination} keeps the rows it has. Let the "
                "connection's user see all rows. If it should not, add `allow_filtered: true` to the copy.",
            )

    def check_state(self) -> dict[str, Any]:
        """Return the state to go on from, or raise if it does not hold for the target or the step."""
        self.check_table()
        self._check_not_emptied()
        state, earlier = self.state, self.state.get("way", self.way)
        if earlier == "all rows" and (self.spec.target.mode == "merge" or not self.has_table):
            state = {}
        elif earlier == "all rows":
            raise StepError(
                "no_watermark",
                f"This step has copied all rows into {self.destination} before, and has no watermark, so it "
                "would append them again. Set the watermark by hand, or use Truncate and Reset.",
            )
        elif earlier != self.way:
            message = f"The watermark follows {earlier}, but the step now follows {self.way}. {RESET}"
            raise StepError("cursor_changed", message)
        return state

    def select(self, source: Connector, job: Job) -> Selection:
        state = self.check_state()
        if isinstance(source, WebService) and self.way == "a column":
            return NewRecords(source, self.spec, job, state, self.parts)
        if self.way == "files":
            return NewFiles(source, self.spec, job, state)
        return NewRows(source, self.spec, job, state, self.parts)

    def hold(self, entry: Entry, changes: dict[str, Any] | None = None) -> None:
        """Record a write that leaves the watermark where it is. `changes` replace keys that the state has."""
        changes = (changes or {}) | {"children": self.children}
        state = {key: changes.get(key, value) for key, value in self.state.items()}
        entry.extend(self.name, self.latest, state or None)
        self.parts.save(entry)

    def advance(self, entry: Entry, state: dict[str, Any]) -> None:
        if "epoch" in self.state:
            state = state | {"epoch": self.state["epoch"]}
        if self.children:
            state = state | {"children": self.children}
        if not (incremental := self.spec.incremental):
            seq = entry.extend(self.name, self.latest, state | {"way": self.way, "fed": self.fed})
            self.parts.save(entry)
            if self.spec.replica and (before := self.state.get("watermark")):
                entry.add_mark(Mark(self.step, self.destination, seq, self.state["column"], before, None))
            return
        column = (incremental.runs or incremental).column or ("state" if incremental.state else "files")
        about = {"step": self.step, "target": self.destination, "column": column, "way": self.way}
        found = {
            "has_table": self.has_table,
            "created_at": self.history.state.get("created_at"),
            "has_rows": self._find_rows(before_load=False),
            "scope": self.spec.target.scope,
            "fed": self.fed,
        }
        seq = entry.extend(self.name, self.latest, state | about | found)
        self.parts.save(entry)
        before, after = self.state.get("watermark"), state["watermark"]
        entry.add_mark(Mark(self.step, self.destination, seq, column, before, after))
