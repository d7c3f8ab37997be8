"""Infers the type of a column for a new table. A type is chosen only if every value fits it exactly."""

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.formats.read.value_formats.dates import DateParser
from apps.engine.formats.read.value_formats.detect import ValueParser
from apps.engine.formats.read.value_formats.numbers import NumberParser
from apps.engine.values.arrays import matches
from apps.engine.values.casts import cast
from apps.engine.values.numbers import SAFE_FLOAT_DIGITS

# A leading zero or a plus before a whole number marks a code, as does an exponent such as 12E3.
_WHOLE = r"0|-?[1-9]\d*"
_DECIMAL = rf"{_WHOLE}|[+-]?(?:0|[1-9]\d*)?\.\d+"
_FLOAT = rf"{_DECIMAL}|-?\d(?:\.\d+[eE][+-]?|[eE][+-])\d+|(?i:nan|-?inf(?:inity)?)"
_DAY = r"\d{4}-\d\d-\d\d"
_TIMESTAMP = rf"{_DAY}[T ][\d:.,]+"

# From the most to the least specific.
PATTERNS = {
    Kind.INTEGER: _WHOLE,
    Kind.DECIMAL: _DECIMAL,
    Kind.FLOAT: _FLOAT,
    Kind.BOOLEAN: r"(?i:true|false|yes|no|[tfyn])",
    Kind.DATE: _DAY,
    Kind.TIMESTAMP: f"{_DAY}|{_TIMESTAMP}",
    Kind.TIMESTAMPTZ: rf"{_TIMESTAMP} ?(?:Z|UTC|GMT|[+-][\d:]+)",
    Kind.TIME: r"\d\d:\d\d:\d\d(?:\.\d+)?",
}
_WIDENS = {Kind.DECIMAL: Kind.INTEGER, Kind.FLOAT: Kind.DECIMAL, Kind.TIMESTAMP: Kind.DATE}
# These could be parsed as a number or a date, but only a typed target column justifies that.
_NOT_A_NUMBER = r"\s*\d{1,3}(?:\.[12]\d\d){3}\s*"  # an IP address
_NOT_A_DATE = r"\s*\d+\s*"
# A column of NO could be Norway, and one of F could be women. A kind needs one of these sets of values.
_EVIDENCE: dict[Kind, list[tuple[str, ...]]] = {
    Kind.BOOLEAN: [("(?i:true|false)",), ("(?i:yes)",), ("[Tt]", "[Ff]"), ("[Yy]", "[Nn]")],
    Kind.FLOAT: [(r".*\d.*",)],
}
# Most wrong guesses fail within this many values, so they are seldom tried on the rest.
_FIRST_SAMPLE = 50


def guessed_column(name: str, kind: Kind) -> Column:
    return Column(name, kind, scale=6 if kind in (Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ) else None)


def _find_fits(values: pa.StringArray, kinds: set[Kind]) -> set[Kind]:
    fits = set()
    for kind in filter(kinds.__contains__, PATTERNS):
        implied = _WIDENS.get(kind) in fits
        if implied and kind is Kind.FLOAT:
            implied = (pc.max(pc.binary_length(values)).as_py() or 0) <= SAFE_FLOAT_DIGITS[64]
        if implied or (
            not matches(values, PATTERNS[kind]).false_count
            and not cast(values, Column(""), guessed_column("", kind)).problems
        ):
            fits.add(kind)
    return fits


def _are_iso(values: pa.StringArray, length: int, moment: pa.DataType) -> bool:
    if pc.not_equal(pc.binary_length(values), length).true_count or pc.min(values).as_py() < "1":
        return False
    try:
        values.cast(moment)
    except pa.ArrowInvalid:
        return False
    return True


class TypeGuess:
    """The types that one column can still have, over all the files read so far."""

    def __init__(self) -> None:
        self.kinds = set(PATTERNS)
        self._evidence: set[str] = set()
        self._has_values = self._has_exact = False
        self._has_null = self._has_empty_text = False
        self._in_file: dict[ValueParser, dict[str, set[Kind]]] = {}

    def start_file(self, parsers: dict[Kind, ValueParser]) -> None:
        """Track the possible kinds separately for each format, until the file shows which format is right."""
        self._in_file = {
            parser: {fmt: {kind for kind in self.kinds if parsers[kind] is parser} for fmt in parser.formats}
            for parser in parsers.values()
        }

    @property
    def is_open(self) -> bool:
        return any(kinds for formats in self._in_file.values() for kinds in formats.values())

    def add(self, values: pa.StringArray, lines: pa.Int64Array) -> None:
        self._has_null |= values.null_count > 0
        if values.null_count == len(values):
            return
        if values.null_count * 2 > len(values):
            values, lines = values.drop_null(), lines.filter(values.is_valid())
        self._has_empty_text = self._has_empty_text or pc.min(pc.binary_length(values)).as_py() == 0
        for part in [slice(None)] if self._has_values else [slice(_FIRST_SAMPLE), slice(_FIRST_SAMPLE, None)]:
            if values[part].null_count == len(values[part]) or (
                self._has_values and self._confirm(values[part])
            ):
                continue
            for parser, formats in self._in_file.items():
                if any(formats.values()):
                    self._narrow(parser, formats, values[part], lines[part])

    def _confirm(self, values: pa.StringArray) -> bool:
        """Whether a fast check shows that the values rule out no kind, as is true for most batches."""
        left = {kind for formats in self._in_file.values() for kinds in formats.values() for kind in kinds}
        if not left:
            return True
        if left <= {Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT}:
            if Kind.INTEGER in left:
                return not matches(values, r"0|-?[1-9]\d{0,14}").false_count
            # Once the mark is known to be a point, short plain numbers suit both kinds that are left.
            pointed = all(
                parser.possible == {"."} for parser, formats in self._in_file.items() if any(formats.values())
            )
            return pointed and not matches(values, r"-?(?:0|[1-9]\d{0,8})(?:\.\d{1,6})?").false_count
        if left in ({Kind.DATE, Kind.TIMESTAMP}, {Kind.TIMESTAMP}):
            return _are_iso(values, *((10, pa.date32()) if Kind.DATE in left else (19, pa.timestamp("s"))))
        if left == {Kind.BOOLEAN} and self._has_evidence(Kind.BOOLEAN):
            return not matches(values.unique(), PATTERNS[Kind.BOOLEAN]).false_count
        return False

    def add_exact(self, values: pa.StringArray) -> None:
        """Add values whose type the file states, so that their format is not ambiguous."""
        if values.null_count == len(values):
            return
        lists = [kinds for formats in self._in_file.values() for kinds in formats.values()]
        fits = _find_fits(values := values.drop_null(), set().union(*lists))
        for kinds in lists:
            kinds &= fits
        for kind in fits:
            self._note_evidence(values, kind)
        self._has_values = self._has_exact = True

    def _narrow(
        self, parser: ValueParser, formats: dict[str, set[Kind]], values: pa.StringArray, lines: pa.Int64Array
    ) -> None:
        unlike = {NumberParser: _NOT_A_NUMBER, DateParser: _NOT_A_DATE}.get(type(parser))
        if (unlike and matches(values, unlike).true_count) or parser.find_misread(values):
            formats.clear()
            return
        parses = parser.read(values, lines)
        wanted = set().union(*formats.values())
        # Usually every format returns the same array, which is then checked only once.
        fits: dict[int, set[Kind]] = {}
        for fmt, kinds in formats.items():
            if fmt not in parses or fmt not in parser.possible:
                kinds.clear()
                continue
            texts = parses[fmt]
            if id(texts) not in fits:
                fits[id(texts)] = _find_fits(texts, wanted)
            kinds &= fits[id(texts)]
            for kind in kinds:
                self._note_evidence(texts, kind)
            if kinds and not self._has_values:
                # Brackets alone, as in (1) and (2), are as likely to be labels as losses.
                self._has_values = bool(
                    pc.and_not(texts.is_valid(), pc.match_substring(values, "(")).true_count
                )

    def _note_evidence(self, values: pa.StringArray, kind: Kind) -> None:
        unseen = {pattern for patterns in _EVIDENCE.get(kind, []) for pattern in patterns} - self._evidence
        self._evidence |= {pattern for pattern in unseen if pc.any(matches(values, pattern)).as_py()}

    def _has_evidence(self, kind: Kind) -> bool:
        return any(map(self._evidence.issuperset, _EVIDENCE.get(kind, [()])))

    def end_file(self) -> None:
        # If several formats are left, the kind must suit them all. The read then picks one, or fails.
        self.kinds = set()
        for formats in self._in_file.values():
            if left := [kinds for kinds in formats.values() if kinds]:
                self.kinds |= set.intersection(*left)

    @property
    def kind(self) -> Kind:
        # Some programs write NULL as "". But a column that has both tells them apart, which only text can.
        if self._has_null and self._has_empty_text and not self._has_exact:
            return Kind.TEXT
        for kind in PATTERNS:
            if self._has_values and kind in self.kinds and self._has_evidence(kind):
                return kind
        return Kind.TEXT
