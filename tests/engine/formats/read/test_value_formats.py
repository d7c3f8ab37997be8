import pytest

from tests.engine.formats.read.loader import load, refusal


def column_of(values):
    return "value\n" + "".join(f'"{value}"\n' for value in values)


def read(values, into=None, **options):
    loaded = load(column_of(values), into, header_line=1, skip_rows=0, **options)
    return loaded, [row[0] for row in loaded.rows]


@pytest.mark.parametrize(
    ("written", "kind", "expected"),
    [
        (["9007199254740993", "-1", "NA"], "integer", ["9007199254740993", "-1", None]),
        (["1,234", "1,234,567"], "integer", ["1234", "1234567"]),
        (["0.01233", "9" * 38], "decimal", ["0.01233", "9" * 38]),
        (["1.234", "2.500"], "decimal", ["1.234", "2.500"]),
        (["1,234", "0,5"], "decimal", ["1.234", "0.5"]),
        (["1.234", "1.234,5"], "decimal", ["1234", "1234.5"]),
        (["1 234,5", "(2,5)", "3,5-", "−4"], "decimal", ["1234.5", "-2.5", "-3.5", "-4"]),
        (["1.5e-07", "2"], "float", ["1.5e-7", "2"]),
        (["Yes", "no"], "boolean", ["t", "f"]),
        (["WAHR", "FALSCH"], "boolean", ["t", "f"]),
        (["03/04/2024", "25/04/2024"], "date", ["2024-04-03", "2024-04-25"]),
        (["3/4/2024", "4/25/2024"], "date", ["2024-03-04", "2024-04-25"]),
        (["3 Apr 2024", "April 3rd, 2024", "2024/4/3"], "date", ["2024-04-03"] * 3),
        (["4/25/2024 12:05 AM", "2024-04-25"], "timestamp", ["2024-04-25 00:05:00", "2024-04-25 00:00:00"]),
        (["2024-04-25T01:00:00+02:00"], "timestamptz", ["2024-04-24 23:00:00+00"]),
        (["1:05:00 pm", "09:00:00"], "time", ["13:05:00", "09:00:00"]),
    ],
)
def test_value_formats_are_parsed_with_or_without_a_target(written, kind, expected):
    loaded, values = read(written)

    assert (loaded.kinds, values) == ([kind], expected)
    assert read(written, kind)[1] == expected


@pytest.mark.parametrize(
    "written",
    [
        ["01569", "90210"],
        ["+4930123456"],
        ["12E3"],
        ["NO", "NA"],
        ["F", "F"],
        ["SI"],
        ["NA", "NULL"],
        ["Nan"],
        ["(1)", "(2)"],
        ["192.168.100.200"],
        ["1.2.10"],
        ["1.5", "1,5"],
        ["1,234", "many"],
        ["$5", "€5"],
        ["1e-07", "9007199254740993"],
        ["2024-02-30"],
        ["03/04/2024", "soon"],
        ["2024-03-10 02:30:00.123456789"],
        ["2024-03-10 02:30:00", "2024-03-10 02:30:00Z"],
    ],
    ids=str,
)
def test_a_new_column_is_text_where_another_type_would_lose_something(written):
    loaded, values = read(written)

    assert (loaded.kinds, values) == (["text"], written)


@pytest.mark.parametrize(("late", "kind"), [("1.7", "decimal"), ("007", "text"), ("9" * 20, "decimal")])
def test_a_late_value_of_another_kind_widens_the_guess(late, kind, small_blocks):
    loaded, values = read(["1"] * 3000 + [late])

    assert (loaded.kinds, values[-1]) == ([kind], late)


@pytest.mark.parametrize(
    ("rows", "kind", "expected"),
    [('1,3\n2,""\n3,\n', "text", ["3", "", None]), ('"1","3"\n"2",""\n', "integer", ["3", None])],
)
def test_empty_text_stays_apart_from_null_where_a_new_column_has_both(rows, kind, expected):
    loaded = load(f"id,value\n{rows}")

    assert (loaded.kinds[1], [row[1] for row in loaded.rows]) == (kind, expected)


def test_values_bound_for_text_are_untouched():
    written = ["1,234", " 03/04/2024 ", "NULL", "=1+1"]

    assert read(written, "text")[1] == written


@pytest.mark.parametrize("guessing", [True, False])
@pytest.mark.parametrize(
    ("written", "kind", "option", "expected"),
    [
        (["5", "1,234"], "decimal", {"decimal_mark": ","}, "1.234"),
        (["950", "1.200"], "decimal", {"decimal_mark": ","}, "1200"),
        (["01/01/2024", "03/04/2024"], "date", {"date_order": "mdy"}, "2024-03-04"),
    ],
)
def test_an_ambiguous_value_names_the_line_and_the_option(written, kind, option, expected, guessing):
    into = None if guessing else kind
    message = refusal(column_of(written), into)

    assert "line 3 in column `value` of data.csv" in message
    assert next(iter(option)) in message
    assert read(written, into, **option)[1][1] == expected


def test_a_point_is_ambiguous_where_the_file_suggests_decimal_commas():
    assert "decimal_mark" in refusal("a;b\n1.234;5\n")
    assert load("a;b\n1.234;5.5\n").rows == [["1.234", "5.5"]]


@pytest.mark.parametrize(
    ("early", "late", "kind", "expected"),
    [("1.234", "1.234,5", "decimal", "1234"), ("03/04/2024", "04/25/2024", "date", "2024-03-04")],
)
def test_the_last_row_can_decide_the_format_of_the_first(early, late, kind, expected, small_blocks):
    assert set(read([early] * 3000 + [late], kind)[1][:-1]) == {expected}


def test_late_evidence_against_an_early_format_stops_the_load(small_blocks):
    assert "disagree" in refusal(column_of(["25/04/2024"] + ["03/04/2024"] * 3000 + ["04/25/2024"]), "date")


def test_a_year_of_two_digits_needs_the_option():
    assert "`first_year`" in refusal(column_of(["25/04/49"]), "date")
    dates = read(["25/04/49", "25-Apr-50"], "date", first_year=1950, date_order="dmy")[1]

    assert dates == ["2049-04-25", "1950-04-25"]


def test_a_value_that_goes_against_an_option_is_rejected():
    assert read(["1,5", "1.5"], "decimal", decimal_mark=",")[0].rejects == [(3, "invalid_number")]
    assert read(["1,5", "1.5"], "decimal", decimal_mark=".")[0].rejects == [(2, "invalid_number")]
    assert read(["04/25/2024"], "date", date_order="dmy")[0].rejects == [(2, "invalid_date")]


def test_null_values_can_be_chosen():
    assert read(["-", "NA"], "text", null_values=["-"])[1] == [None, "NA"]
    assert read(["-999", "NA"], "integer", null_values=[-999])[0].rejects == [(3, "invalid_number")]


def test_an_ip_address_is_a_number_only_with_the_option():
    written = ["192.168.100.200", "1.234.567.890"]

    assert (read(written, "integer")[0].rejects, read(written, "integer")[1]) == (
        [(2, "invalid_number")],
        ["1234567890"],
    )
    assert read(written, "integer", decimal_mark=",")[1] == ["192168100200", "1234567890"]


@pytest.mark.parametrize(
    ("content", "settled"),
    [
        ("a;b\n25/03/2024;1,5\n", {"date_order": "dmy", "decimal_mark": ","}),
        ("a,b\n25/03/2024,03/25/2024\n", {}),
        ("a,b\n2024-03-25,1\n", {}),
        ("a;b, c;d\nx;y;z\n", {"separator": ";"}),
    ],
)
def test_a_reader_reports_the_options_that_it_detected(content, settled):
    assert load(content).settled == settled
