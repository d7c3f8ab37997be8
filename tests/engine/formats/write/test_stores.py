"""What holds for a folder, for S3 and for SFTP alike."""

import shutil

import pytest

from apps.engine.connectors import check_connection, connect
from apps.engine.definition.file import FileSpec
from apps.engine.definition.reset import ResetSpec
from apps.engine.errors import StepError, Stopped
from apps.engine.steps import file, items, reset
from tests.engine.conftest import Feed

pytestmark = pytest.mark.parametrize("outbox", ["folder", "s3", "sftp"], indirect=True)


def list_names(steps, pattern):
    return items.list_files(steps.endpoints["outbox"], pattern, steps.prepare(), 100)


def test_a_resend_is_skipped_and_a_changed_file_fails_an_append(steps, outbox, sqlite):
    feed = Feed(steps, "outbox", sqlite, reading={"path": "*.csv"}, files=True)
    (outbox / "a.csv").write_text("id\n1\n")
    feed.run()
    (outbox / "again.csv").write_text("id\n1\n")
    assert not feed.has_work()
    (outbox / "b.csv").write_text("id\n2\n")
    assert feed.run().files == 1
    (outbox / "a.csv").write_text("id\n33\n")
    with pytest.raises(StepError, match="changed_files"):
        feed.run()
    assert feed.ids == [1, 2]


def test_files_are_sent_renamed_listed_and_deleted(steps, outbox):
    def act(operation, connection, path, to=None, **options):
        steps.do(file, FileSpec(operation=operation, connection=connection, path=path, to=to, **options))

    for name in ("a b+é.csv", "c.txt"):
        (steps.inbox / name).write_text(name)
    act("move", "inbox", "*", {"connection": "outbox", "path": "x/y/"})
    act("copy", "outbox", "x/y/c.txt", "d.csv")
    with pytest.raises(StepError, match="already has a different"):
        act("move", "outbox", "x/y/*.csv", "d.csv")
    (outbox / "e.csv.filepart").write_text("half")
    assert list_names(steps, "**/*") == ["d.csv", "x/y/a b+é.csv", "x/y/c.txt"]
    assert (list_names(steps, "*"), list_names(steps, "*/*/c*")) == (["d.csv"], ["x/y/c.txt"])
    act("move", "outbox", "x/y/*.csv", "d.csv", overwrite=True)
    act("delete", "outbox", "x/**/*.txt")
    assert (list_names(steps, "**/*"), (outbox / "d.csv").read_text()) == (["d.csv"], "a b+é.csv")
    assert check_connection(steps.endpoints["outbox"])
    with pytest.raises(StepError, match="leads outside"):
        list_names(steps, "../d.csv")


def test_chinook_comes_back_exact(export, steps, make_store, shared_data):
    original, back = make_store("original"), make_store("back")
    shutil.copyfile(shared_data / "chinook" / "Chinook_Sqlite.sqlite", original.endpoint.path)
    tables = [name for (name,) in original.rows("SELECT name FROM sqlite_master WHERE type = 'table'")]
    assert len(tables) == 11

    for table in tables:
        export({"connection": "original", "table": table}, f"{table}.parquet", "replace")
        steps.copy("outbox", back, path=f"{table}.parquet", to=table)

        everything = f"SELECT * FROM {table} ORDER BY 1, 2"
        assert back.rows(everything) == original.rows(everything)


def test_a_reset_forgets_the_watermark_and_leaves_the_file(export, steps, outbox):
    def load():
        return export("id\n1\n", "a.csv", incremental={"column": "id"}).loaded

    assert [load(), load()] == [1, 0]
    steps.do(reset, ResetSpec(connection="outbox", prefix="acme/"))

    assert (load(), (outbox / "a.csv").read_text().split()) == (1, ["id", "1", "1"])


def test_parquet_goes_there_and_back(export, steps, sqlite):
    export("id,price\n1,1.50\n2,\n", "a.parquet")
    export("id,price\n3,2.25\n", "a.parquet")
    steps.copy("outbox", sqlite, path="a.parquet")
    assert sqlite.rows("SELECT count(price), sum(id) FROM t") == [(2, 6)]


@pytest.mark.parametrize("event", ["first pass", "last row"])
def test_a_file_that_changes_during_the_read_loads_nothing(steps, outbox, sqlite, monkeypatch, event):
    (outbox / "a.csv").write_text("id\n1\n")
    kind, calls = type(connect(steps.endpoints["outbox"])), []
    method = "open" if event == "first pass" else "find_changed"
    real = getattr(kind, method)

    def change_first(*arguments):
        calls.append((outbox / "a.csv").write_text("id\n1\n2\n"))
        return real(*arguments)

    monkeypatch.setattr(kind, method, change_first)
    with pytest.raises(StepError, match="changed while it was being read"):
        steps.copy("outbox", sqlite, path="a.csv")
    assert calls
    assert not sqlite.has_table("t")


def test_only_marked_files_load(steps, outbox, sqlite):
    feed = Feed(steps, "outbox", sqlite, reading={"path": "*", "marker": "*.done"}, files=True)
    for name, text in {"a.csv": "id\n1\n", "b.csv": "id\n2\n", "a.csv.done": ""}.items():
        (outbox / name).write_text(text)
    feed.run()
    assert feed.ids == [1]
    with pytest.raises(StepError, match=r"marker b\.csv\.done is missing"):
        steps.copy("outbox", sqlite, to="whole", path="*.csv", marker="*.done")
    (outbox / "b.done").write_text("")
    feed.run()
    assert feed.ids == [1, 2]


def test_stop_leaves_the_target_as_it_was(export, steps, outbox):
    export("id\n1\n", "a.csv")
    before = (outbox / "a.csv").read_text()
    job = steps.prepare(prepare_commit=lambda: job.monitor.stop())
    with pytest.raises(Stopped):
        export("id\n2\n", "a.csv", job=job)
    assert (outbox / "a.csv").read_text() == before
    assert not list(outbox.glob(".towpath/drafts/*"))
