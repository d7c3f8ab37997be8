"""No stored file outlives its record."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from threading import Event
from uuid import uuid4

import pytest
from django.core.files.base import ContentFile
from django.core.files.storage import FileSystemStorage, default_storage
from django.db import IntegrityError, connection, transaction
from django.utils import timezone

from apps.connections.models import Upload
from apps.connections.uploads import save_upload
from apps.core.errors import Invalid
from apps.engine.worker.endings import Ended, Ending
from apps.engine.worker.portal import RejectBatch
from apps.execution.actions.delete import delete_run
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import record_ending
from apps.execution.worker.node_portal import NodePortal
from apps.nodes.models import RejectPart
from apps.ops.retention import work_on_retention
from apps.storage.models import Orphan
from apps.storage.services import keep, storing
from tests.support import stack
from tests.support.api import make_client
from tests.support.cast import apply, reload
from tests.support.running import run_now, run_step, start, work_off
from tests.support.waiting import wait_for

pytestmark = pytest.mark.django_db(transaction=True)

BAD_PRICES = "price\n1\nmany\n"
LOAD = """
    name: picky
    listener: true
    steps:
      - id: load
        copy:
          from: {connection: %s, path: prices.csv}
          to: {connection: warehouse, table: prices}
          max_error_percent: 60
"""


@pytest.fixture(autouse=True)
def stored(settings, tmp_path):
    """Lists the files in the site's storage."""
    settings.MEDIA_ROOT = root = tmp_path / "stored"
    return lambda: sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


@pytest.fixture
def picky(acme, inbox, warehouse):
    warehouse.query("CREATE TABLE prices (price INTEGER)")
    (inbox / "prices.csv").write_text(BAD_PRICES)
    return apply(acme, LOAD % "inbox")


def sweep_a_day_later():
    Orphan.objects.update(delete_at=timezone.now() - timedelta(seconds=1))
    work_on_retention()


def test_a_node_that_is_handed_back_leaves_no_file(picky, stored):
    run, node = start(picky), claim_node("default")
    run_step(node)
    assert len(stored()) == 1

    record_ending(NodePortal(node), Ending(Ended.SHUT_DOWN))

    assert (run.nodes.get().status, stored()) == ("queued", [])


@pytest.mark.parametrize("owner", ["run", "workflow"])
def test_files_go_with_whatever_holds_their_records(acme, picky, operator, tenant_admin, stored, owner):
    apply(acme, (LOAD % "request").replace("picky", "intake"))
    make_client(operator).generic("POST", "/api/v1/workflows/intake/listener/", BAD_PRICES, "text/csv")
    work_off()
    run = acme.runs.get()
    kept = run_now(picky).reject_parts.get().file.name
    assert len(stored()) == 3

    delete_run(member=tenant_admin, run=run) if owner == "run" else run.workflow.delete()

    assert (stored(), Orphan.objects.count()) == ([kept], 0)


def test_a_run_takes_along_the_files_whose_records_had_gone_before(picky, tenant_admin, stored, settings):
    run = run_now(picky)
    default_storage.save(f"rejects/{run.tenant_id}/{run.pk}/left.jsonl.gz", ContentFile(b"rows"))

    delete_run(member=tenant_admin, run=run)

    assert list((settings.MEDIA_ROOT / "rejects" / str(run.tenant_id)).iterdir()) == []


def test_a_file_whose_writer_died_is_deleted_later_and_no_other(picky, stored):
    kept = run_now(picky).reject_parts.get().file.name
    unfinished = storing("uploads/1/half", ContentFile(b"rows"))
    unfinished.__enter__()

    work_on_retention()
    assert stored() == [kept, "uploads/1/half"]
    sweep_a_day_later()
    assert stored() == [kept]


def test_a_file_that_was_cleaned_up_before_its_writer_woke_up_gets_no_record(stored):
    with pytest.raises(OSError, match="too long"), storing("uploads/1/slow", ContentFile(b"rows")):
        sweep_a_day_later()
        keep("uploads/1/slow")


@pytest.mark.skipif(not stack.PRODUCTION, reason="a commit to SQLite is never in doubt")
def test_a_file_stays_if_its_record_commits_after_the_writer_gave_up(stored):
    def commit_late():
        with closing(connection), transaction.atomic():
            keep("uploads/1/late")
            kept.set()
            cursor = connection.cursor()
            waiting = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
            wait_for(lambda: cursor.execute(waiting).fetchone())

    kept = Event()
    with ThreadPoolExecutor(1) as threads, storing("uploads/1/late", ContentFile(b"rows")):
        threads.submit(commit_late)
        assert kept.wait(30)

    assert (stored(), Orphan.objects.count()) == (["uploads/1/late"], 0)


def test_a_worker_whose_run_was_deleted_meanwhile_leaves_no_file(picky, stored):
    run, node = start(picky), claim_node("default")

    portal = NodePortal(node)
    reload(run).delete()

    with pytest.raises(IntegrityError):
        portal.keep_rejects(RejectBatch(uuid4(), [("bad_value", "price", "is no number", 1)], ["{}"]))

    assert (stored(), RejectPart.objects.count()) == ([], 0)


def test_a_deletion_outlasts_an_outage_of_the_storage(picky, tenant_admin, stored, monkeypatch):
    def fail(storage, name):
        raise OSError("The storage is down.")

    run = run_now(picky)
    with monkeypatch.context() as outage:
        outage.setattr(FileSystemStorage, "delete", fail)
        delete_run(member=tenant_admin, run=run)
        sweep_a_day_later()
    assert len(stored()) == 1

    sweep_a_day_later()

    assert (stored(), Orphan.objects.count()) == ([], 0)


def test_an_upload_has_one_file_until_its_record_goes(editor, stored):
    for content in b"old", b"new":
        upload = save_upload(member=editor, file=ContentFile(content, "a.csv"), replace=True)
    with pytest.raises(Invalid):
        save_upload(member=editor, file=ContentFile(b"refused", "a.csv"))
    sweep_a_day_later()
    assert stored() == [upload.stored_as]

    Upload.objects.all().delete()

    assert stored() == []
