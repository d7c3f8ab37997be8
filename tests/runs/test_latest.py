from django.db import connection

from apps.runs.latest import find_latest_runs, find_recent_ids
from apps.runs.models import Run
from tests.support.cast import connect
from tests.support.pages import add_run, add_workflow
from tests.support.races import on_postgresql

READ = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'runs_run'"


@on_postgresql
def test_a_quiet_workflows_last_runs_are_found_without_reading_the_others(acme, viewer, tmp_path):
    connect(acme, "warehouse", f"sqlite:///{tmp_path}/warehouse.db")
    quiet, busy = add_workflow(acme, "quiet"), add_workflow(acme, "busy")
    last, model = add_run(quiet), add_run(busy)
    same = {name: getattr(model, name) for name in ("tenant", "workflow", "type", "status", "finished_at")}
    Run.objects.bulk_create(Run(**same) for _ in range(2000))

    with connection.cursor() as cursor:
        cursor.execute("ANALYZE runs_run")
        [before] = cursor.execute(READ).fetchone()
        found = find_recent_ids(Run.objects.regular(), [quiet.pk], 10), find_latest_runs(viewer, [quiet])
        [after] = cursor.execute(READ).fetchone()

    assert (found[0], found[1][quiet.pk].run, found[1][quiet.pk].success) == ([last.pk], last, last)
    assert after - before < 100
