"""A save validates while it holds no lock, and still notices what changed meanwhile."""

from contextlib import contextmanager
from itertools import count

import pytest
from django.db import connection, transaction

from apps.connections.models import Connection
from apps.core.errors import Refused
from apps.engine.definition.variables import Variables
from apps.permissions.members import command_line_member
from apps.tenants.models import Tenant
from apps.workflows.apply import FileSet, apply_files
from apps.workflows.archive import archive_workflow
from apps.workflows.models import Version, Workflow
from apps.workflows.services import MAX_UNLOCKED_VALIDATIONS, Conflict, apply_workflow
from tests.support.cast import apply, connect
from tests.support.races import held, in_background, on_postgresql
from tests.workflows.test_apply import cli, flows  # noqa: F401

pytestmark = pytest.mark.django_db(transaction=True)


def write(name, sql="SELECT 1", more=""):
    return f"name: {name}\n{more}steps: [{{id: a, sql: {{connection: db, run: {sql}}}}}]"


@pytest.fixture(autouse=True)
def folder(acme, flows):  # noqa: F811
    connect(acme, "db", f"sqlite:///{flows.parent}/x.db")
    for name in "ab":
        (flows / f"{name}.yaml").write_text(write(name))
    return flows


def apply_folder(tenant, folder, **options):
    """Unlike the command, this takes no lock to see whether the database has been restored."""
    files = FileSet({file: file.read_text() for file in sorted(folder.iterdir())})
    members = [command_line_member(tenant)]
    changes = apply_files(members=members, files=files, variables=Variables({}, {}), **options)
    return [(change.kind, change.workflow.newest_number) for change in changes]


@contextmanager
def before_each_lock(work, times=1):
    """Run `work` on a second connection whenever this one is about to lock a tenant."""
    remaining = iter(range(times))

    def intercept(execute, sql, *arguments):
        is_lock = sql.startswith("BEGIN") or "FOR NO KEY UPDATE" in sql
        if is_lock and next(remaining, None) is not None:
            in_background(work).result(60)
        return execute(sql, *arguments)

    with connection.execute_wrapper(intercept):
        yield


def lock_out_saves(tenant):
    @contextmanager
    def lock():
        with transaction.atomic():
            Tenant.objects.select_for_update(no_key=True).get(pk=tenant.pk)
            yield

    return held(lock)


def test_validation_needs_no_write_lock(acme, editor, folder):
    with lock_out_saves(acme):
        assert apply_folder(acme, folder, dry_run=True) == [("created", 0)] * 2
        (folder / "c.yaml").write_text("name: c\nsteps: [{id: a, workflow: missing}]")
        with pytest.raises(Refused, match="There is no workflow `missing`"):
            apply_folder(acme, folder)
        with pytest.raises(Refused, match="There is no workflow `missing`"):
            apply_workflow(member=editor, source=(folder / "c.yaml").read_text())


def test_a_connection_that_is_deleted_after_validation_stops_the_whole_apply(acme, folder):
    with before_each_lock(lambda: Connection.objects.all().delete()), pytest.raises(Refused, match="`db`"):
        apply_folder(acme, folder)

    assert not Workflow.objects.exists()


def test_a_version_that_is_saved_after_validation_is_not_overwritten(acme, editor):
    apply(acme, write("a"))

    with before_each_lock(lambda: apply(acme, write("a", "SELECT 2"))), pytest.raises(Conflict):
        apply_workflow(member=editor, source=write("a", "SELECT 3"), base_version=1)


def test_a_call_that_is_saved_after_validation_stops_an_archive(acme, editor):
    callee, caller = apply(acme, write("a")), "name: c\nsteps: [{id: a, workflow: a}]"

    with before_each_lock(lambda: apply(acme, caller)), pytest.raises(Refused, match="c calls a"):
        archive_workflow(member=editor, workflow=callee)


def test_an_apply_that_loses_every_race_still_saves(acme, folder):
    numbers = count(2)

    with before_each_lock(lambda: apply(acme, write("a", f"SELECT {next(numbers)}")), times=99):
        changes = apply_folder(acme, folder)

    assert changes == [("updated", MAX_UNLOCKED_VALIDATIONS + 1), ("created", 1)]


def test_a_refusal_while_writing_undoes_the_files_before_it(acme, folder):
    copy = (
        "copy: {from: {connection: db, table: %s}, to: {connection: db, table: t}, incremental: {column: id}}"
    )
    loader = apply(acme, f"name: b\nsteps: [{{id: a, {copy % 's'}}}]")
    loader.watermarks.create(stream="a", value="1", moved_at=loader.created_at)
    (folder / "b.yaml").write_text(loader.version.source.replace("table: s", "table: other"))

    for option in ("--check", ""):
        assert "--watermarks keep or reset" in cli(f"apply flows --tenant acme {option}", 1)
    cli("apply flows --tenant acme --check --watermarks reset", 1)

    assert (Version.objects.count(), loader.watermarks.count()) == (1, 1)


def test_files_rename_a_workflow_with_its_callers_and_reuse_its_name(acme, folder):
    (folder / "c.yaml").write_text("name: c\nsteps: [{id: a, workflow: a}]")
    cli("apply flows --tenant acme")
    old = Workflow.objects.get(name="a")
    (folder / "a.yaml").write_text(write("z", more="renamed_from: a\n"))
    assert "The workflow c calls a" in cli("apply flows --tenant acme", 1)

    (folder / "0.yaml").write_text(write("a"))
    cli("apply flows --tenant acme")

    assert Workflow.objects.get(name="z") == old
    assert Workflow.objects.get(name="a").stream_prefix == "acme/a~2/"


@on_postgresql
def test_an_apply_locks_no_unchanged_workflow(folder):
    cli("apply flows --tenant acme")
    (folder / "b.yaml").write_text(write("b", "SELECT 2"))

    with held(transaction.atomic, lambda: Workflow.objects.select_for_update().get(name="a")):
        applied = in_background(cli, "apply flows --tenant acme").result(60)

    assert applied == "a: unchanged (v1)\nb: updated (v2)\n"
