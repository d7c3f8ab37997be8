from apps.runs.status import Status
from tests.support.running import run_now


def test_a_run_applies_the_log_and_the_next_has_no_work(mirror, shop, warehouse):
    assert run_now(mirror).loaded == 5
    shop.execute("DELETE FROM orders WHERE id = 1; UPDATE customers SET email = NULL WHERE id = 2")

    run = run_now(mirror)

    assert (run.status, run.received, run.updated, run.deleted) == (Status.SUCCESS, 1, 1, 1)
    assert warehouse.query("SELECT id FROM orders") == [(2,), (3,)]
    assert run_now(mirror).status == Status.NO_WORK
