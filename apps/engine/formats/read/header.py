"""Finds the header among the first rows of a grid, such as a CSV file."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from apps.engine.columns import fold_name
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read.cells import Row, is_label, is_missing, is_value
from apps.engine.formats.read.source import MAX_COLUMNS, refuse_wide
from apps.engine.formats.read.titles import check_titles, find_rival, is_plainly_header

# How many rows are asked whether a column holds values rather than words.
WITNESSES = 30
# What a row of units or of types holds.
_UNIT = re.compile(
    r"(?:in )?(?:.*[][()/%°$€£¥²³µ].*|[kmcd]?[gml]|[kMG]?Wh?|m?s|min|h|pcs|lbs?|oz|ft|(?-i:[A-Z]{3})|units?|"
    r"days|hours|years|euros?|dollars|text|str(?:ing)?|int(?:eger)?|float|number|numeric|decimal|date|name)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Layout:
    # One for each field of a row. A field with neither a name nor values, as after a last separator, has "".
    names: Sequence[str]
    header: Sequence[Row]
    first_line: int  # of the data


def find_layout(rows: Sequence[Row], options: FileOptions, path: str, preamble: Sequence[Row]) -> Layout:
    """Lay out a file from its first rows that are not blank, starting at `header_line` if that is set.

    `preamble` has the rows above a `header_line` that was worked out, and not set by the user.
    """
    if not rows:
        where = f" from line {options.header_line} on" if options.header_line else ""
        raise StepError("empty_file", f"{path} is empty{where}. Check that it was written in full.")
    if max(len(row.cells) for row in rows[:WITNESSES]) > MAX_COLUMNS:
        raise refuse_wide(path)
    start = _find_header(rows, options, path) if options.header_line is None else 0
    end = start + (0 if options.header_line == 0 else options.header_rows)
    header, below = rows[start:end], rows[end:]
    if header and (titles := [*preamble, *rows[:start]]):
        data = below[options.skip_rows or 0 :]
        check_titles(titles, header[-1], data, path, is_proven=heads(header[-1], data))
    if header and options.skip_rows is None and below and _is_second_header(below[0], below[1:]):
        raise StepError(
            "ambiguous_header",
            f"Line {below[0].line} of {path} looks like units or a second header, not data. "
            "Set `skip_rows: 1` to leave it out, `header_rows: 2` if it is part of the header, "
            "`header_line` if it is the header, or `skip_rows: 0` if it is data.",
        )
    above = rows[: end + (options.skip_rows or 0)]
    names = _name_fields(header, rows[len(above) :], options, path)
    return Layout(names, header, above[-1].last_line + 1 if above else rows[0].line)


def _usual_width(rows: Sequence[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width))


def _value_columns(rows: Sequence[Row]) -> list[int]:
    """The columns that hold numbers or dates, but for the odd bad value."""
    rows = rows[:WITNESSES]
    found = []
    for index in range(_usual_width(rows) if rows else 0):
        cells = [cell for row in rows if not is_missing(cell := row.cell(index))]
        if cells and sum(map(is_value, cells)) >= 0.75 * len(cells):
            found.append(index)
    return found


def heads(row: Row, below: Sequence[Row]) -> bool:
    """Whether the row has words, and no values, above the columns that hold values."""
    cells = [row.cell(index) for index in _value_columns(below)]
    return any(map(is_label, cells)) and not any(map(is_value, cells))


def _is_second_header(row: Row, below: Sequence[Row]) -> bool:
    units = all(re.fullmatch(r"\(\D*\)|\[\D*\]|[-=]*", cell) for cell in row.cells) and len(row.cells) > 1
    whole = not below or len(row.cells) == _usual_width(below)
    return whole and (units or (heads(row, below) and not _is_bad_row(row, below)))


def _is_bad_row(row: Row, below: Sequence[Row]) -> bool:
    """Whether a row is filled like the data, but for a single word that is no unit."""
    columns = _value_columns(below)
    words = [row.cell(index) for index in columns if is_label(row.cell(index))]
    others = [index for index in range(len(row.cells)) if index not in columns]
    filled = [index for index in others if all(other.cell(index) for other in below[:WITNESSES])]
    if len(columns) > 1 or not filled or _UNIT.fullmatch(words[0]):
        return False
    return all(not is_missing(cell := row.cell(index)) and not _UNIT.fullmatch(cell) for index in filled)


def _is_data(row: Row, below: Sequence[Row]) -> bool:
    values = [cell for cell in row.cells if is_value(cell)]
    years = all(re.fullmatch(r"(19|20)\d\d", cell) for cell in values)
    if len(values) > 1 and years and all(int(b) - int(a) == 1 for a, b in pairwise(values)):
        return False
    return bool(values) and not any(is_label(row.cell(index)) for index in _value_columns(below))


def _find_header(rows: Sequence[Row], options: FileOptions, path: str) -> int:
    later = rows[len(rows) // 2 :]
    width = _usual_width([row for row in later if row.filled > 1] or later)
    used = [index for index in range(width) if 2 * sum(bool(row.cell(index)) for row in later) >= len(later)]

    def is_title(row: Row, below: Sequence[Row]) -> bool:
        if row.filled == 1 and row.cells[0]:
            return len(row.cells) < width or len(used) > 1
        if row.filled == 1:
            return len(used) > 2
        remark = re.match(r"#.|.*:$", row.cells[0]) and not all(cell.endswith(":") for cell in row.cells)
        return bool(remark and below and (len(row.cells) != width or not heads(row, below[:1])))

    def is_full(row: Row) -> bool:
        fits = not any(row.cells[width:]) and len(row.cells) > max(used, default=0)
        return fits and 2 * row.filled > len(used) and bool(not used or row.cell(used[-1]))

    def follows_gap(index: int) -> bool:
        return index > 0 and rows[index].line > rows[index - 1].last_line + 1

    def is_proven(index: int) -> bool:
        return is_full(rows[index]) and heads(rows[index], rows[index + 1 :])

    top = range(min(len(rows), WITNESSES))
    first = next((index for index in top if not is_title(rows[index], rows[index + 1 :])), 0)
    # A row that only might be a title is passed over if a better header stands below it.
    doubtful = next((index for index in top[:first] if rows[index].filled > 1), first)
    if not is_full(rows[first]):
        full = next((index for index in top[first:] if is_full(rows[index])), None)
        if full is not None and not _is_data(rows[full], rows[full + 1 :]):
            if is_proven(full) or (follows_gap(full) and len(rows[first].cells) < width):
                first = full
            elif len(rows[first].cells) < width:
                raise refuse_to_choose(rows[first], rows[full], path)
    if doubtful < first and is_full(rows[doubtful]) and not is_proven(first) and not follows_gap(first):
        raise refuse_to_choose(rows[doubtful], rows[first], path)
    for index in top[first + 2 :]:
        # Export details can be as wide as the table. They end with a blank line, above the real header.
        if follows_gap(index) and is_proven(index) and not _same_cells(rows[index], rows[first]):
            raise refuse_to_choose(rows[first], rows[index], path)
    if _is_data(rows[first], rows[first + 1 :]) and options.header_rows == 1:
        raise StepError(
            "ambiguous_header",
            f"Line {rows[first].line} of {path} looks like data, not a header. Set `header_line` to the "
            "header's line, or to 0 if there is none, and name the columns with `column_names`.",
        )
    if options.header_rows > 1 and first and not follows_gap(first) and rows[first - 1].filled > 1:
        # The upper row of a tall header is often sparse, like a title.
        return first - 1
    if options.header_rows > 1 or options.skip_rows is not None:
        return first
    return _pass_wide_titles(rows, first, path)


def _pass_wide_titles(rows: Sequence[Row], first: int, path: str) -> int:
    """A title can fill as much of its row as a header does, above all in a narrow table."""
    below = rows[first + 1 :][:WITNESSES]
    if not (rival := find_rival(rows[first], below)) or _is_second_header(below[0], below[1:]):
        return first
    index = rows.index(rival)
    is_widest = all(row.filled < rival.filled for row in rows[first:index])
    if is_widest and is_plainly_header(rival, below):
        return index
    raise refuse_to_choose(rows[first], rival, path)


def _same_cells(one: Row, other: Row) -> bool:
    return list(map(fold_name, one.cells)) == list(map(fold_name, other.cells))


def refuse_to_choose(one: Row, other: Row, path: str) -> StepError:
    message = f"The header of {path} could be line {one.line} or line {other.line}. Set `header_line`."
    return StepError("ambiguous_header", message)


def _join_header(header: Sequence[Row]) -> list[str]:
    """A heading in an upper row also covers the blank cells to its right, as a merged cell does."""
    names = []
    spans = [""] * len(header[:-1])
    for index in range(max((len(row.cells) for row in header), default=0)):
        last = header[-1].cell(index)
        spans = [row.cell(index) or (span if last else "") for row, span in zip(header, spans, strict=False)]
        names.append(" ".join(" ".join([*spans, last]).splitlines()).strip())
    return [re.sub(" +", " ", name) for name in names] if len(header) > 1 else names


def _name_fields(header: Sequence[Row], body: Sequence[Row], options: FileOptions, path: str) -> list[str]:
    names = _join_header(header) or [""] * _usual_width(body or [Row(0, 0, [])])
    named = max((index + 1 for index, name in enumerate(names) if name), default=0)
    if options.column_names:
        if header and len(options.column_names) not in (named, len(names)):
            message = f"`column_names` has {len(options.column_names)} names, but {path} has {named} columns."
            raise StepError("wrong_column_names", message)
        names = list(options.column_names)
        named = len(names)
    width = _usual_width(body) if body else len(names)
    # The header or the rows may end with a separator that the other lacks.
    spare = all(not any(row.cells[len(names) :]) for row in body if len(row.cells) == width)
    if named <= width < len(names) or (width > len(names) and spare and len(body) > 1):
        names = [*names, *[""] * width][:width]
    rows = [row for row in body if len(row.cells) == len(names)]
    names = [
        name or (f"column_{index + 1}" if not header or any(row.cells[index] for row in rows) else "")
        for index, name in enumerate(names)
    ]
    seen: dict[str, int] = {}
    for position, name in enumerate(names, 1):
        if name and seen.setdefault(name, position) != position:
            raise StepError(
                "repeated_column",
                f"Columns {seen[name]} and {position} of {path} have the same name. Rename one, "
                "set `column_names`, or set `header_line` and `header_rows: 2` if the header takes two rows.",
            )
    return names
