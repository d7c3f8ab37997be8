"""Works out and makes the changes that an existing table needs to fit its source."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from apps.engine.columns import Column, Kind, fold_name
from apps.engine.connectors.database import Database
from apps.engine.connectors.tables import Alteration, Condition, TableInfo, quote
from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.load.scope import find_column, match_scope, read_scope
from apps.engine.replicate.schema_changes import LoadedSchema, SchemaChange, SchemaHistory, format_option
from apps.engine.replicate.schema_keys import KeyChange, choose_key, has_rows, has_values
from apps.engine.replicate.schema_names import check_new_names, match_names, suggest_name
from apps.engine.replicate.schema_types import loosen_type, widen_type
from apps.engine.transform.reader import TransformedReader


@dataclass(frozen=True)
class Layout:
    """A replica's table, ready to be loaded."""

    table: TableInfo
    pairs: Mapping[str, Column]  # the table's column for each name that is loaded
    key: Sequence[str]  # empty if rows are to be compared whole
    changes: Sequence[SchemaChange]
    unfilled: Collection[str] = ()  # the loaded columns in which earlier rows have no value yet


class Migration:
    """The changes that a table needs. Nothing is changed until `apply` is called."""

    def __init__(
        self,
        reader: TransformedReader,
        target: Database,
        copy: CopySpec,
        table: TableInfo,
        sources: Sequence[Column],
        history: SchemaHistory,
    ) -> None:
        self.reader, self.target, self.copy, self.table, self.history = reader, target, copy, table, history
        self.origin, self.loaded = copy.source.label, history.loaded
        self.columns = {column.name: column for column in table.columns}
        self.names = match_names(reader.names, table)  # the target's name for each loaded one
        self.sources = {self.names[one.name]: one for one in sources if one.name in self.names}
        self.fed = {name: reader.copied.get(source.name, "") for name, source in self.sources.items()}
        self.masks = {self.names[name]: mask for name, mask in reader.masks.items() if name in self.names}
        self.changes: list[SchemaChange] = []
        self.rows = self._match_rows(history.scope)
        self.added = self._plan_added()
        self.lost: dict[str, str] = {}  # as in `LoadedSchema`
        self.retained: list[str] = []  # as in `LoadedSchema`
        self.cleared: list[str] = []  # the columns whose values are to be erased
        self._plan_unfed()
        self.masked = self._plan_masked()
        self.key = KeyChange(
            target,
            table,
            choose_key(reader, copy, self.names),
            self.loaded,
            self.fed,
            {name: column.kind for name, column in (self.columns | self.added).items()},
            {
                *self.added,
                *self.masked,
                *filter(self._is_newly_fed, self.fed),
                *filter(self._is_padded, self.fed),
            },
            # The rows of other days are neither matched nor replaced.
            self._match_rows(copy.target.scope),
            self.masks,
        )
        self.retyped = self._plan_types()
        self.nullable = self._plan_nullable()
        self._note_key()

    def _note(self, kind: str, column: str, message: str) -> None:
        self.changes.append(SchemaChange(kind, str(self.table.name), column, message))

    def _is_newly_fed(self, name: str) -> bool:
        return bool(self.loaded and name not in self.loaded.fed)

    def _is_padded(self, name: str) -> bool:
        """Return whether a decimal that stood in for one of no size becomes text, with zeros added."""
        held = self.columns.get(name)
        if not (held and held.kind is Kind.DECIMAL and held.scale and self.sources[name].kind is Kind.TEXT):
            return False
        return held.native_type == self.target.render_type(Column(name, Kind.DECIMAL))

    def _match_rows(self, scope: Mapping[str, str]) -> Condition:
        if not all(find_column(self.table, name) for name in self.copy.target.scope):
            if not has_rows(self.target, self.table, Condition()):
                return Condition()
            # If the scope's column were added, existing rows would be in no scope, and be loaded again.
            read_scope(self.table, self.copy.target.scope)
        return match_scope(read_scope(self.table, scope))

    def _plan_added(self) -> dict[str, Column]:
        new = [name for name in self.sources if name not in self.columns]
        check_new_names(self.reader, self.target, self.copy, new, list(self.columns))
        added = self.target.choose_types([loosen_type(self.sources[name], self.target) for name in new], [])
        for column in added:
            message = f"Added the column {column.name} {column.native_type} to {self.table.name}."
            self._note("column_added", column.name, message)
        if self.loaded:
            self._note_matched(self.loaded)
        return {column.name: column for column in added}

    def _note_matched(self, loaded: LoadedSchema) -> None:
        """Report the table's columns that the last load did not fill, or filled under another name."""
        for name, source in self.fed.items():
            before = loaded.fed.get(name, "")
            if name not in self.columns:
                continue
            if name in loaded.lost:
                self._note("column_returned", name, f"{name} of {self.table.name} is loaded again.")
            elif name not in loaded.fed:
                # Another tenant has added it, or a load that failed on a system that cannot roll that back.
                self._note("column_added", name, f"The new column {name} is filled in {self.table.name}.")
            elif before != source and fold_name(before) == fold_name(source):
                message = f"{before} was renamed to {source}. In {self.table.name} it stays {name}."
                self._note("column_renamed", name, message)

    @property
    def _irreplaceable(self) -> str:
        """The rows whose values the source may not be able to give again, or "" if there are none."""
        if self.copy.deletes != "remove":
            return f"the rows that `deletes: {self.copy.deletes}` has kept"
        return "the rows of other days" if self.history.scope != self.copy.target.scope else ""

    def _plan_unfed(self) -> None:
        """Keep the columns that are not loaded, but erase a hidden one if the source has all its values."""
        loaded, offered = self.loaded or LoadedSchema(), self.reader.reader.names
        left_out = [name for name in offered if name not in self.reader.copied.values()]
        for name, before in (loaded.lost | loaded.fed).items():
            if name not in self.columns or name in self.fed:
                continue
            source = before if before in offered else self._find_in_other_case(before)
            how = "masked" if source in self.reader.masked_sources and name not in loaded.masks else ""
            if not (how := "left out" if source in left_out else how):
                self.lost[name] = before
                if name in loaded.fed:
                    message = self._describe_lost(name, before, is_offered=bool(source))
                    self._note("column_lost", name, message)
            elif name in loaded.retained or has_values(self.target, self.table, name, self.rows):
                # A column that the last load did not fill holds values that the source may have lost.
                if rows := self._irreplaceable if name in loaded.fed else "the rows of earlier runs":
                    self._retain(name, before, how, rows, is_reported=name in loaded.retained)
                else:
                    self._clear(name, how)
        if not self.loaded:
            self._note_excluded(left_out)

    def _plan_masked(self) -> list[str]:
        """Return the table's columns that are newly masked, and erase their values."""
        earlier = self.loaded.masks if self.loaded else {}
        masked = [one for one, mask in self.masks.items() if one in self.columns and mask != earlier.get(one)]
        for name in masked:
            if has_values(self.target, self.table, name, self.rows):
                self._clear(name, "masked")
        return masked

    def _clear(self, name: str, how: str) -> None:
        self.cleared.append(name)
        message = (
            f"{name} is newly {how}, so its earlier values were erased from {self.table.name}. "
            "Backups, materialized views and rows kept for Undo may still hold them."
        )
        self._note("column_cleared", name, message)

    def _retain(self, name: str, source: str, how: str, rows: str, *, is_reported: bool) -> None:
        self.lost[name] = source
        self.retained.append(name)
        if not is_reported:
            message = (
                f"{source} is newly {how}. Its earlier values stay in {name}, since for {rows} they may "
                f"exist nowhere else. To erase them, set {name} to NULL in {self._describe_rows()}."
            )
            self._note("column_excluded", name, message)

    def _describe_rows(self) -> str:
        scope = " and ".join(f"{name} is {value}" for name, value in self.history.scope.items())
        return f"{self.table.name}{' where ' + scope if scope else ''}"

    def _note_excluded(self, left_out: Sequence[str]) -> None:
        """Warn of values in columns that a first load leaves out. They are not this step's to erase."""
        for source in left_out:
            if not (column := find_column(self.table, source)) or column.name in self.fed:
                continue
            if has_values(self.target, self.table, column.name, self.rows):
                message = (
                    f"{source} is not copied, but {self.table.name} holds values in {column.name} that this "
                    "step did not load. They stay. Drop the column if they must not be there."
                )
                self._note("column_excluded", column.name, message)

    def _find_in_other_case(self, source: str) -> str:
        """Return the source's column that has a former one's name in another letter case, or ""."""
        known = self.loaded.fed.values() if self.loaded else ()
        alike = (name for name in self.reader.reader.names if fold_name(name) == fold_name(source))
        return next((name for name in alike if name not in known), "")

    def _describe_lost(self, name: str, source: str, *, is_offered: bool) -> str:
        cause = f"{self.origin} has lost the column {source}"
        if is_offered or not source:
            cause = f"The definition does not load {name} any more"
        message = f"{cause}. {name} stays in {self.table.name} with its values, and new rows get none."
        new = [found for column, found in self.fed.items() if found and self._is_newly_fed(column)]
        if len(new) == 1 and source and not is_offered:
            option = format_option(self.copy, "rename", {new[0]: name})
            message += f" If it was renamed to {new[0]}, {option} loads it under its old name."
        return message

    def _plan_types(self) -> list[Column]:
        target, history = self.target, self.history
        key = [] if self.key.drops_key else self.table.key
        loose = {name: replace(loosen_type(one, target), name=name) for name, one in self.sources.items()}
        # On MySQL a key's columns share one limit, so the types of all columns are chosen together.
        wanted = {one.name: one for one in target.choose_types(list((self.columns | loose).values()), key)}
        widened = {}
        for name, source in self.sources.items():
            if name in self.added or source.is_untyped or source.name in self.copy.constants:
                continue
            held = self.columns[name]
            wider = widen_type(held, wanted[name], source, target)
            # A column that was made for a source with no value to show its type takes the first one shown.
            is_guess = history.types.get(name) == "" and (wider or held.kind is Kind.TEXT)
            if is_guess and not has_values(target, self.table, name):
                widened[name] = loose[name]
            elif wider:
                widened[name] = wider
            else:
                self._note_unreported(held, wanted[name], source)
        chosen = target.choose_types(list((self.columns | widened).values()), key) if widened else []
        retyped = [
            one
            for one in chosen
            if one.name in widened and one.native_type != self.columns[one.name].native_type
        ]
        for column in retyped:
            self._note_widened(column.name, self.columns[column.name].native_type, column.native_type)
        return retyped

    def _note_unreported(self, held: Column, wanted: Column, source: Column) -> None:
        """Report a column that a failed load has widened, which MySQL cannot roll back."""
        reported = self.history.types.get(held.name)
        if not reported or reported == held.native_type:
            return
        if widen_type(self.target.read_type(held.name, reported), wanted, source, self.target):
            self._note_widened(held.name, reported, held.native_type)

    def _note_widened(self, name: str, old: str, new: str) -> None:
        self._note("column_widened", name, f"Widened {name} of {self.table.name} from {old} to {new}.")

    def _plan_nullable(self) -> list[str]:
        table, key = self.table, self.key
        in_key = {*(() if key.reloads else key.wanted), *(() if key.drops_key else table.key)}
        nullable = []
        for name, column in self.columns.items():
            if column.nullable or name in in_key or name in table.computed:
                continue
            if source := self.sources.get(name):
                gets_null = source.nullable and source.name not in self.copy.constants
            else:
                gets_null = name not in table.defaulted
            if name in table.key:
                # An identity column must stay NOT NULL. One of Towpath's own has no default.
                nullable += [name] if name not in table.defaulted or name in self.history.types else []
            elif gets_null or name in self.cleared:
                nullable.append(name)
                self._note("column_nullable", name, f"Let {name} of {table.name} take NULL.")
        return nullable

    def _note_key(self) -> None:
        key = self.key
        if key.drops_key or key.reloads or (self.loaded and set(key.before) != set(key.wanted)):
            before, after = (", ".join(names) or "none" for names in (key.before, key.wanted))
            was = f" (was {before})" if before != after else ""
            message = f"The key of {self.table.name} is {after}{was}."
            if key.reloads:
                message += " Its rows could not be matched by it, and are replaced."
            self._note("key_changed", "", message)

    def preview(self) -> Layout:
        pairs = {name: self.columns[found] for name, found in self.names.items() if found in self.columns}
        is_usable = not self.key.reloads and not self.key.renamed and not self.added.keys() & self.key.wanted
        return Layout(self.table, pairs, self.key.wanted if is_usable else [], self.changes)

    def apply(self) -> Layout:
        target, key, name = self.target, self.key, self.table.name
        self._check_is_ours()
        key.check_reload(self.copy, [one for one in self.columns if one not in (*self.fed, *self.cleared)])
        self._check_cleared()
        self._alter(
            Alteration([*self.added.values()], self.retyped, self.nullable, [] if key.drops_key else None)
        )
        for new, old in key.renamed.items():
            target.copy_column(name, old, new, self.rows)
        if key.can_add_key(self.history.other_keys):
            self._alter(Alteration(key=key.wanted))
            target.monitor.log(f"Making {', '.join(key.wanted)} the primary key of {name}.")
        if self.cleared:
            cleared = ", ".join(f"{quote(column)} = NULL" for column in self.cleared)
            target.execute(f"UPDATE {name.sql} SET {cleared} WHERE {self.rows.sql}", **self.rows.values)
        self._forbid_undo()
        self._remember()
        pairs = {loaded: self.columns[found] for loaded, found in self.names.items()}
        return Layout(self.table, pairs, [] if key.reloads else key.wanted, self.changes, key.unfilled)

    def _check_is_ours(self) -> None:
        """Refuse to erase values, or to alter for good, a table that no replicate step has loaded."""
        assert self.copy.replica
        if self.history.types or self.copy.replica.may_overwrite:
            return
        # The load is refused later if it would change any row, but MySQL could not take these back.
        is_lasting = self.target.system == "mysql" and (self.retyped or self.nullable)
        if (self.cleared or self.key.drops_key or is_lasting) and has_rows(
            self.target, self.table, Condition()
        ):
            raise StepError(
                "table_not_ours",
                f"{self.table.name} holds rows that this step has not loaded, and would have to be altered "
                f"to fit {self.origin}, so it was left as it is. To take the table over, add "
                "`allow_overwrite: true` to the step or the table. To keep it, give `to` another `schema` "
                "or a `prefix`.",
            )

    def _check_cleared(self) -> None:
        """Refuse a new mask that would erase values which the source cannot give again."""
        if not (self.cleared and self._irreplaceable):
            return
        names = ", ".join(self.cleared)
        advice = f"To give them up, delete the rows of {self._describe_rows()}."
        if not set(self.cleared) & {*self.table.key, *self.key.wanted}:
            advice = f"To give them up, set {names} to NULL in {self._describe_rows()}."
            if new := {self.fed[name]: suggest_name(name) for name in self.cleared if self.fed[name]}:
                option = format_option(self.copy, "rename", new)
                advice += f" To keep them, load the masked values into a new column, with {option}."
        raise StepError(
            "mask_would_erase",
            f"Masking {names} would erase its earlier values, also in {self._irreplaceable}, for which they "
            f"may exist nowhere else. Nothing was changed. {advice}",
        )

    def _alter(self, alteration: Alteration) -> None:
        if alteration == Alteration():
            return
        try:
            self.target.alter_table(self.table, alteration)
        except StepError as error:
            if error.transient:
                raise
            raise self._refuse(alteration, error) from None
        table = self.target.inspect(self.table.name)
        assert table is not None
        self.table, self.columns = table, {column.name: column for column in table.columns}

    def _refuse(self, alteration: Alteration, error: StepError) -> StepError:
        steps = [
            *(f"add {column.name} {column.native_type}" for column in alteration.added),
            *(f"change {column.name} to {column.native_type}" for column in alteration.retyped),
            *(f"let {name} take NULL" for name in alteration.nullable),
        ]
        if alteration.key is not None:
            steps.append(f"make {', '.join(alteration.key)} its key" if alteration.key else "drop its key")
        advice = "Remove that obstacle, or make the change yourself."
        if names := {
            self.fed[one.name]: suggest_name(one.name) for one in alteration.retyped if self.fed[one.name]
        }:
            advice += (
                f" Or load the values into a new column, with {format_option(self.copy, 'rename', names)}."
            )
        elif new := [self.fed[one.name] for one in alteration.added if self.fed.get(one.name)]:
            advice += f" Or leave out what is new, with {format_option(self.copy, 'exclude', new)}."
        return StepError(
            "schema_change_failed",
            f"Nothing was loaded, since {self.table.name} could not be altered to follow its source "
            f"({'; '.join(steps)}). {error.message} {advice}",
        )

    def _forbid_undo(self) -> None:
        if not (recorder := self.target.recorder):
            return
        if self.cleared:
            recorder.load.obstacle = f"It erased the earlier values of {', '.join(self.cleared)}."
        elif any(change.kind == "key_changed" for change in self.changes):
            recorder.load.obstacle = f"It changed the key of {self.table.name}."

    def _remember(self) -> None:
        widened = {change.column for change in self.changes if change.kind == "column_widened"}
        self.history.save_types(self.sources, self.columns, renewed={*widened, *self.added})
        earlier = self.loaded.masks if self.loaded else {}
        masks = {name: mask for name, mask in earlier.items() if name in self.lost}
        key = list(self.key.wanted)
        self.history.save(LoadedSchema(self.fed, self.lost, masks | self.masks, key, self.retained))
