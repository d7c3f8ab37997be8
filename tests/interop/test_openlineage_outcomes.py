import pytest

from apps.alerts.evaluate import evaluate_run
from apps.runs.models import Run
from tests.support.openlineage import make_event, send


def make_tested(kind, *assertions, job_type="MODEL", error=None):
    """With each assertion once in full, and once more with only the older fields."""
    event = make_event("tests", kind, error=error)
    full = [{"assertion": "unique", "name": f"test {at}", **one} for at, one in enumerate(assertions)]
    older = [{name: value for name, value in one.items() if name != "status"} for one in full]
    dataset = {"namespace": "db", "name": "orders"}
    dataset["facets"] = {"dataQualityAssertions": {"assertions": full}}
    dataset["inputFacets"] = {"dataQualityAssertions": {"assertions": older}}
    event["job"]["facets"] = {"jobType": {"jobType": job_type}}
    return event | {"inputs": [dataset]}


SKIPPED, FAILED = {"success": False, "status": "skip"}, {"success": False, "status": "fail"}


@pytest.mark.parametrize(
    ("event", "status"),
    [
        (make_tested("COMPLETE", SKIPPED), "success"),
        (make_tested("COMPLETE", {"success": False, "status": "SKIPPED"}), "success"),
        (make_tested("COMPLETE", {"success": False, "status": "pass"}), "success"),
        (make_tested("COMPLETE", SKIPPED, FAILED), "warning"),
        (make_tested("COMPLETE", SKIPPED, {"success": False}), "warning"),
        (make_tested("COMPLETE", {"success": True, "status": "fail"}), "warning"),
        (make_tested("COMPLETE", {"success": False, "status": "error"}), "warning"),
        (make_tested("COMPLETE", {"success": False, "status": "novel"}), "warning"),
        (make_tested("FAIL", SKIPPED, {"success": True}, job_type="TEST"), "cancelled"),
        (make_tested("FAIL", SKIPPED, FAILED, job_type="TEST"), "failed"),
        (make_tested("FAIL", SKIPPED, job_type="TEST", error="No connection"), "failed"),
        (make_tested("FAIL", SKIPPED), "failed"),
    ],
)
def test_an_assertions_status_decides_whether_it_failed(operator, event, status):
    send(operator, event)
    assert Run.objects.get().status == status


@pytest.mark.parametrize(("status", "warning"), [("fail", "The assertion no_orphans failed."), ("skip", "")])
def test_a_test_of_the_run_itself_counts_too(operator, status, warning):
    event = make_event("tests", "COMPLETE")
    event["run"]["facets"]["test"] = {"tests": [{"name": "no_orphans", "status": status, "severity": "warn"}]}
    send(operator, event)
    assert Run.objects.get().warning == warning


NOT_NULL = {"assertion": "not_null", "name": "not_null_orders_id", "column": "id", "success": False}
NAMED = "The assertion not_null_orders_id failed on orders.id."
ONLY_WARNS = {"success": False, "severity": "warn", "column": "a"}


def test_a_failed_job_names_its_assertion_and_keeps_its_message_from_channels(operator):
    event = make_tested("FAIL", ONLY_WARNS, NOT_NULL, FAILED | {"column": "z"}, error="Found 4111")
    event["run"]["facets"]["test"] = {"tests": [{"name": "not_null_orders_id", "status": "fail"}]}
    send(operator, event)

    run = Run.objects.get()
    assert run.error == f"{NAMED} So did 1 more: “Found 4111”."
    assert evaluate_run(run).problems["failed"].endswith(f"(assertion_failed). {NAMED} So did 1 more.")


def test_an_assertion_that_only_warns_is_not_blamed_for_an_error(operator):
    send(operator, make_tested("FAIL", ONLY_WARNS, error="No connection"))
    assert Run.objects.get().error == "No connection"


@pytest.mark.parametrize("child", ["COMPLETE", "FAIL"])
@pytest.mark.parametrize(("parent", "alert"), [("COMPLETE", "check_warning"), ("FAIL", "failed")])
def test_a_childs_assertion_is_named_in_its_parents_alert(operator, child, parent, alert):
    event = make_tested(child, NOT_NULL)
    event["run"]["facets"] = make_event("tests", parent="build")["run"]["facets"]
    send(operator, event, make_event("build", parent))

    run = Run.objects.get()
    assert (run.error or run.warning).endswith(NAMED)
    assert evaluate_run(run).problems[alert].endswith(NAMED)


def test_a_test_that_dbt_skipped_is_not_blamed_for_the_one_that_failed(operator):
    """As `dbt-ol build` sends them: at one instant, with no status, and with `actual` only if it ran."""
    skipped = NOT_NULL | {"name": "not_null_downstream"}
    for uid, checks in {"a": [skipped], "b": [skipped | {"column": "a"}, NOT_NULL | {"actual": "1"}]}.items():
        event = make_event(uid, "FAIL", parent="build") | {"inputs": make_tested("FAIL", *checks)["inputs"]}
        event["job"]["facets"] = {"jobType": {"integration": "DBT", "jobType": "TEST"}}
        send(operator, event)
    singular = make_event("a singular", "FAIL", parent="build")
    singular["job"]["facets"] = event["job"]["facets"]
    singular["run"]["facets"]["test"] = {"tests": [{"name": "test.shop.positive", "status": "fail"}]}
    send(operator, singular, make_event("build", "FAIL"))

    run = Run.objects.get()
    assert run.error == NAMED
    assert run.nodes.get(step="a").error.endswith("did not pass on orders.id, and may have been skipped.")
