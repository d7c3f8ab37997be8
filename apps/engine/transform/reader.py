"""Wraps a source's reader with the definition's transforms."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, Kind, Reject, find_name, fold_name
from apps.engine.connectors.reader import Reader
from apps.engine.definition.columns import ShapeOptions
from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.transform.expressions.evaluator import Evaluator
from apps.engine.transform.expressions.parser import Node, list_uses, parse
from apps.engine.transform.layout import (
    check_scope_is_new,
    list_copied,
    list_masks,
    require_column,
    split_casts,
)
from apps.engine.transform.masks import HASH_LENGTH, hash_values
from apps.engine.values.casts import cast
from apps.engine.values.row_errors import RowErrors
from apps.engine.values.typed import from_arrow

# Replaces, in a rejected row, a value that the target would not have received unchanged.
WITHHELD = "(withheld)"


class TransformedReader:
    def __init__(self, reader: Reader, spec: ShapeOptions, job: Job, cursor: str | None = None) -> None:
        """`cursor` is a source column whose type must be known even if it is not loaded."""
        self.reader = reader
        self.spec = spec
        self.job = job
        self.cursor = cursor
        self.copied = list_copied(reader.names, spec)
        if isinstance(spec, CopySpec) and spec.replica and spec.target.scope:
            check_scope_is_new(reader.names, spec)
        self.declared, self.declared_made = split_casts(reader.names, spec)
        self.masks, self.masked_sources = list_masks(reader.names, spec)
        if "hash" in self.masks.values() and not job.mask_key:
            raise StepError("no_mask_key", "`mask` needs the tenant's masking key, and this job has none.")
        self.fixed = _list_fixed(spec, job)
        made = [*spec.constants, *spec.compute, *spec.stamps]
        names = [*self.copied, *made]
        if not spec.columns and not spec.rename:
            # A column that is computed anew keeps its place.
            places = {find_name(name, names): place for place, name in enumerate(reader.names)}
            names.sort(key=lambda name: places.get(name, len(reader.names)))
        self.names = names
        new_names = {source: name for name, source in self.copied.items() if self.masks.get(name) != "null"}
        self.key = [new_names[name] for name in reader.key] if set(reader.key) <= set(new_names) else []
        self.loaded: set[str] = set()  # the source's columns whose values go to the target unmasked
        # The source's columns that child tables are made from, and whether one of those hides any value.
        self.carried: dict[str, bool] = {}
        self._begun: Iterator[Batch] | None = None
        self.given: dict[str, Column] = {}  # the source's columns, as its reader returns them
        self.typed: dict[str, Column] = {}  # the same, as expressions see them
        self.selected: list[Column] = []
        self.formulas: dict[str, Node] = {}
        self.made: dict[str, Column] = {}  # constants, stamps and computed columns, before any cast

    @property
    def cursor_column(self) -> Column | None:
        return self.given[self.cursor] if self.cursor else None

    def is_guessed(self, name: str) -> bool:
        """Return whether a selected column's type is guessed from values, not set by a database or `cast`."""
        if self.masks.get(name) == "hash":
            return False
        if name in self.formulas and name not in self.declared_made:
            uses = list_uses(self.formulas[name])
            sources = [require_column(used, self.reader.names, "compute") for used, kind in uses if not kind]
        else:
            sources = [self.copied[name]] if name in self.copied else []
        return any(source not in self.declared and not self.given[source].native_type for source in sources)

    def redact(self, reject: Reject) -> Reject:
        """Return a rejected row without the values that the step leaves out, masks or overwrites."""
        withheld = [name for name in self.reader.names if name not in self.loaded]
        if not (withheld or self.spec.columns or self.spec.exclude or self.masks):
            return reject
        if not reject.row or (reject.value is not None and not reject.column):
            # It could not be split into columns, so any part of it may be such a value.
            return replace(reject, value=reject.value and WITHHELD, row={})
        row = {name: reject.row.get(name) if name in self.loaded else WITHHELD for name in self.reader.names}
        is_hidden = reject.column not in self.loaded and fold_name(reject.column) in map(fold_name, withheld)
        if is_hidden or self._may_show_masked(reject.column):
            return replace(reject, value=WITHHELD, row=row)
        return replace(reject, row=row)

    def _may_show_masked(self, column: str) -> bool:
        """Return whether a column is masked, or is computed from one that is."""
        if not self.masks:
            return False
        uses = list_uses(self.formulas[column]) if column in self.formulas else ()
        names = {fold_name(column), *(fold_name(name) for name, _ in uses)}
        return not names.isdisjoint(map(fold_name, (*self.masks, *self.masked_sources)))

    def mask_keys(self, keys: Reader, names: Sequence[str]) -> Reader:
        """Hash a reader of keys as the rows are hashed. `names` are the loaded names of its columns."""
        pairs = zip(keys.names, names, strict=False)
        masks = {own: self.masks[name] for own, name in pairs if name in self.masks}
        return (
            TransformedReader(keys, ShapeOptions.model_validate({"mask": masks}), self.job) if masks else keys
        )

    def has_lost(self, source_name: str) -> bool:
        """Return whether the source lacks a column that the definition would load."""
        is_intended = self.spec.columns or find_name(source_name, self.spec.exclude)
        return not is_intended and find_name(source_name, self.reader.names) is None

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        spec = self.spec
        self.formulas = {name: parse(text) for name, text in spec.compute.items() if name in wanted}
        self._select_source(wanted)
        self.made = {name: column for name, (column, _) in self.fixed.items()}
        if self.formulas or spec.where:
            with closing(Evaluator(self.typed, self.job)) as evaluator:
                self.made |= {name: evaluator.describe(name, node) for name, node in self.formulas.items()}
                if spec.where and evaluator.describe("where", parse(spec.where)).kind is not Kind.BOOLEAN:
                    raise StepError("bad_expression", "`where` must be a condition, such as `quantity > 0`.")
        self.selected = [replace(self._describe(name), name=name) for name in wanted]
        return list(self.selected)

    def _describe(self, name: str) -> Column:
        column = self._describe_unmasked(name)
        if self.masks.get(name) == "hash":
            return Column(name, nullable=column.nullable, length=HASH_LENGTH)
        return replace(column, nullable=True) if name in self.masks else column

    def _describe_unmasked(self, name: str) -> Column:
        if (source := self.copied.get(name)) is not None:
            return self.declared.get(source) or self.given[source]
        return self.declared_made.get(name) or self.made[name]

    def _select_source(self, wanted: Mapping[str, Column | None]) -> None:
        names = self.reader.names
        uses: dict[str, Column | None] = {self.cursor: None} if self.cursor else {}
        for option, nodes in (
            ("compute", list(self.formulas.values())),
            ("where", [parse(self.spec.where)] if self.spec.where else []),
        ):
            for name, kind in (use for node in nodes for use in list_uses(node)):
                found = require_column(name, names, option)
                uses[found] = uses.get(found) or (Column(found, kind) if kind else None)
        bound = {self.copied[name]: column for name, column in wanted.items() if name in self.copied}
        # A value's hash must depend neither on the target's type nor on a type guessed from a file.
        hashed = [
            self.copied[name] for name in wanted if name in self.copied and self.masks.get(name) == "hash"
        ]
        bound |= {name: Column(name) for name in hashed}
        self.loaded = set(bound) - self.masked_sources
        carried = {name: Column(name, Kind.JSON) for name in self.carried}
        self.loaded |= {name for name, hides in self.carried.items() if not hides} - self.masked_sources
        self.loaded -= {name for name, hides in self.carried.items() if hides}
        # Rows must be counted even if they get only constants.
        needed = (bound | carried | uses | bound) or {name: Column(name) for name in names[:1]}
        needed |= {name: column for name, column in self.declared.items() if name in needed}
        self.given = {column.name: column for column in self.reader.select(needed)}
        for name in uses:
            column = self.given[name]
            # A file returns text, formatted for the column that it is loaded into.
            untyped = column.kind is Kind.TEXT and not column.system
            expected = needed[name] if untyped else None
            seen = self.declared.get(name) or expected
            self.typed[name] = Column(name, seen.kind) if seen else column

    def list_unchanged(self) -> list[str] | None:
        """Return the source's name for each selected column, or None if any row or value is transformed."""
        if (
            self.spec.cast
            or self.spec.where
            or any(column.name in self.masks for column in self.selected)
            or any(column.name not in self.copied for column in self.selected)
        ):
            return None
        return [self.copied[column.name] for column in self.selected]

    def lacks_types(self, columns: Sequence[Column]) -> bool:
        """Return whether a new column would be text for good, having no row to guess its type from."""
        unknown = any(column.kind is Kind.TEXT and self.is_guessed(column.name) for column in columns)
        return unknown and not self.has_rows()

    def has_rows(self) -> bool:
        """Return whether the source has any row, good or bad. `batches` still returns them all."""
        batches = self.batches()
        first = next((one for one in batches if len(one.data) or one.rejects or one.skipped), None)
        self._begun = chain([first] if first else [], batches)
        return first is not None

    def batches(self) -> Iterator[Batch]:
        if self._begun is not None:
            return self._begun
        spec = self.spec
        untouched = [self.copied.get(column.name) for column in self.selected] == list(self.given)
        if untouched and not (spec.rename or spec.cast or spec.where or self.masks):
            return self.reader.batches()
        return self._transform()

    def _transform(self) -> Iterator[Batch]:
        where = parse(self.spec.where) if self.spec.where else None
        with closing(Evaluator(self.typed, self.job)) as evaluator:
            for batch in self.reader.batches():
                kept = self._filter(batch, where, evaluator) if where else batch
                yield self._make_columns(kept, evaluator)

    def _filter(self, batch: Batch, where: Node, evaluator: Evaluator) -> Batch:
        faults = RowErrors()
        outcomes = evaluator.evaluate(
            "where", where, len(batch.data), lambda name: self._read(batch, name, faults), faults
        )
        evaluated = faults.remove(
            replace(batch, data=pa.record_batch([outcomes], ["met"]), original=batch.data)
        )
        kept = evaluated.filter(pc.equal(evaluated.data["met"], "t").fill_null(False))
        skipped = batch.skipped + len(evaluated.data) - len(kept.data)
        return replace(kept, data=kept.source_rows, original=None, skipped=skipped)

    def _read(self, batch: Batch, name: str, faults: RowErrors) -> pa.StringArray:
        """Return a source column in the type that is declared for it, or that expressions see."""
        column = self.declared.get(name) or self.typed[name]
        result = cast(batch.data[name], self.given[name], replace(column, nullable=True))
        faults.note(name, result.problems, batch.data[name])
        return result.values

    def _make_columns(self, batch: Batch, evaluator: Evaluator) -> Batch:
        arrays, faults = [], RowErrors()
        for column in self.selected:
            name = column.name
            if (source := self.copied.get(name)) is not None:
                arrays.append(
                    self._read(batch, source, faults) if source in self.declared else batch.data[source]
                )
                continue
            if name in self.fixed:
                values = pa.repeat(pa.scalar(self.fixed[name][1], pa.string()), len(batch.data))
            else:
                values = evaluator.evaluate(
                    name,
                    self.formulas[name],
                    len(batch.data),
                    lambda used: self._read(batch, used, faults),
                    faults,
                )
            if name in self.declared_made:
                result = cast(values, self.made[name], self.declared_made[name])
                faults.note(name, result.problems, values)
                values = result.values
            arrays.append(values)
        names = [column.name for column in self.selected]
        data = pa.record_batch(list(map(self._mask, names, arrays)), names)
        return faults.remove(replace(batch, data=data, original=batch.source_rows))

    def _mask(self, name: str, values: pa.StringArray) -> pa.StringArray:
        if self.masks.get(name) == "hash":
            return hash_values(values, self._describe_unmasked(name).kind, self.job.mask_key)
        return pa.nulls(len(values), pa.string()) if name in self.masks else values


def _list_fixed(spec: ShapeOptions, job: Job) -> dict[str, tuple[Column, str | None]]:
    """Return the columns that have one value in every row, each with its canonical text."""
    fixed: dict[str, tuple[Column, str | None]] = {}
    for name, value in spec.constants.items():
        if isinstance(value, bool):
            fixed[name] = Column(name, Kind.BOOLEAN), "t" if value else "f"
        else:
            fixed[name] = Column(name), value
    for name, stamp in spec.stamps.items():
        if stamp == "run_id":
            fixed[name] = Column(name, Kind.INTEGER), str(job.run_id)
        else:
            # Whole seconds fit a column of any precision.
            now = from_arrow(pa.array([datetime.now(UTC).replace(microsecond=0)]))
            fixed[name] = Column(name, Kind.TIMESTAMPTZ), now[0].as_py()
    return fixed
