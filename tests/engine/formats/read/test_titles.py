import random

import pytest

from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read.delimited import open_delimited
from tests.engine.formats.read.loader import load, refusal, source_file
from tests.engine.formats.read.workbooks import save

WORDS = ["red", "blue", "green", "pink", "teal", "gold", "grey", "lime", "navy", "plum", "rust", "sand"]
VALUES = [
    lambda chance: chance.choice(WORDS),
    lambda chance: chance.choice([*WORDS, "7", "12"]) + "x" * chance.randrange(2),
    lambda chance: " ".join(chance.sample(WORDS, chance.randint(1, 4))).capitalize(),
    lambda chance: f"{chance.choice(WORDS)}{chance.randrange(999)}@example.com",
    lambda chance: f"#{chance.randrange(16**6):06x}",
    lambda chance: f"{chance.choice(WORDS)}: {chance.randrange(999)}",
    lambda chance: f"{chance.choice(WORDS)} {chance.randrange(1990, 2030)}",
    lambda chance: f"A-{chance.randrange(9999)}",
    lambda chance: f"2024-03-{chance.randint(10, 28)}",
    lambda chance: str(chance.randrange(9999)),
]
TITLES = [
    "Customers\n\n",
    "Customer list\n",
    "Our best customers\n",
    "Acme Ltd\nExported 2024-03-10\n",
    "Sales\n2024-03-10\n",
    "Kunden\nStand: 10.03.2024\n\n",
    "Acme Ltd\nAll of our customers\n\n",
    "# made by hand\n#\n#twice\n",
    "# a note\n" * 50,
]


@pytest.mark.parametrize("mark", ";|\t,")
@pytest.mark.parametrize("plain", [0, 1, 3, 8, 60, 400])
def test_one_column_whose_later_values_hold_a_separator_keeps_every_row(mark, plain):
    values = [f"tag{n}" for n in range(plain)] + [f"a{n}{mark}b{n}" for n in range(40)]
    content = "\n".join(["tags", *values, ""])

    message = refusal(content)

    assert f"line 1 or line {plain + 2}" in message
    assert "`header_line`" in message
    assert load(content, header_line=1).rows == [[value] for value in values]


def test_a_column_that_starts_late_takes_no_rows_for_titles():
    rows = [["guest", ""], ["Ann", ""], ["Bob", "vegan"], ["Cy", "late"], ["Di", "early"]]

    for files in (save(rows), "".join(f"{a},{b}\n" for a, b in rows)):
        assert "line 1 or line 3" in refusal(files)
        assert [row[0] for row in load(files, header_line=1).rows] == ["Ann", "Bob", "Cy", "Di"]


@pytest.mark.parametrize(
    "content",
    [
        "id,name\n1,Ann\n2,Bob\n\nsku,quantity,price\na,1,2\nb,3,4\nc,5,6\nd,7,8\n",
        "who,where\nAnn,Rome\n\nBob,Oslo,NO\nCy,Bern,CH\nDi,Graz,AT\n",
        "size\n38\nS;M\n40;42\n44;46\n",
    ],
)
def test_a_narrower_table_is_not_taken_for_titles(content):
    assert "could be line 1 or" in refusal(content)


@pytest.mark.parametrize("title", TITLES, ids=lambda title: repr(title[:20]))
@pytest.mark.parametrize("mark", ",;")
def test_titles_are_left_out_above_a_table_of_words(title, mark):
    loaded = load(title + "Kunde,Ort\nAnn,Rom\nBob,Bern\nCy,Rom\n".replace(",", mark))

    assert (loaded.names, len(loaded.rows), loaded.rejects) == (["Kunde", "Ort"], 3, [])


@pytest.mark.parametrize("table", ["Name;City\nAnn;Rome\nBob;Bern\n", "Kunde;Betrag\nAnn;1\nBob;2\n"])
def test_any_title_is_left_out_above_a_header_that_is_plainly_one(table):
    assert len(load("Acme\nNorth\n" + table).rows) == 2


def make_column(chance):
    make, marks = chance.choice(VALUES), chance.sample(";|\t,", chance.choice([1, 1, 1, 2]))
    widths = chance.choice([[2], [3], [2, 3], [1, 2, 2, 2, 2, 2]])
    counts = [1] * chance.choice([0, 1, 2, 5, 12, 40]) + chance.choices(widths, k=chance.choice([2, 5, 40]))
    values = [chance.choice(marks).join(make(chance) for _ in range(count)) for count in counts]
    if chance.random() < 0.3:
        values.insert(chance.randrange(1, len(values)), "")
    return [chance.choice(["tags", "Contact email", "notes"]), *values]


@pytest.mark.parametrize("seed", range(4))
def test_no_line_is_dropped_but_a_logged_title(seed):
    chance = random.Random(seed)
    for _ in range(60):
        is_table = chance.random() < 0.3
        title, lines = chance.choice(TITLES) if is_table else "", make_column(chance)
        if is_table:
            lines = ["name;amount", *(f"{word};{chance.randrange(99)}" for word in chance.sample(WORDS, 5))]
        content, header = title + "\n".join(lines) + "\n", title.count("\n") + 1
        try:
            loaded = load(content, "text")
        except StepError as error:
            assert not is_table and "`header_line`" in error.message, content
            loaded = load(content, "text", header_line=1)

        expected = [(at, line) for at, line in enumerate(lines[1:], header + 1) if line]
        assert list(zip(loaded.lines, map(";".join, loaded.rows), strict=True)) == expected, content
        assert any(f"is on line {header}." in note.text for note in loaded.monitor.messages) == is_table


@pytest.mark.parametrize("seed", range(4))
def test_no_value_of_a_tiny_column_becomes_the_header(seed):
    chance = random.Random(seed)
    for _ in range(500):
        makes, mark = chance.sample(VALUES, chance.randint(1, 2)), chance.choice(";|\t,")
        counts = chance.choices([1, 2, 2, 2, 3], k=chance.randint(2, 4))
        values = [mark.join(chance.choice(makes)(chance) for _ in range(count)) for count in counts]
        name = chance.choice(["tags", "Contact email", "notes", "Export date"])
        content = "\n".join([name, *values, ""])
        try:
            with open_delimited(source_file("a.csv", content), FileOptions(), print) as sheet:
                assert sheet.names == [name], content
        except StepError as error:
            assert "`header_line`" in error.message, content


@pytest.mark.parametrize(
    "content",
    [
        "Farben\nrot|blau\ngelb|7\n",
        "Mailing list\nann@example.com;bob@example.com\ncy@example.com;di@example.com\ned@a.org;flo@a.org\n",
        "Parts of the kit\nA-17,A-20\nB-3,B-41\nC-5,C-6\n",
        "Sales 2024\nred;blue\ngold;teal\nrust\npink;navy\nsand;lime\n",
    ],
)
def test_a_line_that_resembles_the_values_below_is_not_taken_for_their_header(content):
    assert "could be line 1 or" in refusal(content)
    assert [row[0] for row in load(content, header_line=1).rows] == content.splitlines()[1:]


@pytest.mark.parametrize("title", ["Sales report", "Stand: 10.03.2024", "# by hand"])
def test_a_title_is_left_out_above_a_single_row(title):
    assert load(f"{title}\nKunde;Betrag\nAnn;1\n").rows == [["Ann", "1"]]


@pytest.mark.parametrize("mark", ",;")
def test_a_separator_after_every_value_of_one_column_is_no_part_of_them(mark):
    assert load(f'id\n1{mark}\n"2"{mark}\n', header_line=1).rows == [["1"], ["2"]]
    assert load(f"id\n1{mark}\n", header_line=1).rows == [["1"]]
    assert load(f"id\nunit\n1{mark}\n2{mark}\n", header_line=1, skip_rows=1).rows == [["1"], ["2"]]


def save_each_way(rows):
    width = max(map(len, rows))
    padded = [[*row, *[""] * (width - len(row))] for row in rows]
    return [save(rows), *("".join(",".join(row) + "\n" for row in grid) for grid in (rows, padded))]


def make_table(names):
    rows = [["Ann", "Rome", "fish"], ["Bob", "Bern", "beef"], ["Cy", "Rome", "rice"]]
    return [names, *(row[: len(names)] for row in rows)]


@pytest.mark.parametrize(
    ("titles", "names"),
    [
        ([["Customers"]], ["name"]),
        ([["Sales by region"]], ["name"]),
        ([["Customer list"]], ["Kunde"]),
        ([["Kunden"], []], ["Kunde"]),
        ([["Acme", "Customers"]], ["name", "city"]),
        ([["", "Customers"]], ["name", "city"]),
        ([["Acme", "Kunden"], []], ["Kunde", "Ort"]),
        ([["Acme GmbH", "Kunden"]], ["Kunde", "Ort"]),
        ([["Kunden", "Stand 10.03.2024"]], ["Kunde", "Ort"]),
        ([["Report", "Kunden"], ["Author", "Di Lee"], []], ["Kunde", "Ort"]),
        ([["Acme", "Kunden"]], ["Kunde", "Ort", "Essen"]),
        ([["Acme", "", "Kunden"]], ["Kunde", "Ort", "Essen"]),
    ],
    ids=str,
)
def test_a_title_as_wide_as_a_table_of_words_is_not_its_header(titles, names):
    table, line = make_table(names), len(titles) + 1

    for files in save_each_way(titles + table):
        try:
            loaded = load(files)
        except StepError as error:
            assert "`header_line`" in error.message
            loaded = load(files, header_line=line)

        assert [loaded.names, *loaded.rows] == table


def test_a_title_is_left_out_above_usual_names_whose_second_column_is_sparse():
    for files in save_each_way([["Guests"], ["name", "note"], ["Ann", "late"], ["Bob", ""], ["Cy", ""]]):
        assert load(files).names == ["name", "note"]


@pytest.mark.parametrize("title", ["", "Sales report\n"])
@pytest.mark.parametrize("piece", ["a_", "a "])
def test_a_long_text_is_not_searched_for_titles_or_names(title, piece):
    text = piece * 200_000 + "b"

    assert load(f"{title}id,Notiz\nA,{text}\nB,c\n").rows == [["A", text], ["B", "c"]]


def test_a_header_below_a_wide_title_is_not_taken_for_a_bad_row():
    assert "line 1 or line 2" in refusal("Acme,Umsatz\nKunde,Betrag\nAnn,1\nBob,2\nCy,3\nDi,4\n")


@pytest.mark.parametrize(
    "content",
    [
        "Kunde,Ort\nAnn,Rom\nBob,Bern\n",
        "Firma,Anschrift\nAcme Company,Main Street\nInitech,Elm Road\n",
        "Kunde,Art\nAnn,Customer\nBob,Supplier\n",
        "Feld\nname\ncity\nemail\n",
        "Team,Result 2024\nRed,won\nBlue,lost\n",
        "Mailing list\nann@example.com\nbob@example.com\n",
        ",Ort\nAnn,Rom\nBob,Bern\n",
        "guest\n\nAnn\nBob\n",
        "Gast\n\nAnn\n\nBob\n",
        "Name,City\n\nAnn,Rome\nBob,Bern\n",
    ],
)
def test_an_ordinary_table_of_words_needs_no_option(content):
    filled = [at for at, line in enumerate(content.splitlines(), 1) if line]

    assert load(content).lines == filled[1:]
