"""The files that a wildcard ignores, in every store and every kind of step."""

import json
import os
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from apps.engine.connectors import connect
from apps.engine.definition.copy import SourceSpec
from apps.engine.definition.file import FileSpec
from apps.engine.errors import FileAwaited, StepError
from apps.engine.steps import file, file_wait, items
from tests.engine.conftest import trust

everywhere = pytest.mark.parametrize("outbox", ["folder", "s3", "sftp"], indirect=True)

DATA = ["_archive/b.csv", "_temp_readings.csv", "_tmp=1/c.csv", "out/part-0.csv"]
LEFTOVERS = [
    "out/_temporary/0/task_1/part-0.csv",
    "out/.spark-staging-1/part-0.csv",
    "out/__magic_job-1/part-0.csv",
    "out/_SUCCESS",
    "out/_committed_123",
    "out/_delta_log/0.json",
    "out/_spark_metadata/0",
    "out/part-1.csv._COPYING_",
    "out_$folder$",
    "_archive/_temporary/b.csv",
    "batch.TMP/a.csv",
    "__MACOSX/a.csv",
    "#recycle/a.csv",
]


def put(outbox, names):
    for name in names:
        if isinstance(outbox, Path):
            (outbox / name).parent.mkdir(parents=True, exist_ok=True)
        (outbox / name).write_text("id\n1\n")


@everywhere
def test_files_that_other_programs_keep_beside_the_data_are_ignored(steps, outbox, sqlite):
    def list_names(pattern):
        return items.list_files(steps.endpoints["outbox"], pattern, steps.prepare(), 100)

    put(outbox, DATA + LEFTOVERS)
    assert list_names("**/*") == DATA
    assert list_names("_archive/**/*.csv") == ["_archive/b.csv"]
    assert list_names("out/_temporary/**/*.csv") == LEFTOVERS[:1]
    assert list_names("**/_SUCCESS") == ["out/_SUCCESS"]
    assert steps.copy("outbox", sqlite, path="out/**/*.csv").loaded == 1
    spec = FileSpec(
        operation="copy", connection="outbox", path="out/**/*", to={"connection": "inbox", "path": "."}
    )
    assert steps.do(file, spec)["files"] == 1


@everywhere
def test_a_wait_does_not_end_with_a_file_that_spark_has_not_committed(steps, outbox):
    put(outbox, LEFTOVERS[:1])
    spec = FileSpec(operation="delete", connection="outbox", path="**/*.csv", wait_for="1h")
    with pytest.raises(FileAwaited, match="No file"):
        file_wait.check_arrived(spec, steps.prepare(), "")


@pytest.mark.parametrize("outbox", ["folder", "s3"], indirect=True)
def test_a_delta_table_with_files_of_an_earlier_version_is_refused(export, steps, outbox, sqlite):
    def commit(number, action, name):
        put(outbox, [log := f"t/_delta_log/{number}.json"])
        (outbox / log).write_text(f'{{"{action}":{{"path":"{name}"}}}}\n')

    export("id\n1\n", "t/part-0.parquet")
    commit(0, "add", "part-0.parquet")
    steps.prepare()
    assert steps.copy("outbox", sqlite, path="t/**/*.parquet").loaded == 1
    commit(1, "remove", "part-0.parquet")
    with pytest.raises(StepError, match="earlier version of a Delta table"):
        steps.copy("outbox", sqlite, path="t/**/*.parquet")


def add(number, **more):
    return {"add": {"path": f"r=a%2520b/part-{number}.parquet", **more}}


REMOVAL = {"remove": add(0)["add"]}


@pytest.mark.parametrize(
    ("log", "problem"),
    [
        ({"0.json": [add(0)], "1.json": [REMOVAL, add(1)], "900.checkpoint.parquet": [add(1)]}, "earlier"),
        ({"9.checkpoint.parquet": [add(0)], "10.json": [add(1)], "11.json": [{"commitInfo": {}}]}, ""),
        ({"0.json": [add(0), add(1)], "1.json": [REMOVAL], "2.json": [add(0)]}, ""),
        ({"0.json": [add(0), add(1)], "0.checkpoint.1.2.parquet": [add(0)]}, ""),
        (
            {
                f"9.checkpoint.{'0' * 36}.json": [{"sidecar": {"path": "s.parquet"}}],
                "_sidecars/s.parquet": [add(0), add(1)],
            },
            "",
        ),
        ({"0.json": [add(1)]}, "has not committed"),
        ({"0.json": [add(1)], "1.json": [add(0, deletionVector={"cardinality": 1}), REMOVAL]}, "has deleted"),
        ({"0.json": [{"add": 1}]}, "not a valid part"),
    ],
)
def test_a_delta_table_is_read_only_if_its_files_are_its_current_version(tmp_path, log, problem):
    files = {f"r=a%20b/part-{number}.parquet": [{"id": number}] for number in (0, 1)}
    for name, rows in (files | {f"_delta_log/{name}": rows for name, rows in log.items()}).items():
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".json"):
            path.write_text("\n".join(map(json.dumps, rows)))
        else:
            pq.write_table(pa.Table.from_pylist(rows), path)

    with connect(trust("in", f"file://{tmp_path}")) as store:
        source = SourceSpec(connection="in", path="**/*.parquet")
        if problem:
            with pytest.raises(StepError, match=problem):
                store.read(source, {})
        else:
            assert store.read(source, {}).names == ["id", "r"]


@pytest.mark.parametrize(
    ("mode", "folder", "is_refused"),
    [("append", "r=a", True), ("append", "s=a", True), ("append", "r=b", False), ("merge", "r=a", False)],
)
def test_a_delta_table_that_was_compacted_and_vacuumed_is_not_appended_again(
    follow, steps, sqlite, mode, folder, is_refused
):
    def commit(number, folder, *actions):
        for name in (folder, "_delta_log"):
            (steps.inbox / name).mkdir(exist_ok=True)
        pq.write_table(pa.table({"id": range(number + 1)}), steps.inbox / folder / f"part-{number}.parquet")
        actions = [*actions, {"add": {"path": f"{folder}/part-{number}.parquet"}}]
        (steps.inbox / f"_delta_log/{number}.json").write_text("\n".join(map(json.dumps, actions)))

    feed = follow("inbox", sqlite, mode, reading={"path": "**/*.parquet"}, files=True)
    commit(0, "r=a")
    feed.run()
    commit(1, folder, {"remove": {"path": "r=a/part-0.parquet"}})
    (steps.inbox / "r=a/part-0.parquet").unlink()

    if is_refused:
        with pytest.raises(StepError, match="may hold its rows again"):
            feed.run()
    else:
        assert feed.run().received == 2


def test_a_folder_that_may_not_be_listed_is_not_left_out_unnoticed():
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as name, connect(trust("in", f"file://{name}")) as store:
        root = Path(name)
        put(root, ["open/a.csv", "shut/a.csv", "lost+found/a.csv"])
        for folder, mode in ((root, 0o755), (root / "shut", 0), (root / "lost+found", 0)):
            folder.chmod(mode)
        assert store.list_files("open/*.csv")
        os.seteuid(user or 65534)  # Root may list anything.
        try:
            with pytest.raises(StepError, match="may not list the folder /shut"):
                store.list_files("**/*.csv")
            assert store.list_files("[lo]*/*.csv")
        finally:
            os.seteuid(user)


def test_a_file_that_is_sent_again_while_others_are_moved_stays(steps, outbox, monkeypatch):
    put(outbox, ["a.csv", "b.csv"])
    real = os.link

    def link(*arguments, **options):
        (outbox / "b.csv").write_text("half")
        real(*arguments, **options)

    monkeypatch.setattr(os, "link", link)
    with pytest.raises(StepError, match=r"Another program is writing b\.csv"):
        steps.do(file, FileSpec(operation="move", connection="outbox", path="*.csv", to="done/"))
    assert [path.name for path in outbox.glob("done/*")] == ["a.csv"]
