"""Guesses the type of a column for a new table. A type stands only if every value fits it exactly."""

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.formats.read.value_formats.dates import DateSpeller
from apps.engine.formats.read.value_formats.detect import Speller
from apps.engine.formats.read.value_formats.numbers import NumberSpeller
from apps.engine.values.arrays import matches
from apps.engine.values.casts import cast
from apps.engine.values.numbers import SAFE_FLOAT_DIGITS

# A leading zero or a plus before a whole number marks a code, as does an exponent such as 12E3.
_WHOLE = r"0|-?[1-9]\d*"
_DECIMAL = rf"{_WHOLE}|[+-]?(?:0|[1-9]\d*)?\.\d+"
_FLOAT = rf"{_DECIMAL}|-?\d(?:\.\d+[eE][+-]?|[eE][+-])\d+|(?i:nan|-?inf(?:inity)?)"
_DAY = r"\d{4}-\d\d-\d\d"
_MOMENT = rf"{_DAY}[T ][\d:.,]+"

# From the most to the least particular.
PATTERNS = {
    Kind.INTEGER: _WHOLE,
    Kind.DECIMAL: _DECIMAL,
    Kind.FLOAT: _FLOAT,
    Kind.BOOLEAN: r"(?i:true|false|yes|no|[tfyn])",
    Kind.DATE: _DAY,
    Kind.TIMESTAMP: f"{_DAY}|{_MOMENT}",
    Kind.TIMESTAMPTZ: rf"{_MOMENT} ?(?:Z|UTC|GMT|[+-][\d:]+)",
    Kind.TIME: r"\d\d:\d\d:\d\d(?:\.\d+)?",
}
_WIDENS = {Kind.DECIMAL: Kind.INTEGER, Kind.FLOAT: Kind.DECIMAL, Kind.TIMESTAMP: Kind.DATE}
# These could be respelled, but only a target's type would justify it.
_NOT_A_NUMBER = r"\s*\d{1,3}(?:\.[12]\d\d){3}\s*"  # an IP address
_NOT_A_DATE = r"\s*\d+\s*"
# A column of NO could be Norway, and one of F could be women. It takes one of these sets to mean more.
_SIGNS: dict[Kind, list[tuple[str, ...]]] = {
    Kind.BOOLEAN: [("(?i:true|false)",), ("(?i:yes)",), ("[Tt]", "[Ff]"), ("[Yy]", "[Nn]")],
    Kind.FLOAT: [(r".*\d.*",)],
}
# Few wrong guesses survive this many values, so the rest are seldom tried.
_TASTE = 50
_TRUTHS = pa.array(["true", "false", "True", "False", "TRUE", "FALSE"])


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


class Guess:
    """What one column may still be, over all the files seen so far."""

    def __init__(self) -> None:
        self.kinds = set(PATTERNS)
        self._signs: set[str] = set()
        self._has_values = False
        self._in_file: dict[Speller, dict[str, set[Kind]]] = {}

    def start_file(self, spellers: dict[Kind, Speller]) -> None:
        """Each way of spelling keeps its own list of kinds, until the file's end shows which way is right."""
        self._in_file = {
            speller: {way: {kind for kind in self.kinds if spellers[kind] is speller} for way in speller.ways}
            for speller in spellers.values()
        }

    @property
    def is_open(self) -> bool:
        return any(kinds for ways in self._in_file.values() for kinds in ways.values())

    def add(self, values: pa.StringArray, lines: pa.Int64Array) -> None:
        if values.null_count == len(values) or (self._has_values and self._confirm(values)):
            return
        for part in (slice(_TASTE), slice(_TASTE, None)):
            for speller, ways in self._in_file.items():
                if any(ways.values()):
                    self._narrow(speller, ways, values[part], lines[part])

    def _confirm(self, values: pa.StringArray) -> bool:
        """Whether one quick look shows that the values change nothing, as is so for most batches."""
        left = {kind for ways in self._in_file.values() for kinds in ways.values() for kind in kinds}
        if not left:
            return True
        if left <= {Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT}:
            if Kind.INTEGER in left:
                return not matches(values, r"0|-?[1-9]\d{0,14}").false_count
            # Once the mark is known to be a point, short plain numbers suit both kinds that are left.
            pointed = all(
                speller.possible == {"."} for speller, ways in self._in_file.items() if any(ways.values())
            )
            return pointed and not matches(values, r"-?(?:0|[1-9]\d{0,8})(?:\.\d{1,6})?").false_count
        if left in ({Kind.DATE, Kind.TIMESTAMP}, {Kind.TIMESTAMP}):
            return _are_iso(values, *((10, pa.date32()) if Kind.DATE in left else (19, pa.timestamp("s"))))
        if left == {Kind.BOOLEAN} and _SIGNS[Kind.BOOLEAN][0][0] in self._signs:
            return not pc.is_in(values.drop_null(), _TRUTHS).false_count
        return False

    def add_exact(self, values: pa.StringArray) -> None:
        """Values whose spelling is beyond doubt."""
        if values.null_count == len(values):
            return
        lists = [kinds for ways in self._in_file.values() for kinds in ways.values()]
        fits = _find_fits(values, set().union(*lists))
        for kinds in lists:
            kinds &= fits
        for kind in fits:
            self._note_signs(values, kind)
        self._has_values = True

    def _narrow(
        self, speller: Speller, ways: dict[str, set[Kind]], values: pa.StringArray, lines: pa.Int64Array
    ) -> None:
        unlike = {NumberSpeller: _NOT_A_NUMBER, DateSpeller: _NOT_A_DATE}.get(type(speller))
        if (unlike and matches(values, unlike).true_count) or speller.find_misread(values):
            ways.clear()
            return
        readings = speller.read(values, lines)
        wanted = set().union(*ways.values())
        # Most often every way gives the very same array.
        fits: dict[int, set[Kind]] = {}
        for way, kinds in ways.items():
            if way not in readings or way not in speller.possible:
                kinds.clear()
                continue
            texts = readings[way]
            if id(texts) not in fits:
                fits[id(texts)] = _find_fits(texts, wanted)
            kinds &= fits[id(texts)]
            for kind in kinds:
                self._note_signs(texts, kind)
            if kinds and not self._has_values:
                # Brackets alone, as in (1) and (2), are as likely to be labels as losses.
                self._has_values = bool(
                    pc.and_not(texts.is_valid(), pc.match_substring(values, "(")).true_count
                )

    def _note_signs(self, values: pa.StringArray, kind: Kind) -> None:
        unseen = {sign for signs in _SIGNS.get(kind, []) for sign in signs} - self._signs
        self._signs |= {sign for sign in unseen if pc.any(matches(values, sign)).as_py()}

    def end_file(self) -> None:
        # Where several ways are left, the kind must suit them all. Reading then settles or refuses it.
        self.kinds = set()
        for ways in self._in_file.values():
            if left := [kinds for kinds in ways.values() if kinds]:
                self.kinds |= set.intersection(*left)

    @property
    def kind(self) -> Kind:
        for kind in PATTERNS:
            signed = any(self._signs.issuperset(signs) for signs in _SIGNS.get(kind, [()]))
            if self._has_values and kind in self.kinds and signed:
                return kind
        return Kind.TEXT
