import pytest
from pydantic import ValidationError

from apps.engine.definition.copy import CopySpec

SOURCE = {"connection": "shop", "table": "orders"}
TARGET = {"connection": "warehouse", "table": "orders"}


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"from": {"connection": "shop"}}, "add `table`, `query` or `path`"),
        ({"from": SOURCE | {"query": "SELECT 1"}}, "only one of `table` and `query`"),
        ({"from": SOURCE | {"separator": ";"}}, "only to files"),
        ({"to": TARGET | {"key": "id"}}, "mode: merge"),
        ({"mode": "merge"}, "inside `to`"),
        ({"to": TARGET | {"deletes": "remove"}}, "Move it out of `to`"),
        ({"deletes": "remove"}, "Add `mode: merge`"),
        ({"to": TARGET | {"mode": "replace"}, "deletes": "mark"}, "A replace deletes all"),
        ({"to": {"connection": "inbox", "path": "a.csv"}, "deletes": "mark"}, "needs a `table`"),
        (
            {
                "from": {"connection": "inbox", "path": "*.csv"},
                "to": TARGET | {"mode": "merge"},
                "incremental": {"column": "id"},
                "deletes": "remove",
            },
            "needs all of the source's rows",
        ),
    ],
)
def test_a_mistake_names_its_fix(change, advice):
    with pytest.raises(ValidationError, match=advice):
        CopySpec.model_validate({"from": SOURCE, "to": TARGET} | change)


def test_a_saved_copy_reads_back_the_same():
    spec = CopySpec.model_validate({"from": SOURCE, "to": TARGET})

    assert CopySpec.model_validate(spec.model_dump(mode="json")) == spec
