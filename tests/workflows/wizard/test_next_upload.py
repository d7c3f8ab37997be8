"""A workflow from the wizard, when its upload is replaced."""

import random
from collections import Counter

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from apps.engine.formats.read import delimited
from apps.workflows.models import Workflow
from tests.support.api import make_client
from tests.support.cast import apply
from tests.support.running import run_now


@pytest.fixture
def load(transactional_db, answered, editor, warehouse):
    """Upload a version of the file and run. The first call also makes the workflow, with these answers."""
    client = make_client(editor)

    def upload_and_run(text, name="sales.csv", **answers):
        body = {"file": SimpleUploadedFile(name, text.encode()), "replace": True}
        client.post("/api/v1/uploads/", body, format="multipart")
        if not Workflow.objects.exists():
            body = {"connection": "uploads", "into": "warehouse", "sources": [{"name": name, **answers}]}
            apply(editor.tenant, client.post("/api/v1/definitions/draft/", body).json()["definition"])
        return run_now(Workflow.objects.get())

    return upload_and_run


APPEND = {"mode": "append", "cursor": "*"}


@pytest.mark.parametrize(
    ("first", "later", "loaded"),
    [
        ("25/03/2024", "03/04/2024", "2024-04-03"),
        ("03/25/2024", "03/04/2024", "2024-03-04"),
        ("12,5", "1,234", "1.234"),
        ("1,234.5", "1,234", "1234.0"),
    ],
)
def test_what_the_preview_detected_applies_to_the_next_file(load, warehouse, first, later, loaded):
    assert load(f"item;value\nrope;{first}\n").error == ""
    assert load(f"item;value\nrope;{later}\n").error == ""
    assert warehouse.query("SELECT CAST(value AS TEXT) FROM sales") == [(loaded,)]


def test_columns_in_different_orders_decide_nothing(load, warehouse):
    assert load("item,sent,paid\nrope,25/03/2024,03/26/2024\n").error == ""
    assert warehouse.query("SELECT sent, paid FROM sales") == [("2024-03-25", "2024-03-26")]


@pytest.mark.parametrize(
    ("later", "added"),
    [
        ("item,day,price\nrope,25/03/2024,12.50\nhook,26/03/2024,3.00\noar,27/03/2024,9.00", ["oar"]),
        ("item,day,price\noar,27/03/2024,9.00\n", ["oar"]),
        ("item,day,price\nhook,26/03/2024,3.00\nhook,26/03/2024,3.00\n", ["hook"]),
        (
            "Price,Item,Day,Note\r\n3,hook,2024-03-26,a\r\n9,oar,2024-03-27,b\r\n12.5,rope,2024-03-25,c\r\n",
            ["oar"],
        ),
        ("item,day,price\nrope,25/03/2024,12.50\n", []),
    ],
    ids=["grown", "all new", "twice", "saved otherwise", "shrunk"],
)
def test_an_append_takes_the_new_rows_of_a_changed_file(load, warehouse, later, added):
    load("item,day,price\nrope,25/03/2024,12.50\nhook,26/03/2024,3.00", **APPEND)

    run = load(later)

    assert (run.error, run.loaded) == ("", len(added))
    assert run.received == run.loaded + run.skipped
    assert [item for (item,) in warehouse.query("SELECT item FROM sales")] == ["rope", "hook", *added]


def test_records_on_one_line_are_told_apart(load, warehouse):
    load('[{"id": 1}, {"id": 2}]', "sales.json", **APPEND)
    load('[{"id": 3}, {"id": 1}, {"id": 4}]', "sales.json")
    assert warehouse.query("SELECT id FROM sales") == [(1,), (2,), (3,), (4,)]


def test_no_series_of_versions_duplicates_or_loses_a_row(load, warehouse, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 300)
    chance, expected = random.Random(7), Counter()
    for _ in range(5):
        rows = [(f"item {chance.randrange(150)}", chance.randrange(2)) for _ in range(chance.randint(1, 400))]
        text = "item,count\n" + "".join(f"{item},{count}\n" for item, count in rows)
        assert load(text, **APPEND).error == ""
        expected |= Counter(rows)
        assert Counter(warehouse.query("SELECT * FROM sales")) == expected


def test_a_file_that_was_cut_in_a_row_is_refused(load):
    load("item,count\nrope,1\nhook,1", **APPEND)
    assert "half-sent" in load("item,count\nrope,1\nhook,12\n").error


def test_rows_that_were_loaded_without_hashes_are_not_repeated(load, acme):
    load("item,count\nrope,1\n", **APPEND)
    source = Workflow.objects.get().version.source
    apply(acme, source.replace("new_rows", "load"))
    load("item,count\nhook,2\n")
    apply(acme, source)
    assert "Truncate and Reset" in load("item,count\noar,3\nhook,2\n").error


def test_a_merge_of_new_rows_takes_a_row_that_has_changed_back(load, acme, warehouse):
    load("item,count\nrope,1\n", mode="merge", key=["item"], cursor="*")
    source = Workflow.objects.get().version.source
    apply(acme, source.replace("files: true", "files: true, changed_files: new_rows"))
    for count in (2, 3, 2):
        assert load(f"item,count\nrope,{count}\n").error == ""
    assert warehouse.query("SELECT * FROM sales") == [("rope", 2)]
