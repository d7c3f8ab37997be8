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
    ],
)
def test_a_mistake_names_its_fix(change, advice):
    with pytest.raises(ValidationError, match=advice):
        CopySpec.model_validate({"from": SOURCE, "to": TARGET} | change)


def test_a_saved_copy_reads_back_the_same():
    spec = CopySpec.model_validate({"from": SOURCE, "to": TARGET})

    assert CopySpec.model_validate(spec.model_dump(mode="json")) == spec
