import pytest

from tests.engine.formats.read.loader import load, refusal

CLEAN = "id,name,amount\n1,Ann,1.5\n2,Bob,20.25\n3,Cy,3.5\n"
ROWS = [["1", "Ann", "1.5"], ["2", "Bob", "20.25"], ["3", "Cy", "3.5"]]
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\r\n"),
        CLEAN.replace("\n", "\n\n,,\n  \n"),
        f"{HEADER},\n{BODY}",
        HEADER + "\n" + BODY.replace("\n", ",\n"),
        " id , name,amount \n" + BODY,
        "\ufeff" + CLEAN,
        "sep=:\n" + CLEAN.replace(",", ":"),
        "Sales\n" + CLEAN,
        "Sales,,\n,,\n" + CLEAN,
        "Sales, first quarter\n" + CLEAN,
        "Sales, first quarter\n" + CLEAN.replace(",", ";"),
        "Report:,Sales,\nExported:,2024-03-10,\n" + CLEAN,
        "Report,Sales\nExported,2024-03-10\n\n" + CLEAN,
        "# made by hand, twice, today\n" + CLEAN,
        "\n" * 500 + CLEAN,
        CLEAN.replace("2,Bob", "\ufeffID,Name,Amount\n2,Bob"),
        CLEAN + "\x1a",
    ],
    ids=lambda content: repr(content[:30]),
)
def test_a_file_as_people_save_it_gives_the_clean_result(content):
    loaded = load(content)

    assert (loaded.names, loaded.rows, loaded.rejects) == (["id", "name", "amount"], ROWS, [])


@pytest.mark.parametrize(
    ("content", "line", "options"),
    [
        (CLEAN + "Total,,25.25\n", 5, {"footer_rows": 1}),
        (CLEAN + ",Grand total,25.25\n", 5, {"footer_rows": 1}),
        (CLEAN + ",,25.25\n", 5, {"footer_rows": 1}),
        (CLEAN + "\nSource: the ledger,,\n", 6, {"footer_rows": 1}),
        (f"{HEADER}\n,,EUR\n{BODY}", 2, {"skip_rows": 1}),
        (f"{HEADER}\n--,----,------\n{BODY}", 2, {"skip_rows": 1}),
        ("Who,Which,What\n" + CLEAN, 2, {"header_line": 2}),
        (BODY, 1, {"header_line": 0, "column_names": ["id", "name", "amount"]}),
    ],
)
def test_a_row_that_may_not_be_data_names_its_line_and_the_option_to_set(content, line, options):
    message = refusal(content)

    assert f"Line {line} of data.csv" in message
    assert next(iter(options)) in message
    assert load(content, **options).rows == ROWS


def test_rows_that_only_look_like_totals_or_units_can_be_loaded():
    content = "company,sales\nShell,unknown\nBP,2\nEni,3\nOMV,4\nTotal,5\n"

    assert len(load(content, skip_rows=0, footer_rows=0).rows) == 5


@pytest.mark.parametrize(("label", "is_noted"), [("All", True), ("All regions", True), ("Allen", False)])
def test_a_last_row_that_may_be_totals_is_loaded_and_noted(label, is_noted):
    loaded = load(f"name,bits\nRead,1\nWrite,2\n{label},3\n")

    assert len(loaded.rows) == 3
    assert str(loaded.monitor.messages).count("line 4, may be totals") == is_noted


def test_subtotals_are_rejected():
    loaded = load("name,amount\nAnn,1\nSubtotal,1\nBob,2\nTotal,3\n", footer_rows=1)

    assert (loaded.rows, loaded.rejects) == ([["Ann", "1"], ["Bob", "2"]], [(3, "totals_row")])


def test_a_footer_may_be_ragged_and_span_batches(small_blocks):
    content = "a,b\n" + "1,2\n" * 3000 + ("x" * 3000 + "\n") * 5 + "Total,6000\n"

    loaded = load(content, footer_rows=6)

    assert (len(loaded.rows), loaded.rejects) == (3000, [])


def test_a_header_of_two_rows_is_joined():
    content = ",Sales,,Costs,\nshop,Q1,Q2,Q1,Q2\nA,1,2,3,4\nB,5,6,7,8\n"

    assert "header_rows" in refusal(content)
    assert load(content, header_rows=2).names == ["shop", "Sales Q1", "Sales Q2", "Costs Q1", "Costs Q2"]


def test_details_as_wide_as_the_table_are_not_taken_for_it():
    assert "line 1 or line 4" in refusal("Report,Sales\nDay,2024-03-10\n\nname,amount\nAnn,1\nBob,2\n")


def test_a_header_narrower_than_its_rows_is_not_taken_for_a_title():
    assert "line 1 or line 2" in refusal("name,city\nAnn,Paris,FR\nBob,Rome,IT\n")


def test_a_second_header_in_another_order_is_refused():
    assert "Line 5" in refusal(CLEAN + "amount,name,id\n4.5,Di,4\n")


@pytest.mark.parametrize(
    ("content", "names", "rows"),
    [
        ("country,2023,2024\nNO,1,2\n", ["country", "2023", "2024"], [["NO", "1", "2"]]),
        (",value\n0,a\n1,b\n", ["column_1", "value"], [["0", "a"], ["1", "b"]]),
        ("#,name\n1,a\n2,b\n", ["#", "name"], [["1", "a"], ["2", "b"]]),
        ("a,b,c\nx,,\ny,,\n", ["a", "b", "c"], [["x", None, None], ["y", None, None]]),
        ("name\nAnn\nLee, Bob\nCy\n", ["name"], [["Ann"], ["Lee, Bob"], ["Cy"]]),
        ("amount\n1,5\n2,25\n", ["amount"], [["1.5"], ["2.25"]]),
        ("a,b\n", ["a", "b"], []),
    ],
)
def test_unusual_tables_keep_their_header_and_rows(content, names, rows):
    loaded = load(content)

    assert (loaded.names, loaded.rows, loaded.rejects) == (names, rows, [])


def test_a_single_column_rejects_its_repeated_header():
    assert load("word\na\nword\nb\n").rejects == [(3, "repeated_header")]


def test_two_possible_separators_need_the_option():
    assert "`separator`" in refusal("a,b;c\nd,e;f\n")
    assert load("a,b;c\nd,e;f\n", separator=";").rows == [["d,e", "f"]]


def test_a_late_value_in_a_column_with_no_name_is_not_dropped():
    assert load("a,b,\n" + "1,2,\n" * 300 + "1,2,3\n").rejects == [(302, "ragged_row")]


@pytest.mark.parametrize("count", [10, 40, 400])
@pytest.mark.parametrize("note", ["# note {}", '# note, {}, "a, b', "Note {}", "Note {},,"])
@pytest.mark.parametrize("separator", [",", ";"])
def test_a_header_is_found_below_any_number_of_comments(note, count, separator):
    content = "".join(f"{note.format(n)}\n" for n in range(count)) + CLEAN
    loaded = load(content.replace(",", separator))

    assert (loaded.names, loaded.rows, loaded.rejects) == (["id", "name", "amount"], ROWS, [])
    assert f"the header is on line {count + 1}" in loaded.monitor.messages[0].text


@pytest.mark.parametrize("count", [40, 400])
def test_many_details_above_the_header_need_the_option(count):
    content = "Setting,Value\n" + "".join(f"key {n},{n}\n" for n in range(count)) + CLEAN

    assert f"line 1 or line {count + 2}. Set `header_line`" in refusal(content)
    assert load(content, header_line=count + 2).rows == ROWS


@pytest.mark.parametrize("tags", ["red;blue", "red|blue"])
def test_another_separator_in_later_values_starts_no_table(tags):
    loaded = load("name,tags\n" + "ann,red\n" * 300 + f"bob,{tags}\n" * 9)

    assert (loaded.names, len(loaded.rows)) == (["name", "tags"], 309)


def test_a_long_list_is_not_taken_for_comments():
    assert len(load("colour\n" + "#ff0000\n" * 100 + "red, dark\nblue\n").rows) == 102


def test_names_may_differ_only_in_case():
    assert load("t,T\nsale,1\n").names == ["t", "T"]
