"""Load again gives what a clean merge would have, or refuses."""

import pytest

from apps.engine.errors import StepError
from apps.engine.job import Reload

TABLE = "CREATE TABLE t (id int PRIMARY KEY, n int CHECK (n < 100), at int); INSERT INTO t VALUES (1, 0, 0)"
FIXED = {"compute": {"n": "replace(n, '#', '')"}}
CURSOR = {"incremental": {"column": "at"}}


@pytest.fixture
def merge(steps):
    """A function that merges rows, of which those with a # are rejected, and returns Load again."""

    def start(target, rows, options):
        def run(more):
            details = {"max_error_percent": 100} | options | more
            steps.load("\n".join(["id,n,at", *rows.split(), ""]), target, mode="merge", options=details)

        def load_again(fix=FIXED):
            steps.prepare(reload=Reload(steps.job.claim, steps.rejects.copy))
            run(fix)
            return dict(target.rows("SELECT id, n FROM t"))

        for statement in TABLE.split(";"):
            target.run(statement)
        run({})
        return load_again

    return start


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        ("1,#1,1 2,2,1", {}, {1: 1, 2: 2}),
        ("1,1,1 ,9,1 1,#2,1", {}, {1: 2}),
        ("1,#1,1 2,2,1", {"deletes": "remove"}, {1: 1, 2: 2}),
        ("1,#1,1 1,2,2 2,#3,2 2,4,1", CURSOR, {1: 2, 2: 3}),
        ("1,#1,1 2,2,1 3,300,1", {}, {1: 1, 2: 2}),
    ],
)
def test_a_rejected_row_loads_again_where_it_is_the_newest(merge, sqlite, rows, options, expected):
    assert merge(sqlite, rows, options)() == expected


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ("2,#1,1 02,2,1", {}),
        ("1,#1,1 1,2,1", {"deletes": "remove"}),
        ("1,#1,1 1,2,1", CURSOR),
        ("2,#1,1 2,#2,1", {}),
        ("2,300,1 2,#2,1", {}),
    ],
)
def test_a_rejected_row_does_not_overwrite_a_later_row_of_its_load(merge, sqlite, rows, options):
    with pytest.raises(StepError, match="later row with the same id"):
        merge(sqlite, rows, options)()


def test_a_row_that_is_rejected_again_does_not_overwrite_a_later_one(merge, target):
    load_again = merge(target, "2,#1,1 2,x2,1", {})
    assert load_again({"compute": {"n": "replace(n, 'x', '')"}}) == {1: 0, 2: 2}

    with pytest.raises(StepError, match="later row with the same id"):
        load_again()
