"""Detects a column's format where its values can be parsed in more than one way."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.values.arrays import find_characters, keep, matches, splice

# Each has an n, so values without that letter need not be compared with them.
NULL_WORDS = ("na", "n/a", "#n/a", "<na>", "null", "(null)", "none", "\\n")

# For each format, the parsed values, with null where that format cannot parse a value.
Parses = Mapping[str, pa.StringArray]


class ValueParser:
    """Parses one column of one file. This base class, used for UUIDs and bytes, only trims and finds NULLs.

    A value that only one format can parse is evidence for that format. The result never depends on where
    batches end: an ambiguous value is parsed only if the whole column leaves exactly one format possible.
    """

    formats: Sequence[str] = ("",)
    option = ""  # the option that chooses among the formats
    null_words: Sequence[str] = NULL_WORDS
    # Matches values that are already canonical, and mean the same in every format.
    plain = r"[0-9a-f\\][0-9a-fx-]*"

    def __init__(self, options: FileOptions, path: str, name: str, *, chosen: str | None = None) -> None:
        self.options = options
        self.where = f"column `{name}` of {path}"
        self.chosen = chosen
        self.possible = set(self.formats)
        self.ambiguous_line: int | None = None
        self.seen_all = False

    @property
    def candidates(self) -> Sequence[str]:
        return [self.chosen] if self.chosen else self.formats

    @property
    def needs_evidence(self) -> bool:
        return self.ambiguous_line is not None and len(self.possible) > 1 and not self.seen_all

    def read(self, values: pa.StringArray, lines: pa.Int64Array) -> Parses:
        """Parse values in each format, noting the evidence. Unparsable ones stay, for the cast to reject."""
        odd = pc.invert(matches(values, self.plain))
        if not odd.true_count:
            return dict.fromkeys(self.formats, values)
        odd = odd.fill_null(False)
        rest = pc.utf8_trim_whitespace(values.filter(odd))
        rest = keep(rest, pc.binary_length(rest).cast(pa.bool_()))
        if self.options.null_values is None and find_characters(rest, "nN"):
            rest = keep(
                rest, pc.invert(pc.is_in(pc.ascii_lower(rest), pa.array(self.null_words, pa.string())))
            )
        lines = lines.filter(odd)
        parses = self.normalize(rest, lines)
        if len(parses) > 1:
            self._eliminate_formats(parses, lines)

        def complete(*preferred: pa.StringArray) -> pa.StringArray:
            whole = preferred[0] if not preferred[0].null_count else pc.coalesce(*preferred, rest)
            return splice(values, odd, whole)

        if self.ambiguous_line is None:
            return dict.fromkeys(parses, complete(*sorted(parses.values(), key=lambda one: one.null_count)))
        return {fmt: complete(parses[fmt], *parses.values()) for fmt in self.possible}

    def note_typed(self, values: pa.StringArray) -> None:
        """Learn from the column's other cells, whose types the file states."""

    def normalize(self, values: pa.StringArray, lines: pa.Int64Array) -> Parses:
        return {"": values}

    def _eliminate_formats(self, parses: Parses, lines: pa.Int64Array) -> None:
        readable = pc.coalesce(*sorted(parses.values(), key=lambda texts: texts.null_count))
        self.possible -= {fmt for fmt, texts in parses.items() if texts.null_count > readable.null_count}
        if self.ambiguous_line is None:
            differing = (lines.filter(pc.not_equal(*pair)) for pair in combinations(parses.values(), 2))
            self.ambiguous_line = min((found[0].as_py() for found in differing if len(found)), default=None)

    def choose(self) -> str:
        """Return the column's format. Call this once `needs_evidence` is false."""
        if self.chosen:
            return self.chosen
        if self.ambiguous_line is None:
            return self.formats[0]
        return next(iter(self.possible)) if len(self.possible) == 1 else self.resolve_ambiguity()

    def find_detected(self) -> str | None:
        """Return the format that the values themselves have determined, if there is one."""
        if self.chosen or not self.option:
            return None
        if self.ambiguous_line is not None:
            return self.choose()
        return next(iter(self.possible)) if len(self.possible) == 1 else None

    def resolve_ambiguity(self) -> str:
        raise NotImplementedError

    def find_misread(self, values: pa.StringArray) -> list[int]:
        """Return the rows that contradict the options, and that a cast would silently misread."""
        return []

    def refuse(self, code: str, ambiguity: str, remedy: str) -> StepError:
        others = "do not settle it" if self.possible else "disagree"
        return StepError(
            code,
            f"The value on line {self.ambiguous_line} in {self.where} {ambiguity}, "
            f"and the column's other values {others}. Set {remedy}.",
        )
