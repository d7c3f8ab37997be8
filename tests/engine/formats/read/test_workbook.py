import io
import random
import re
from datetime import date, datetime
from xml.etree import ElementTree
from zipfile import ZipFile

import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.engine.formats.read import workbook
from apps.engine.formats.read.xlsx import archive
from tests.engine.formats.read.loader import load, refusal
from tests.engine.formats.read.workbooks import rewrite, save

ROWS = [["name", "n"], ["Ann", 1], ["Bo", 2]]


def test_cells_keep_their_meaning():
    row = [7.0, "01569", 1.234, date(2024, 3, 4), datetime(2024, 3, 4, 2, 30), True]
    loaded = load(save([list("abcdef"), row]), decimal_mark=",")
    assert loaded.kinds == ["integer", "text", "decimal", "date", "timestamp", "boolean"]
    assert loaded.rows == [["7", "01569", "1.234", "2024-03-04", "2024-03-04 02:30:00", "t"]]


def test_a_table_may_stand_anywhere_under_a_title():
    loaded = load(save([["Report"], [], *ROWS], at=(2, 3)))
    assert (loaded.names, loaded.rows, loaded.lines) == (["name", "n"], [["Ann", "1"], ["Bo", "2"]], [6, 7])


def test_a_sheet_is_parsed_once_for_a_new_table(monkeypatch):
    monkeypatch.setattr(workbook, "BATCH_CELLS", 100)
    rows = [["Report"], ["name", "n"], *([f"n{n}", n] for n in range(35)), ["name", "n"], ["Cy", "#DIV/0!"]]
    rows[3][1], rows[30][1] = "1,234", "0,5"
    files = save(rows, finish=lambda _, sheet: sheet.write_formula("B39", "=1/0", None, "#DIV/0!"))
    files["b.xlsx"] = save(ROWS)["a.xlsx"]
    expected = load(files, "decimal")
    make, parsed = workbook._make_batch, []
    monkeypatch.setattr(
        workbook, "_make_batch", lambda cells, *rest: parsed.extend(cells.lines) or make(cells, *rest)
    )

    loaded = load(files)

    assert len(parsed) == 39
    assert (loaded.rows[1], loaded.rejects) == (["n1", "1.234"], [(39, "cell_error")])
    assert (loaded.lines, len(loaded.rows)) == (expected.lines, 37)
    assert [note.text for note in loaded.monitor.messages] == [
        note.text for note in expected.monitor.messages
    ]


def test_totals_are_not_loaded_as_data():
    assert "`footer_rows: 1`" in refusal(save([*ROWS, ["Total", 3]]))


@pytest.mark.parametrize("rows", [[["a", 950], ["b", "1.234"]], [["0,75", "1.234"], ["19,99", "2.345"]]])
def test_text_with_a_point_is_ambiguous_beside_numbers_or_decimal_commas(rows):
    files = save([["x", "n"], *rows])

    assert "decimal_mark" in refusal(files)
    assert "1234" in [n for _, n in load(files, decimal_mark=",").rows]


def test_a_sheet_must_be_named_when_several_hold_data():
    assert len(load(save(ROWS, finish=lambda book, _: book.add_worksheet("Blank"))).rows) == 2
    files = save(ROWS, finish=lambda book, _: book.add_worksheet("More").write_column(0, 0, ["x", 5]))
    assert "Set `sheet` to one of: Data, More" in refusal(files)
    assert load(files, sheet="more").rows == [["5"]]
    assert "no sheet named Other" in refusal(files, sheet="Other")


def test_an_error_cell_rejects_its_row():
    files = save([*ROWS, ["Cy"]], finish=lambda _, sheet: sheet.write_formula("B4", "=1/0", None, "#DIV/0!"))
    loaded = load(files)
    assert (loaded.kinds, loaded.rejects) == (["text", "integer"], [(4, "cell_error")])
    assert load(files, null_values=["#DIV/0!"]).rows[-1] == ["Cy", None]


def test_a_formula_without_a_result_is_not_taken_for_null():
    files = rewrite(save([*ROWS, ["Cy", "=1+2"]]), rb"</f><v>0</v>", b"</f><v/>")
    assert "cell B4" in refusal(files)


def test_merged_headings_join_the_names_below():
    def merge(book, sheet):
        sheet.merge_range("A1:A2", "Region")
        sheet.merge_range("B1:C1", "Sales")

    loaded = load(save([[], [None, "Q1", "Q2"], ["North", 1, 2]], finish=merge))
    assert (loaded.names, loaded.rows) == (["Region", "Sales Q1", "Sales Q2"], [["North", "1", "2"]])


@pytest.mark.parametrize("size", [b"A1", b"A1:B2", b"A1:XFD1048576"])
def test_the_size_that_a_sheet_states_is_ignored(size):
    files = save(
        ROWS, finish=lambda book, sheet: sheet.write_blank("Z900000", None, book.add_format({"bold": 1}))
    )
    files = rewrite(files, rb'<dimension ref="[^"]*"', b'<dimension ref="%s"' % size)
    assert load(files).rows == [["Ann", "1"], ["Bo", "2"]]


def test_a_column_may_begin_far_down_where_there_is_no_header():
    files = save([[1]] * 300 + [[2, "x"]])

    assert load(files, header_line=0).rows[-1] == ["2", "x"]


@pytest.mark.parametrize("names", [["Prices"], ["Prices", "Archive"]])
def test_a_chart_sheet_changes_nothing(names):
    stream = io.BytesIO()
    with xlsxwriter.Workbook(stream) as book:
        for price, name in enumerate(names):
            book.add_worksheet(name).write_column(0, 0, ["price", price])
        chart = book.add_chart({"type": "bar"})
        chart.add_series({"values": "=Prices!$A$2:$A$2"})
        book.add_chartsheet("Chart").set_chart(chart)
    files = {"a.xlsx": stream.getvalue()}

    assert load(files, sheet="Prices" if names[1:] else None).rows == [["0"]]
    assert f"one of: {', '.join(names)}." in refusal(files, sheet=None if names[1:] else "Chart")


def test_formulas_that_were_all_saved_as_zero_are_not_taken_for_zero():
    def calculate(book, sheet):
        sheet.write_formula("B2", "=1", None, 1)

    rows = [*ROWS, ["Cy", "=B2-1"]]

    assert load(save(rows)).rejects == [(4, "cell_error")]
    assert load(save(rows), footer_rows=1).rejects == []
    assert load(save(rows, finish=calculate)).rows[-1] == ["Cy", "0"]


@pytest.mark.parametrize("options", [{}, {"constant_memory": True}], ids=["shared", "inline"])
def test_text_arrives_as_it_was_typed(options, tmp_path):
    texts = [" a ", "a\r\nb", "<&>", "_x000D_", "\x01", "😀"]
    with xlsxwriter.Workbook(tmp_path / "a.xlsx", options) as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["text", *texts])
        sheet.write_rich_string(len(texts) + 1, 0, "in ", book.add_format({"bold": 1}), "runs")
    files = rewrite({"a.xlsx": (tmp_path / "a.xlsx").read_bytes()}, b"</si>", b"<rPh><t>guide</t></rPh></si>")

    files = rewrite(files, "😀".encode(), b"_xD83D__xDE00_")

    assert load(files).rows == [[text] for text in [*texts, "in runs"]]


def test_tags_may_have_a_prefix():
    files = rewrite(save(ROWS), rb"<(/?)(worksheet|sheetData|row|c|v|sst|si|t)\b", rb"<\1x:\2")
    files = rewrite(files, rb'(<x:\w+) (xmlns="[^"]*")', rb'\1 \2 xmlns:x="urn:sheet"')

    assert load(files).rows == [["Ann", "1"], ["Bo", "2"]]


TEXTS = ["a > b & c", " é東 ", ' r="12"', "x\r\ny", "]]>"]
MIXED = [["n", "text", "x"], *([n, TEXTS[n % 5], n / 8 if n % 3 else None] for n in range(1, 25))]


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (rb'(r|t)="([A-Zs]\w*)"', rb"\1 = '\2'"),
        (rb"<(c|si)\b", rb'\n <!-- <c/> - --><?skip <v>?><\1 note=">" '),
        (rb"a &gt; b &amp;", rb"<![CDATA[a > b &]]>"),
        (rb"a &gt; b", rb"a > &#98;"),
        (rb"(?s)^.*UTF-8.*", lambda found: found[0].decode().replace("UTF-8", "UTF-16").encode("utf-16")),
    ],
)
@pytest.mark.parametrize("chunk_bytes", [487, 64_000])
def test_any_spelling_of_the_xml_gives_the_same_rows(pattern, replacement, chunk_bytes, monkeypatch):
    monkeypatch.setattr(archive, "FIRST_CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(archive, "CHUNK_BYTES", chunk_bytes)

    loaded = load(rewrite(save(MIXED), pattern, replacement), "text")

    assert loaded.rows == [[str(n), text, x and f"{x:g}"] for n, text, x in MIXED[1:]]
    assert loaded.lines == list(range(2, 26))


def test_a_style_that_is_written_in_two_forms_counts_once():
    forms = rb"<mc:Choice>\g<0></mc:Choice><mc:Fallback>\g<0></mc:Fallback>"
    wrapped = rb'<mc:AlternateContent xmlns:mc="mc">' + forms + rb"</mc:AlternateContent>"
    files = rewrite(save([["n", "day"], [7, date(2024, 1, 31)]]), rb"<xf [^>]*/>", wrapped)

    assert load(files).rows == [["7", "2024-01-31"]]


def test_a_damaged_sheet_is_refused_exactly_where_an_xml_parser_refuses_it():
    files, chance = save(MIXED), random.Random(1)
    sheet = ZipFile(io.BytesIO(files["a.xlsx"])).read("xl/worksheets/sheet1.xml")
    places = [found.start() for found in re.finditer(rb"<c |</(?:row|v|worksheet)>", sheet)]
    for _ in range(60):
        at, slip = chance.choice(places), chance.choice([b"<", b"&", b"\x02", b"</v>", b"<v>", b"<!--", b" "])
        damaged = sheet[:at] + slip + sheet[at + chance.choice([0, 0, 4]) :]
        changed = rewrite(files, rb"(?s)^.*<worksheet .*", lambda _, damaged=damaged: damaged)
        try:
            ElementTree.fromstring(damaged)
        except ElementTree.ParseError:
            assert "not well formed" in refusal(changed, "text")
        else:
            assert len(load(changed, "text").rows) == 24


def test_a_header_is_found_below_many_titles():
    assert load(save([[f"Note {n}"] for n in range(250)] + ROWS)).rows == [["Ann", "1"], ["Bo", "2"]]


def test_one_long_text_in_many_cells_counts_for_each():
    assert "expands past" in refusal(save([["x" * 32_000] * 100] * 100))


def test_cells_need_not_state_their_places():
    files = rewrite(save(ROWS), rb'<c r="\w+"', b"<c")
    assert load(files).rows == [["Ann", "1"], ["Bo", "2"]]


def test_another_kind_of_file_is_refused():
    assert "not an xlsx workbook" in refusal({"a.xlsx": "a,b\n1,2\n"})


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.decimals(-(10**9), 10**9, places=3), min_size=1))
def test_numbers_arrive_as_they_were_typed(numbers):
    loaded = load(save([["x"], *([float(number)] for number in numbers)]))
    assert [type(numbers[0])(text) for [text] in loaded.rows] == numbers
