from dataclasses import replace

import pytest

from apps.engine.definition.file import FileSpec
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.steps import file


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def look(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def act(steps):
    def run(operation, path, to=None, **options):
        spec = FileSpec(operation=operation, connection="inbox", path=path, to=to, **options)
        run.locks = [table.label for table in file.find_tables(spec, Job(steps.endpoints))]
        return steps.do(file, spec)

    return run


def test_files_are_copied_renamed_moved_and_deleted(steps, act):
    put(steps.inbox, {"in/a.csv": "a", "in/x/a.csv": "xa", "in/b.txt": "b"})
    assert act("copy", "in/**/*.csv", "kept/") == {"files": 2, "bytes": 3}
    act("rename", "in/b.txt", "c.txt")
    assert act.locks == ["inbox: in/b.txt", "inbox: in/c.txt"]
    [event] = steps.job.monitor.file_events
    assert (event.operation, event.path, event.destination) == ("renamed", "in/b.txt", "in/c.txt")
    act("delete", "in/**/*.csv")
    for _ in range(2):
        act("move", "**/*.txt", "done/", missing_ok=True)
    assert look(steps.inbox) == {"kept/a.csv": "a", "kept/x/a.csv": "xa", "done/in/c.txt": "b"}


def test_a_move_between_connections_finishes_one_that_was_cut_short(steps, act, tmp_path):
    put(steps.inbox, {"a.csv": "a", "b.csv": "b"})
    put(tmp_path / "archive", {"a.csv": "a"})
    steps.endpoints["archive"] = replace(
        steps.endpoints["inbox"], name="archive", path=str(tmp_path / "archive")
    )
    act("move", "*.csv", {"connection": "archive", "path": "./"})
    assert (look(steps.inbox), look(tmp_path / "archive")) == ({}, {"a.csv": "a", "b.csv": "b"})


@pytest.mark.parametrize(
    ("operation", "path", "to", "cause"),
    [
        ("move", "*.csv", "done/", "already has a different done/b.csv"),
        ("move", "*.csv", "one.csv", "cannot share one name"),
        ("move", "a.csv", "done", "is a folder"),
        ("move", "a.csv", "./a.csv", "itself one of the files"),
        ("copy", "a.csv", "../a.csv", "leads outside"),
        ("copy", "a.csv", ".towpath/a.csv", "keeps its ledger"),
        ("delete", "A.CSV", None, "No file"),
        ("delete", "link", None, "is a link"),
    ],
)
def test_an_ambiguous_step_touches_nothing(steps, act, operation, path, to, cause):
    put(steps.inbox, {"a.csv": "a", "b.csv": "b", "done/b.csv": "B"})
    (steps.inbox / "link").symlink_to("a.csv")
    before = look(steps.inbox)
    with pytest.raises(StepError, match=cause):
        act(operation, path, to)
    assert look(steps.inbox) == before


def test_overwriting_must_be_asked_for(steps, act):
    put(steps.inbox, {"a": "new", "b": "old"})
    act("move", "a", "b", overwrite=True)
    assert look(steps.inbox) == {"b": "new"}
