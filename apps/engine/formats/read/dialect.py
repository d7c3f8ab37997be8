"""Detects how a delimited file separates its fields."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read.cells import Row, is_value
from apps.engine.formats.read.source import MAX_COLUMNS, MAX_ROW_CHARACTERS

MANY_FIELDS = 50_000
SEPARATORS = ",;\t|"
# A placeholder separator for a file with one column, whose commas belong to its values.
NO_SEPARATOR = "\x1f"
# Excel's way of naming the separator, on the first line.
SEPARATOR_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\s]*', re.IGNORECASE)

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS + 1))


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoting: bool = True
    spaced: bool = False  # a space follows every separator

    def split(self, lines: Iterable[str], *, strict: bool) -> Any:
        return csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=strict,
        )

    def cut_wide(self, line: str) -> str:
        """Truncate a row's first line just past the column limit, if splitting it would take much memory."""
        if len(line) < MANY_FIELDS or line.count(self.separator) < MANY_FIELDS:
            return line
        mark = re.escape(self.separator)
        field = f' *+"(?:[^"]++|"")*+"|(?! *")[^{mark}]*+' if self.quoting else f"[^{mark}]*+"
        found = re.match(f"(?:(?:{field}){mark}){{{MAX_COLUMNS + 1}}}", line)
        return found[0] + "\n" if found else line

    def sample(self, lines: Sequence[str], first_line: int) -> Iterator[Row]:
        """Yield the non-blank rows. They are parsed leniently, since a title follows no CSV rules."""
        line = first_line
        cut = (self.cut_wide(text) if at == line else text for at, text in enumerate(lines, first_line))
        reader = self.split(cut, strict=False)
        try:
            for fields in reader:
                # One more than the limit is enough to refuse the file.
                cells = tuple(map(str.strip, fields[: MAX_COLUMNS + 1]))
                if any(cells) or len(cells) > MAX_COLUMNS:
                    yield Row(line, first_line + reader.line_num - 1, cells)
                line = first_line + reader.line_num
        except csv.Error:
            return  # The strict reader will hit the same error, and report its line.


def _score(dialect: Dialect, lines: Sequence[str]) -> tuple[int, bool, int] | None:
    """Score a separator: how many rows it splits to one width, whether the quotes fit, and that width."""
    rows = list(dialect.sample(lines, 1))
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    if not widths:
        return None
    width, count = max(widths.items(), key=lambda item: (item[1], item[0]))
    first = next(row for row in rows if len(row.cells) > 1)
    if first is not rows[0]:
        # The lines above are titles, or else this is one column in which some values hold the character.
        below = [row for row in rows if row.line >= first.line]
        if widths.total() * 4 < len(below) * 3 or len(below) < 2 or all(map(is_value, first.cells)):
            return None
    if max(widths) > MAX_COLUMNS:
        return count, True, width
    try:
        list(dialect.split(lines[first.line - 1 : rows[max(len(rows) - 2, 0)].last_line], strict=True))
    except csv.Error:
        return count, False, width
    return count, True, width


def _find_last_separator(lines: Sequence[str], options: FileOptions) -> str | None:
    """Return the separator that ends every row of a single column, if there is one."""
    for mark in SEPARATORS:
        if {row.cells[1:] for row in Dialect(mark, options.quoting).sample(lines, 1)} == {("",)}:
            return mark
    return None


def _find_separator(lines: Sequence[str], options: FileOptions, path: str) -> str:
    header = "".join(lines[: options.header_rows])
    is_one_name = bool(header.strip()) and not set(header) & set(SEPARATORS) and not header.count('"') % 2
    if options.header_line and is_one_name:
        data = lines[options.header_rows + (options.skip_rows or 0) :]
        return _find_last_separator(data, options) or NO_SEPARATOR
    marks = filter("".join(lines).__contains__, SEPARATORS)
    scores = {mark: score for mark in marks if (score := _score(Dialect(mark, options.quoting), lines))}
    best = [mark for mark, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and "\t" not in best:
        advice = (
            "Set `separator`, or `header_line` if it has one column." if is_one_name else "Set `separator`."
        )
        raise StepError(
            "ambiguous_separator",
            f"The fields of {path} could be separated by {' or by '.join(map(repr, best))}. {advice}",
        )
    return "\t" if "\t" in best else next(iter(best), NO_SEPARATOR)


def find_dialect(lines: Sequence[str], options: FileOptions, path: str, *, declared: str | None) -> Dialect:
    separator = options.separator or declared or _find_separator(lines, options, path)
    if f"{separator} " not in "".join(lines):
        return Dialect(separator, options.quoting)
    rows = [row for row in Dialect(separator, options.quoting).sample(lines, 1) if row.filled > 1]
    rows = [row for row in rows if len(row.cells) <= MAX_COLUMNS]
    texts = [re.sub(r'"[^"]*"', '"', "".join(lines[row.line - 1 : row.last_line])) for row in rows]
    unspaced = re.compile(f'{re.escape(separator)}[^ "\r\n]')
    spaced = sum(f"{separator} " in text for text in texts) > 1 and not any(map(unspaced.search, texts))
    return Dialect(separator, options.quoting, spaced and f"{separator} " in texts[0] and separator != " ")
