"""Finds the header among the first rows of a grid, such as a CSV file."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from apps.engine.columns import fold_name
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read.cells import Row, is_label, is_missing, is_value
from apps.engine.formats.read.source import MAX_COLUMNS, refuse_wide
from apps.engine.formats.read.titles import check_titles, find_other_header, is_clearly_header

# How many rows are sampled to decide whether a column holds values or words.
HEADER_SAMPLE_ROWS = 30
# What a row of units or of types holds.
_UNIT = re.compile(
    r"(?:in )?(?:.*[][()/%°$€£¥²³µ].*|[kmcd]?[gml]|[kMG]?Wh?|m?s|min|h|pcs|lbs?|oz|ft|(?-i:[A-Z]{3})|units?|"
    r"days|hours|years|euros?|dollars|text|str(?:ing)?|int(?:eger)?|float|number|numeric|decimal|date|name)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Layout:
    # One for each field of a row. It is "" for a field with no name and no values, as after a last separator.
    names: tuple[str, ...]
    header: tuple[Row, ...]
    first_line: int  # of the data


def find_layout(rows: Sequence[Row], options: FileOptions, path: str, preamble: Sequence[Row]) -> Layout:
    """Detect a file's layout from its first non-blank rows, starting at `header_line` if that is set.

    `preamble` has the rows above a `header_line` that was detected, and not set by the user.
    """
    if not rows:
        where = f" from line {options.header_line} on" if options.header_line else ""
        raise StepError("empty_file", f"{path} is empty{where}. Check that it was written in full.")
    if max(len(row.cells) for row in rows[:HEADER_SAMPLE_ROWS]) > MAX_COLUMNS:
        raise refuse_wide(path)
    start = _find_header(rows, options, path) if options.header_line is None else 0
    end = start + (0 if options.header_line == 0 else options.header_rows)
    header, below = rows[start:end], rows[end:]
    if header and (titles := [*preamble, *rows[:start]]):
        data = below[options.skip_rows or 0 :]
        check_titles(titles, header[-1], data, path, is_proven=is_header_of(header[-1], data))
    if header and options.skip_rows is None and below and _is_second_header(below[0], below[1:]):
        raise StepError(
            "ambiguous_header",
            f"Line {below[0].line} of {path} looks like units or a second header, not data. "
            "Set `skip_rows: 1` to leave it out, `header_rows: 2` if it is part of the header, "
            "`header_line` if it is the header, or `skip_rows: 0` if it is data.",
        )
    above = rows[: end + (options.skip_rows or 0)]
    names = _name_fields(header, rows[len(above) :], options, path)
    return Layout(tuple(names), tuple(header), above[-1].last_line + 1 if above else rows[0].line)


def _usual_width(rows: Sequence[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width))


def _find_value_columns(rows: Sequence[Row], wanted: Callable[[int], bool]) -> Iterator[int]:
    """Yield the indexes of the wanted columns that hold numbers or dates, allowing for a few bad values."""
    rows = rows[:HEADER_SAMPLE_ROWS]
    for index in filter(wanted, range(_usual_width(rows) if rows else 0)):
        cells = [cell for row in rows if not is_missing(cell := row.cell(index))]
        if cells and sum(map(is_value, cells)) >= 0.75 * len(cells):
            yield index


def _stands_above_values(row: Row, below: Sequence[Row], is_sought: Callable[[str], bool]) -> bool:
    """Whether the row has such a cell above a column that holds values."""
    return next(_find_value_columns(below, lambda index: is_sought(row.cell(index))), None) is not None


def is_header_of(row: Row, below: Sequence[Row]) -> bool:
    """Whether the row has words, and no values, above the columns that hold values."""
    return not _stands_above_values(row, below, is_value) and _stands_above_values(row, below, is_label)


def _is_second_header(row: Row, below: Sequence[Row]) -> bool:
    units = all(re.fullmatch(r"\(\D*\)|\[\D*\]|[-=]*", cell) for cell in row.cells) and len(row.cells) > 1
    whole = not below or len(row.cells) == _usual_width(below)
    return whole and (units or (is_header_of(row, below) and not _is_bad_row(row, below)))


def _is_bad_row(row: Row, below: Sequence[Row]) -> bool:
    """Whether a row looks like data with one bad value, and not like a row of units."""
    columns = list(_find_value_columns(below, lambda _: True))
    words = [row.cell(index) for index in columns if is_label(row.cell(index))]
    others = [index for index in range(len(row.cells)) if index not in columns]
    filled = [index for index in others if all(other.cell(index) for other in below[:HEADER_SAMPLE_ROWS])]
    if len(columns) > 1 or not filled or _UNIT.fullmatch(words[0]):
        return False
    return all(not is_missing(cell := row.cell(index)) and not _UNIT.fullmatch(cell) for index in filled)


def _is_data(row: Row, below: Sequence[Row]) -> bool:
    values = [cell for cell in row.cells if is_value(cell)]
    years = all(re.fullmatch(r"(19|20)\d\d", cell) for cell in values)
    if len(values) > 1 and years and all(int(b) - int(a) == 1 for a, b in pairwise(values)):
        return False
    return bool(values) and not _stands_above_values(row, below, is_label)


def _find_header(rows: Sequence[Row], options: FileOptions, path: str) -> int:
    later = rows[len(rows) // 2 :]
    width = _usual_width([row for row in later if row.filled > 1] or later)
    columns = zip_longest(*(row.cells[:width] for row in later), fillvalue="")
    used = [index for index, cells in enumerate(columns) if 2 * cells.count("") <= len(later)]

    def is_title(row: Row, below: Sequence[Row]) -> bool:
        if row.filled == 1 and row.cells[0]:
            return len(row.cells) < width or len(used) > 1
        if row.filled == 1:
            return len(used) > 2
        remark = re.match(r"#.|.*:$", row.cells[0]) and not all(cell.endswith(":") for cell in row.cells)
        return bool(remark and below and (len(row.cells) != width or not is_header_of(row, below[:1])))

    def is_full(row: Row) -> bool:
        fits = not any(row.cells[width:]) and len(row.cells) > max(used, default=0)
        return fits and 2 * row.filled > len(used) and bool(not used or row.cell(used[-1]))

    def follows_gap(index: int) -> bool:
        return index > 0 and rows[index].line > rows[index - 1].last_line + 1

    def is_proven(index: int) -> bool:
        return is_full(rows[index]) and is_header_of(rows[index], rows[index + 1 :])

    top = range(min(len(rows), HEADER_SAMPLE_ROWS))
    first = next((index for index in top if not is_title(rows[index], rows[index + 1 :])), 0)
    # A row that might be a title is skipped if there is a better header below it.
    maybe_title = next((index for index in top[:first] if rows[index].filled > 1), first)
    if not is_full(rows[first]):
        full = next((index for index in top[first:] if is_full(rows[index])), None)
        if full is not None and not _is_data(rows[full], rows[full + 1 :]):
            if is_proven(full) or (follows_gap(full) and len(rows[first].cells) < width):
                first = full
            elif len(rows[first].cells) < width:
                raise refuse_ambiguous_header(rows[first], rows[full], path)
    if maybe_title < first and is_full(rows[maybe_title]) and not is_proven(first) and not follows_gap(first):
        raise refuse_ambiguous_header(rows[maybe_title], rows[first], path)
    for index in top[first + 2 :]:
        # Export details can be as wide as the table. They end with a blank line, above the real header.
        if follows_gap(index) and is_proven(index) and not _same_cells(rows[index], rows[first]):
            raise refuse_ambiguous_header(rows[first], rows[index], path)
    if _is_data(rows[first], rows[first + 1 :]) and options.header_rows == 1:
        raise StepError(
            "ambiguous_header",
            f"Line {rows[first].line} of {path} looks like data, not a header. Set `header_line` to the "
            "header's line, or to 0 if there is none, and name the columns with `column_names`.",
        )
    if options.header_rows > 1 and first and not follows_gap(first) and rows[first - 1].filled > 1:
        # The upper row of a multi-row header is often sparse, like a title.
        return first - 1
    if options.header_rows > 1 or options.skip_rows is not None:
        return first
    return _skip_wide_titles(rows, first, path)


def _skip_wide_titles(rows: Sequence[Row], first: int, path: str) -> int:
    """Return the header's index, skipping a title that fills as many cells, as it can in a narrow table."""
    below = rows[first + 1 :][:HEADER_SAMPLE_ROWS]
    if not (other_header := find_other_header(rows[first], below)) or _is_second_header(below[0], below[1:]):
        return first
    index = rows.index(other_header)
    is_widest = all(row.filled < other_header.filled for row in rows[first:index])
    if is_widest and is_clearly_header(other_header, below):
        return index
    raise refuse_ambiguous_header(rows[first], other_header, path)


def _same_cells(one: Row, other: Row) -> bool:
    return list(map(fold_name, one.cells)) == list(map(fold_name, other.cells))


def refuse_ambiguous_header(one: Row, other: Row, path: str) -> StepError:
    message = f"The header of {path} could be line {one.line} or line {other.line}. Set `header_line`."
    return StepError("ambiguous_header", message)


def _join_header(header: Sequence[Row]) -> list[str]:
    """Join header rows into names. An upper heading also covers the blanks to its right, as if merged."""
    names = []
    spans = [""] * len(header[:-1])
    for index in range(max((len(row.cells) for row in header), default=0)):
        last = header[-1].cell(index)
        spans = [row.cell(index) or (span if last else "") for row, span in zip(header, spans, strict=False)]
        names.append(" ".join(" ".join([*spans, last]).splitlines()).strip())
    return [re.sub(" +", " ", name) for name in names] if len(header) > 1 else names


def _name_fields(header: Sequence[Row], body: Sequence[Row], options: FileOptions, path: str) -> list[str]:
    names = _join_header(header) or [""] * _usual_width(body or [Row(0, 0, ())])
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
    if named <= width < len(names) or (width > len(names) and spare and (len(body) > 1 or len(names) == 1)):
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
