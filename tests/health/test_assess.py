from datetime import timedelta
from textwrap import dedent

import pytest
from django.utils import timezone

from apps.health.assess import assess
from apps.workflows.models import Workflow
from tests.support.cast import LOAD_PRICES, apply
from tests.support.running import run_now

pytestmark = pytest.mark.django_db(transaction=True)


def judge(workflow, **later):
    [found] = assess(Workflow.objects.filter(pk=workflow.pk), timezone.now() + timedelta(**later))
    return found


def test_the_same_file_loaded_again_does_not_make_the_data_younger(acme, prices):
    prices = apply(acme, dedent(LOAD_PRICES) + "expect: {max_age: 26h}\n")
    assert (judge(prices).health, judge(prices, hours=27).health) == ("never_run", "stale")
    first, again = run_now(prices), run_now(prices)

    late = judge(prices, hours=27)

    assert (judge(prices).health, judge(prices).data_as_of) == ("ok", first.new_data_at)
    assert (late.health, late.run_id, late.is_unhealthy) == ("stale", again.pk, True)
    assert late.reason.endswith("The last run loaded the same file again.")
