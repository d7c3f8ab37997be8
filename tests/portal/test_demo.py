from django.utils import timezone

from apps.health.assess import assess
from apps.health.causes import list_causes
from apps.nodes.metrics.replicated_tables import list_schema_changes
from apps.portal import demo
from apps.runs.models import Run
from apps.workflows.models import Workflow
from tests.support.cast import find_by_password
from tests.support.health import put_off_slots


def test_the_demo_has_a_real_history_and_installs_once(transactional_db, settings, tmp_path):
    settings.TOWPATH_HOME = settings.TOWPATH_PRIVATE = tmp_path

    logins = demo.install()
    runs = Run.objects.count()

    assert all(find_by_password(login.username, login.password) for login in logins)
    [failed] = Run.objects.filter(status__in=["failed", "error"]).exclude(workflow__name="berths")
    assert (failed.workflow.name, "line 20" in failed.error) == ("stock", True)
    assert Run.objects.filter(status="success", loaded__gt=20_000).exists()
    assert Run.objects.filter(status="warning", failed=1).count() == 4
    nightly = Run.objects.get(workflow__name="nightly").nodes
    assert list(nightly.filter(step="rates").values_list("status", flat=True)) == ["failed", "success"]
    assert nightly.filter(step="export", status="success").count() == 4
    assert [nightly.get(step=step).status for step in ("month-end", "note")] == ["skipped", "success"]
    assert Run.objects.get(workflow__name="forecast").status == "cancelled"
    mirrors = Run.objects.filter(workflow__name="mirror", tenant__slug="boatyard")
    verified, loaded = mirrors.get(scope="verify"), mirrors.filter(scope="workflow").latest("pk")
    bookings = loaded.nodes.get(label="bookings")
    assert min(bookings.inserted, bookings.updated, bookings.deleted) > 0
    changes = [(one.kind, one.table) for one in list_schema_changes(loaded.nodes.all())]
    assert changes == [("column_added", "bookings"), ("table_added", "reviews")]
    assert verified.nodes.get(label="customers").outputs["verification"]["different"] == 2
    assert str(list_causes()[0]) == "3 tenants: No file in connection inbox matches berths.csv."
    put_off_slots()
    stale = [one.reason for one in assess(Workflow.objects.all(), timezone.now()) if one.health == "stale"]
    for cause in "found nothing new", "same file again", "switched off":
        assert sum(cause in reason for reason in stale) == 1, stale
    assert demo.install() == logins
    assert Run.objects.count() == runs
