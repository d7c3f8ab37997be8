"""Row-level security that is new on a source must not look like deleted rows."""

from uuid import uuid4

import pytest

from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.steps import copy

HIDE = "ALTER TABLE s ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON s USING (id <= 2)"


@pytest.fixture
def reader(postgres, make_store):
    role = f"r{uuid4().hex}"
    postgres.run(
        "CREATE TABLE s AS SELECT id, id AS at FROM generate_series(1, 100) id;"
        "CREATE TABLE d (id int, at int);"
        f"CREATE ROLE {role} LOGIN PASSWORD 'secret'; GRANT SELECT ON s, d TO {role}"
    )
    return make_store("shop", url=f"postgresql://{role}:secret@{postgres.url.partition('@')[2]}")


@pytest.mark.parametrize(
    "to", [{"connection": "lite", "table": "t"}, {"connection": "inbox", "path": "t.csv"}]
)
def test_a_replace_is_refused_until_the_step_says_that_it_is_meant(steps, postgres, reader, sqlite, to):
    spec = CopySpec.model_validate(
        {"from": {"connection": "shop", "table": "s"}, "to": to | {"mode": "replace"}}
    )
    steps.do(copy, spec)
    postgres.run(HIDE)

    for _ in range(2):
        with pytest.raises(StepError, match=r"now applies to public\.s .* `allow_filtered: true`"):
            steps.do(copy, spec)

    assert steps.do(copy, spec.model_copy(update={"allow_filtered": True}))["rows"] == 2
    assert steps.do(copy, spec)["rows"] == 2


def test_deletions_are_refused_too_and_a_plain_merge_is_not(follow, postgres, reader, sqlite, make_store):
    deleting = follow(reader, sqlite, "merge", column="at", deletions={"table": "d", "column": "at"})
    plain = follow(reader, make_store("other"), "merge")
    deleting.run(), plain.run()
    postgres.run(HIDE)

    with pytest.raises(StepError, match="Row-level security"):
        deleting.run()
    plain.run()

    assert len(plain.ids) == len(deleting.ids) == 100
