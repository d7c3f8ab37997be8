"""Weighs a column's evidence where a spelling can be read in more than one way."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.values.arrays import keep, matches, splice

NULL_WORDS = ("na", "n/a", "#n/a", "<na>", "null", "(null)", "none", "\\n")

# What each way of reading makes of some values, with null where it makes nothing.
Readings = Mapping[str, pa.StringArray]


class Speller:
    """Reads one column of one file. By itself, as for UUIDs and bytes, it only trims and finds NULLs.

    The values that are read in a single way are evidence for that way. The result never depends on where
    batches end: a doubtful value is read only if the whole column leaves exactly one way open.
    """

    ways: Sequence[str] = ("",)
    option = ""  # the one that chooses among the ways
    null_words: Sequence[str] = NULL_WORDS
    # Values that need no work and mean the same to every reading.
    plain = r"[0-9a-f\\][0-9a-fx-]*"

    def __init__(self, options: FileOptions, path: str, name: str, *, chosen: str | None = None) -> None:
        self.options = options
        self.where = f"column `{name}` of {path}"
        self.chosen = chosen
        self.possible = set(self.ways)
        self.doubtful_line: int | None = None
        self.seen_all = False

    @property
    def needs_evidence(self) -> bool:
        return self.doubtful_line is not None and len(self.possible) > 1 and not self.seen_all

    def read(self, values: pa.StringArray, lines: pa.Int64Array) -> Readings:
        """Note what the values show. Those that no way can read are kept, for the cast to judge."""
        odd = pc.invert(matches(values, self.plain))
        if not odd.true_count:
            return dict.fromkeys(self.ways, values)
        odd = odd.fill_null(False)
        rest = pc.utf8_trim_whitespace(values.filter(odd))
        missing = ["", *self.null_words] if self.options.null_values is None else [""]
        rest = keep(rest, pc.invert(pc.is_in(pc.ascii_lower(rest), pa.array(missing))))
        readings = self.respell(rest, lines.filter(odd))
        if self.chosen:
            ways, fallback = [self.chosen], rest
        else:
            self._weigh(readings, lines.filter(odd))
            ways, fallback = list(self.ways), pc.coalesce(*readings.values(), rest)
        return {way: splice(values, odd, pc.coalesce(readings[way], fallback)) for way in ways}

    def note_typed(self, values: pa.StringArray) -> None:
        """Learn from the column's other cells, whose types the file states."""

    def respell(self, values: pa.StringArray, lines: pa.Int64Array) -> Readings:
        return {"": values}

    def _weigh(self, readings: Readings, lines: pa.Int64Array) -> None:
        readable = pc.coalesce(*readings.values())
        self.possible -= {way for way, texts in readings.items() if texts.null_count > readable.null_count}
        if self.doubtful_line is None:
            differing = (lines.filter(pc.not_equal(*pair)) for pair in combinations(readings.values(), 2))
            self.doubtful_line = min((found[0].as_py() for found in differing if len(found)), default=None)

    def choose(self) -> str:
        """The way to read the column. Call it once `needs_evidence` is false."""
        if self.chosen:
            return self.chosen
        if self.doubtful_line is None:
            return self.ways[0]
        return next(iter(self.possible)) if len(self.possible) == 1 else self.settle_doubt()

    def find_decided(self) -> str | None:
        """The way that the values themselves have settled, if they have."""
        if self.chosen or not self.option:
            return None
        if self.doubtful_line is not None:
            return self.choose()
        return next(iter(self.possible)) if len(self.possible) == 1 else None

    def settle_doubt(self) -> str:
        raise NotImplementedError

    def find_misread(self, values: pa.StringArray) -> list[int]:
        """The rows that go against the options, and that a cast would take for something else."""
        return []

    def refuse(self, code: str, doubt: str, remedy: str) -> StepError:
        others = "do not settle it" if self.possible else "disagree"
        return StepError(
            code,
            f"The value on line {self.doubtful_line} in {self.where} {doubt}, "
            f"and the column's other values {others}. Set {remedy}.",
        )
