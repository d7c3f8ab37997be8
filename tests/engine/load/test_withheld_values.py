"""A value that a step leaves out or overwrites is never kept with a rejected row."""

import hashlib

import pytest

from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.job import Reload
from apps.engine.steps import copy

CARD = "4111x"
HASHED = {"compute": {"card": "sha256(card)"}}
HIDING = [
    {"exclude": ["CARD"]},
    {"columns": ["id", "n"]},
    HASHED,
    {"constants": {"card": "none"}},
    {"exclude": ["card"], "compute": {"digest": "md5(card)"}},
    {"exclude": ["card"], "where": "card::integer > 0"},
]


@pytest.mark.parametrize("options", HIDING)
@pytest.mark.parametrize("mode", ["append", "merge"])
def test_no_kind_of_reject_holds_the_value(steps, postgres, options, mode):
    postgres.run("CREATE TABLE t (id int PRIMARY KEY, n int CHECK (n > 0), card text, digest text)")
    text = f"id,n,card\n1,x,{CARD}\n2,-1,{CARD}\n3,1,1,{CARD}\n4,{CARD}\n5,1,5\n"

    steps.load(text, postgres, mode=mode, options=options | {"max_error_percent": 100})

    assert len(steps.rejects) == 4
    assert CARD not in repr(steps.rejects) + steps.log


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.jsonl", f'{{"id": 1}}\n{{"id": 2, "card": "{CARD}"\n["{CARD}"]\n'),
        ("in.csv", f"id,card\n1,5\n2,3,{CARD}\n"),
    ],
)
def test_nor_does_an_unreadable_line_on_its_way_to_a_file(steps, name, text):
    (steps.inbox / name).write_text(text)
    ends = {"from": {"connection": "inbox", "path": name}, "to": {"connection": "inbox", "path": "out.csv"}}

    steps.do(copy, CopySpec.model_validate(ends | {"exclude": ["card"], "max_error_percent": 100}))

    assert steps.rejects
    assert CARD not in repr(steps.rejects)


def test_a_column_that_the_table_lacks_is_withheld_and_the_others_are_shown(steps, postgres):
    postgres.run("CREATE TABLE t (id int, n int)")

    steps.load(f"id,card,n\n1,{CARD},x\n", postgres, tolerate=100)

    [reject] = steps.rejects
    assert (reject.value, reject.row) == ("x", {"id": "1", "card": "(withheld)", "n": "x"})


@pytest.fixture(params=["table", "file"])
def rejected(request, steps, postgres, sqlite):
    """Reject row 2, then make room for it. Return functions to change the source and to reload."""

    def fill(*rows):
        sqlite.run("DROP TABLE IF EXISTS s; CREATE TABLE s (id int, n int, card text)")
        for row in rows:
            sqlite.run(f"INSERT INTO s VALUES {row}")
        (steps.inbox / "in.csv").write_text(
            "id,n,card\n" + "".join("{},{},{}\n".format(*row) for row in rows)
        )

    def reject(options):
        source, place = (
            (sqlite, {"table": "s"}) if request.param == "table" else ("inbox", {"path": "in.csv"})
        )
        details = {"options": options | {"max_error_percent": 50}, **place}
        postgres.run("CREATE TABLE t (id int, n int CONSTRAINT positive CHECK (n > 0), card text)")
        fill((1, 1, "a"), (2, -1, CARD))
        steps.copy(source, postgres, **details)
        reload = Reload(steps.job.claim, steps.rejects.copy)
        postgres.run("ALTER TABLE t DROP CONSTRAINT positive")
        return fill, lambda: steps.prepare(reload=reload) and steps.copy(source, postgres, **details)

    return reject


def test_load_again_reads_a_withheld_value_from_the_source(rejected, postgres):
    _, load_again = rejected(HASHED)

    assert load_again().received == 1
    assert postgres.rows("SELECT card FROM t WHERE id = 2") == [(hashlib.sha256(CARD.encode()).hexdigest(),)]


def test_load_again_says_why_not_once_the_source_has_moved_on(rejected, postgres):
    fill, load_again = rejected(HASHED)
    fill((1, 1, "a"), (2, -2, "b"))

    with pytest.raises(StepError, match=r"needs card, which is not kept .* no longer has 1 of them"):
        load_again()

    assert postgres.rows("SELECT id FROM t") == [(1,)]


def test_load_again_needs_no_source_for_a_column_that_is_left_out(rejected, postgres):
    fill, load_again = rejected({"exclude": ["card"]})
    fill()

    load_again()

    assert postgres.rows("SELECT id, card FROM t ORDER BY id") == [(1, None), (2, None)]
