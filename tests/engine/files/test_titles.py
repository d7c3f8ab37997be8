import random

import pytest

from apps.engine.errors import StepError
from tests.engine.files.loading import load, refusal
from tests.engine.files.workbooks import save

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
