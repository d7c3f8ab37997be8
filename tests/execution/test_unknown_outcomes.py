"""A lost claim that cannot be settled in time, and what the next holder of its table makes of it."""

import pytest

from apps.execution import settling
from apps.locks.models import Lock
from tests.support.cast import reload
from tests.support.orders import list_loaded
from tests.support.running import lose_worker, run_now

pytestmark = pytest.mark.django_db(transaction=True)


def test_a_commit_that_was_never_reported_is_a_success(orders, warehouse):
    run, _ = lose_worker(orders, after_commit=True)
    assert Lock.objects.get().state == "releasing"

    settling.settle_lost_claims("default")

    assert (reload(run).status, reload(run).loaded, run.nodes.count()) == ("success", 3, 1)
    assert str(orders.watermarks.get()) == "load: 3"


@pytest.mark.parametrize(("after_commit", "verdict"), [(True, "success"), (False, "error")])
def test_the_next_holder_settles_an_unknown_outcome(orders, warehouse, after_commit, verdict):
    run, node = lose_worker(orders, after_commit=after_commit, unanswered=True)
    assert (reload(run).status, reload(run).error_code, run.nodes.count()) == ("error", "outcome_unknown", 1)

    assert run_now(orders).status == "success"

    assert list_loaded(warehouse) == [1, 2, 3]
    assert (reload(node).status, reload(run).error_code) == (verdict, "worker_lost")
    assert not Lock.objects.exists()
