"""Numbers with either decimal mark, grouped digits and accounting minus signs; and booleans."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.definition.files import FileOptions
from apps.engine.formats.read.value_formats.detect import Parses, ValueParser
from apps.engine.values.arrays import find_characters, keep_matching, matches, patch, positions, translate

_SPACES = " \xa0\u202f\u2009'’"
_WHOLE = r"-?\d+"
# Any number except one like 1.234, whose point might group thousands.
_CERTAIN = r"-?(?:\d+|\d+\.(?:\d\d?|\d{4,})|(?:0|\d{4,})\.\d{3})"
_FRACTION = r"-?\d+\.\d+"

_IP_ADDRESS = r"\s*(?:1?\d?\d|2[0-4]\d|25[0-5])(?:\.(?:1\d\d|2[0-4]\d|25[0-5])){3}\s*"

_BOOLEAN_WORDS = {
    "y": ("wahr", "vrai", "verdadero", "vero", "waar", "ja", "oui", "si", "sí"),
    "n": ("falsch", "faux", "falso", "onwaar", "nein", "nee", "non"),
}


def shows_fractions(cells: Iterable[str], mark: str) -> bool:
    """Whether some cell is a number in which the mark cannot be grouping thousands."""
    pattern = re.compile(rf"-?[\d.,]*\d[{mark}](\d\d?|\d{{4,}})")
    return any(cell.count(mark) == 1 and pattern.fullmatch(cell) for cell in cells if mark in cell)


def _read_with(values: pa.StringArray, mark: str, other: str) -> pa.StringArray:
    groups = [rf"[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+" for group in (other, _SPACES)]
    if mark == ".":
        groups.append(r"[1-9]\d?(?:,\d\d)+,\d{3}")  # lakhs and crores
    pattern = rf"[+-]?(?:(?:\d+|{'|'.join(groups)})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    numbers = keep_matching(values, pattern)
    if numbers.null_count == len(numbers):
        return numbers
    for separator in find_characters(numbers, other + _SPACES):
        numbers = pc.replace_substring(numbers, separator, "")
    return numbers if mark == "." else translate(numbers, mark, ".")


def _move_signs(values: pa.StringArray) -> pa.StringArray:
    return pc.replace_substring_regex(values, r"^(?:\((.*)\)|(.*)-|[−–](.*))$", r"-\1\2\3")


class NumberParser(ValueParser):
    formats = (".", ",")
    option = "decimal_mark"

    def __init__(self, options: FileOptions, path: str, name: str, *, suggests_decimal_comma: bool) -> None:
        super().__init__(options, path, name, chosen=options.decimal_mark)
        self._distrust_points = suggests_decimal_comma
        self._has_whole = self._has_padded = False

    def read(self, values: pa.StringArray, lines: pa.Int64Array) -> Parses:
        if not pc.ascii_is_decimal(values).false_count:
            self._has_whole |= values.null_count < len(values)
            return dict.fromkeys(self.formats, values)
        if self.chosen == ",":
            self.plain = _WHOLE
        elif self.chosen or (self.ambiguous_line is not None and "," not in self.possible):
            self.plain = f"{_WHOLE}|{_FRACTION}"
        else:
            self.plain = _CERTAIN
        if not self.chosen and "," in self.possible:
            if find_characters(values, "."):
                pointed = values.filter(pc.match_substring(values, "."))
                if matches(pointed, _CERTAIN).true_count:
                    self.possible.discard(",")
                self._has_padded |= bool(pc.ends_with(pointed, "0").true_count)
            self._has_whole = self._has_whole or bool(matches(values, _WHOLE).true_count)
        return super().read(values, lines)

    def note_typed(self, values: pa.StringArray) -> None:
        # The program that stored these as numbers left the others as text, so those were no plain fractions.
        self._distrust_points |= values.null_count < len(values)

    def normalize(self, values: pa.StringArray, lines: pa.Int64Array) -> Parses:
        if find_characters(values, "(−–-"):
            values = patch(values, pc.match_substring_regex(values, r"^[(−–]|-$"), _move_signs)
        if not self._distrust_points and find_characters(values, ","):
            self._distrust_points = bool(matches(values, r"[+-]?[1-9]\d{0,2},\d{3}").true_count)
        return {mark: _read_with(values, mark, "," if mark == "." else ".") for mark in self.candidates}

    def resolve_ambiguity(self) -> str:
        # Every program writes a fraction as 1.234, so that is assumed unless there is evidence against it.
        # 1.200 beside 950 is such evidence: a program that pads fractions with zeros would have padded both.
        if self.possible and not self._distrust_points and not (self._has_whole and self._has_padded):
            return "."
        ambiguity = "has a mark that could start a fraction or group thousands"
        raise self.refuse("ambiguous_number", ambiguity, '`decimal_mark` to "." or ","')

    def find_misread(self, values: pa.StringArray) -> list[int]:
        if not find_characters(values, "."):
            return []
        if not self.chosen and (pc.max(pc.binary_length(values)).as_py() or 0) >= len("1.100.100.100"):
            return positions(matches(values, _IP_ADDRESS))
        if self.chosen != ",":
            return []
        values = pc.utf8_trim_whitespace(values)
        unread = _read_with(_move_signs(values), ",", ".").is_null()
        return positions(pc.and_(pc.match_substring(values, "."), unread))


class BooleanParser(ValueParser):
    plain = r"(?i:true|false|yes|no|[tfyn01])"

    def normalize(self, values: pa.StringArray, lines: pa.Int64Array) -> Parses:
        lower = pc.utf8_lower(values)
        for boolean, words in _BOOLEAN_WORDS.items():
            values = pc.if_else(pc.is_in(lower, pa.array(words)), boolean, values)
        return {"": values}
