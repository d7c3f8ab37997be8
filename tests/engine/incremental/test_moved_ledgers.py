"""A target that is restored under another name brings its ledger along."""

import pytest

from apps.engine.definition.change_choices import WatermarkChoice, WatermarkChoices
from apps.engine.errors import StepError


def test_a_kept_watermark_is_that_of_the_restored_database(steps, follow, sqlite, maria, make_store):
    sqlite.run("CREATE TABLE s (id int, at int)")
    feed, restored = follow(sqlite, maria), make_store("restored", "mysql")
    feed.add((1, 1))
    feed.run()
    for table in ("t", "towpath_ledger"):
        restored.run(f"CREATE TABLE {table} LIKE {maria.endpoint.database}.{table}")
        restored.run(f"INSERT INTO {table} SELECT * FROM {maria.endpoint.database}.{table}")
    feed.add((2, 2))
    feed.run()

    moved = follow(sqlite, restored)
    choices = (WatermarkChoice(1, "maria", "t", is_moved=True),)
    moved.spec = moved.spec.with_choices(WatermarkChoices(choices, "acme/", steps.endpoints.get))

    assert [moved.run().loaded, moved.run().loaded] == [1, 0]
    assert moved.ids == [1, 2]


def test_a_renamed_schema_keeps_its_watermark_and_guessed_types(steps, follow, postgres):
    feed = follow("inbox", postgres, reading={"path": "*.csv"}, files=True)
    (steps.inbox / "1.csv").write_text("id\n1\n")
    feed.run()
    postgres.run("ALTER SCHEMA public RENAME TO sales")
    postgres.run(f"ALTER DATABASE {postgres.endpoint.database} SET search_path = sales")

    feed.spec = feed.spec.with_choices(
        WatermarkChoices((WatermarkChoice(1, "pg", "t", is_moved=True),), "acme/", steps.endpoints.get)
    )

    assert feed.run().received == 0
    (steps.inbox / "2.csv").write_text("id\n02\n")
    with pytest.raises(StepError, match="looks like a code"):
        feed.run()
