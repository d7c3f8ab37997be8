"""A number under a date or time format arrives as the timestamp or duration that it represents."""

import random
import re
from datetime import datetime, timedelta
from fractions import Fraction

import pytest

from apps.engine.formats.read.xlsx.serials import FormatKind, read_format
from tests.engine.formats.read.loader import load
from tests.engine.formats.read.workbooks import rewrite, save

DATES = [14, 15, 17, 27, 31, 57, "yyyy", "mmm", "[$-F800]dddd\\, mmmm dd", 'yyyy"年"m"月"', "[Red]d/m/yy;@"]
MOMENTS = [22, "yyyy-mm-dd hh:mm:ss.000", "m/d/yy h:mm AM/PM"]
TIMES = [18, 20, 21, 33, 45, 47, "h:mm", "hh:mm:ss.00", "[$-409]h:mm AM/PM;@", 'h"h"mm']
DURATIONS = [46, "[h]:mm", "[mm]:ss", "[ss].00", "[h]:mm;[Red]-[h]:mm"]
EDGES = [
    -1e9,
    -1673,
    -1,
    -0.0625,
    -1e-12,
    0,
    0.5,
    1 - 1e-12,
    1,
    1.25,
    59,
    60,
    60.5,
    61,
    2958465,
    2958466,
    1e20,
]


def read(serials, format, *, from_1904=False, into="text"):
    def fill(book, sheet):
        style = book.add_format({"num_format": format})
        for row, serial in enumerate(serials, 1):
            sheet.write_number(row, 0, serial, style)

    files = save([["at"]], finish=fill, date_1904=from_1904)
    # The library defines the East Asian formats as General, where Excel leaves them to the reader.
    files = rewrite(files, rb'<numFmt numFmtId="\d\d" [^>]*>', b"")
    return load(files, into, header_line=1, skip_rows=0, footer_rows=0)


def count_days(text, from_1904):
    if found := re.fullmatch(r"(-?)(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)", text):
        seconds = int(found[2]) * 3600 + int(found[3]) * 60 + Fraction(found[4])
        return (-seconds if found[1] else seconds) / 86400
    moment = datetime.fromisoformat(text)
    assert moment.year >= (1904 if from_1904 else 1900)
    epoch = datetime(1899, 12, 31 if moment < datetime(1900, 3, 1) else 30)
    since = moment - (datetime(1904, 1, 1) if from_1904 else epoch)
    return Fraction(since // timedelta(microseconds=1), 86400 * 10**6)


@pytest.mark.parametrize("from_1904", [False, True])
@pytest.mark.parametrize("format", DATES + MOMENTS + TIMES + DURATIONS)
def test_every_serial_number_is_exact_or_rejected(format, from_1904):
    draw = random.Random(str(format)).uniform
    drawn = [draw(-reach, reach) for reach in (1, 400, 50_000, 3e6) for _ in range(10)]
    serials = [float(f"{serial:.16g}") for serial in EDGES + drawn]

    loaded = read(serials, format, from_1904=from_1904)

    for [text], line in zip(loaded.rows, loaded.lines, strict=True):
        assert abs(count_days(text, from_1904) - Fraction(serials[line - 2])) * 86_400_000 <= Fraction(1, 2)
    assert len(loaded.rows) + len(loaded.rejects) == len(serials)
    for line, _ in loaded.rejects:
        assert format not in DURATIONS
        assert not (0 if from_1904 else 61) <= serials[line - 2] < 2957000
        assert format not in TIMES or serials[line - 2] > 2957000


@pytest.mark.parametrize(
    ("serial", "format", "from_1904", "text"),
    [
        (-0.0625, "h:mm", True, "-01:30:00"),
        (1.25, "h:mm", False, "30:00:00"),
        (45000.5, "h:mm", False, "2023-03-15 12:00:00"),
        (0.5, 22, False, "12:00:00"),
        (0, 14, True, "1904-01-01"),
        (59, 14, False, "1900-02-28"),
        (45000, 31, False, "2023-03-15"),
        (45000.5, "yyyy-mm-dd hh:mm:ss+00:00", False, "2023-03-15 12:00:00"),
        (45000.5, "yyyy-mm-dd hh:mm:ss.000+0000", False, "2023-03-15 12:00:00"),
        (45000, "yyyy-mm-dd 00:00:00.000", False, "2023-03-15"),
        (0.5, "hh:00", False, "12:00:00"),
        (0.5, r"hh\:00", False, "12:00:00"),
        (45000, 'dd.mm.yyyy 00":"00', False, "2023-03-15"),
        (1230, "00:00", False, "1230"),
        (1230, r"00\:00", False, "1230"),
        (45000, '0.0 "days"', False, "45000"),
        (45000, "0.00E+00", False, "45000"),
        (45000, "[$USD] #,##0;[Red]General", False, "45000"),
    ],
)
def test_the_format_says_what_a_number_is(serial, format, from_1904, text):
    assert read([serial], format, from_1904=from_1904).rows == [[text]]


def test_a_run_of_zeros_in_a_format_is_read_in_one_pass():
    assert read_format("0" * 500_000) is FormatKind.NUMBER


def test_a_day_that_does_not_exist_rejects_only_its_row():
    loaded = read([45000, -1673, 0, 60], "yyyy-mm-dd", into=None)

    assert (loaded.kinds, loaded.rows) == (["date"], [["2023-03-15"]])
    assert loaded.rejects == [(3, "cell_error"), (4, "cell_error"), (5, "cell_error")]


@pytest.mark.parametrize(
    ("stored", "text"),
    [
        ("1895-06-02T00:00:00", "1895-06-02"),
        ("2024-03-04T02:29:59.99999999", "2024-03-04 02:30:00"),
        ("14:30:00.500", "14:30:00.5"),
    ],
)
def test_dates_may_be_stored_as_text(stored, text):
    files = rewrite(save([["at"], [7]]), b"><v>7<", f' t="d"><v>{stored}<'.encode())

    assert load(files, "text").rows == [[text]]
