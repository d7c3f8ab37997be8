"""Finds a header below more title or comment lines than the normal search covers."""

from collections.abc import Sequence
from statistics import median

from apps.engine.errors import StepError
from apps.engine.formats.read.cells import Row, is_value
from apps.engine.formats.read.header import HEADER_SAMPLE_ROWS, is_header_of, refuse_ambiguous_header
from apps.engine.formats.read.titles import is_comment

MIN_PREAMBLE_ROWS = 5
# Comments do not count.
MAX_PREAMBLE_ROWS = 1_000


def may_have_preamble(rows: Sequence[Row]) -> bool:
    return any(row.filled <= 2 or is_comment(row.cells[0]) for row in rows[:MIN_PREAMBLE_ROWS])


def find_late_header(rows: Sequence[Row], path: str) -> int | None:
    """Return the line of the first row of words that starts a table unlike all the rows above it."""
    remarks = [row for row in rows[:MIN_PREAMBLE_ROWS] if not is_comment(row.cells[0])]
    # For each field count, the most filled cells in any row above.
    fullest = {len(row.cells): row.filled for row in sorted(remarks, key=lambda row: row.filled)}
    for index, row in enumerate(rows[MIN_PREAMBLE_ROWS:], MIN_PREAMBLE_ROWS):
        below = rows[index + 1 : index + 1 + HEADER_SAMPLE_ROWS]
        if row.filled > fullest.get(len(row.cells), 1) and _starts_table(row, below, remarks):
            is_proven = is_header_of(row, below)
            if not remarks or (is_proven and all(remark.filled == 1 for remark in remarks)):
                return row.line
            if index >= HEADER_SAMPLE_ROWS and (is_proven or len(below) >= MIN_PREAMBLE_ROWS):
                raise refuse_ambiguous_header(rows[0], row, path)
            return None
        if not is_comment(row.cells[0]):
            remarks.append(row)
            fullest[len(row.cells)] = max(row.filled, fullest.get(len(row.cells), 1))
    return None


def _starts_table(row: Row, below: Sequence[Row], remarks: Sequence[Row]) -> bool:
    if any(map(is_value, row.cells)) or (is_comment(row.cells[0]) and not is_header_of(row, below[:1])):
        return False
    if not below:
        return not remarks
    alike = [other for other in below if len(other.cells) == len(row.cells) and other.filled > 1]
    if below[0] not in alike or 3 * len(alike) < 2 * len(below):
        return False
    usual = median(remark.filled for remark in remarks) if remarks else 0
    return median(other.filled for other in alike) > usual


def check_not_all_comments(lines: Sequence[str], path: str) -> None:
    if len(lines) >= HEADER_SAMPLE_ROWS and all(is_comment(line) or line.isspace() for line in lines):
        message = f"The first {len(lines):,} lines of {path} look like comments, with no header below."
        raise StepError("ambiguous_header", f"{message} Set `header_line`.")
