import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.engine.dbt import artifacts
from apps.engine.dbt.artifacts import Artifacts, NodeResult, Resource, read_artifacts
from apps.engine.dbt.reports import make_reports
from apps.engine.definition.dbt import DbtSpec
from apps.engine.errors import StepError, cite, remove_citations
from apps.engine.steps import dbt
from tests.support.dbt import install_stand_in, make_artifacts, make_log, write_files

RESULTS, MANIFEST = "target/run_results.json", "target/manifest.json"
GOOD = make_artifacts(("model.orders", "success"))
ORDERS = {"node_info": {"unique_id": "model.shop.orders"}}
FINISHED = make_log(("NodeStart", ORDERS), ("NodeFinished", {**ORDERS, "run_result": {"status": "success"}}))
PARSE_ERROR = make_log(("MainEncounteredError", {"exc": "Compilation Error\n  'x' is undefined site-secret"}))


@pytest.fixture
def leave(steps, tmp_path):
    """Run a step whose dbt leaves these files, and return its reports."""

    def run(files, exit_code=0, **keys):
        options = {"profiles": tmp_path, "secrets": {"KEY": "site-secret"}}
        programs, reports = install_stand_in(tmp_path / "shop", files, exit_code, **options), []
        steps.do(dbt, DbtSpec(project="shop", **keys), programs=programs, keep_reports=reports.extend)
        return reports

    return run


@pytest.mark.parametrize(
    ("files", "exit_code", "code", "message"),
    [
        (PARSE_ERROR, 2, "dbt_failed", "dbt failed: “Compilation Error 'x' is undefined ***”."),
        ({}, 3, "program_failed", "exit code 3"),
        (GOOD, 1, "program_failed", "exit code 1"),
        ({}, 0, "dbt_no_results", "dbt wrote no run_results.json. What it did is unknown."),
        ({RESULTS: '{"results": [{"uniq'}, 0, "dbt_no_results", "run_results.json cannot be read"),
        ({RESULTS: "[" * 100_000}, 0, "dbt_no_results", "run_results.json cannot be read"),
        ({RESULTS: {"results": [7]}}, 0, "dbt_no_results", "a result without an id"),
        (make_log(("NodeStart", ORDERS)), 0, "dbt_no_results", "What it did is unknown"),
        (
            make_log(("MainReportVersion", {}))
            | {RESULTS: GOOD[RESULTS] | {"metadata": {"invocation_id": "old"}}},
            0,
            "dbt_no_results",
            "run_results.json is from another run",
        ),
        (make_artifacts(), 0, "dbt_nothing_selected", "dbt build found nothing to run for ordrs."),
        (make_artifacts(("operation.grant", "success")), 0, "dbt_nothing_selected", "nothing to run"),
        (make_artifacts(("model.a", "partial success")), 0, "dbt_build_failed", "Model a failed."),
        (
            make_artifacts(*((f"test.{name}", "fail") for name in "abcde")),
            1,
            "dbt_test_failed",
            "Test a failed: 3 rows. 4 more failed: test b, test c, test d, …",
        ),
    ],
)
def test_a_failure_says_why(leave, files, exit_code, code, message):
    with pytest.raises(StepError) as caught:
        leave(files, exit_code, select="ordrs")
    assert caught.value.code == code
    assert message in caught.value.message


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ({RESULTS: GOOD[RESULTS]}, "dbt wrote no manifest.json."),
        (GOOD | {MANIFEST: {"nodes": []}}, "manifest.json cannot be read"),
        (GOOD | {MANIFEST: " " * 2**20 + "{}"}, "manifest.json is over 1 MB"),
        (GOOD | FINISHED | {RESULTS: "{"}, "run_results.json cannot be read"),
        (GOOD | make_log(("NoNodesForSelectionCriteria", {"spec_raw": "ordrs"})), "project matches ordrs."),
    ],
)
def test_a_success_with_gaps_warns_and_keeps_its_nodes(steps, leave, monkeypatch, files, warning):
    monkeypatch.setattr(artifacts, "MAX_ARTIFACT_BYTES", 2**20)
    assert [(one.name, one.status) for one in leave(files, select="orders ordrs")] == [("orders", "success")]
    [warned] = steps.job.monitor.warnings
    assert warning in warned


def test_a_plain_success_has_outputs(steps, leave):
    leave(GOOD)
    assert (steps.result.outputs, steps.job.monitor.warnings) == (
        {"succeeded": 1, "warned": 0, "rows": 0},
        [],
    )


def test_a_large_project_keeps_all_its_progress_lines(steps, tmp_path):
    programs = install_stand_in(tmp_path, GOOD, profiles=tmp_path, environment={"LINES": "6000"})
    steps.do(dbt, DbtSpec(project="shop"), programs=programs)
    assert [one.text for one in steps.job.monitor.messages].count("line") == 6000


@pytest.mark.parametrize(
    ("in_sql", "expected"),
    [
        ('"dw"."S"."Orders"', ("S", "Orders")),
        ('"dw"."S".Orders', ("S", "orders")),
        ("dw.S.Orders", ("s", "orders")),
    ],
)
def test_a_name_that_dbt_does_not_quote_is_folded(tmp_path, in_sql, expected):
    node = {"name": "orders", "database": "dw", "schema": "S", "alias": "Orders", "relation_name": in_sql}
    write_files(tmp_path, GOOD | {MANIFEST: {"nodes": {"model.shop.orders": node}}})
    found = read_artifacts(tmp_path, "run_results.json")
    assert found.get_resource("model.shop.orders").relation == ("dw", *expected)


def test_a_unit_test_reads_no_table(steps, postgres, tmp_path):
    nodes = (
        ("unit_test.u", "pass", "model.a"),
        ("model.a", None),
        ("test.t", "pass", "model.b"),
        ("model.b", None),
    )
    programs = install_stand_in(tmp_path, make_artifacts(*nodes, database=postgres.endpoint.database))
    steps.do(dbt, DbtSpec(project="shop", connection="pg", command="test"), programs=programs)
    assert [table.name for table in steps.job.monitor.tables_read] == ["pg: s.b"]


def test_ids_in_which_dbt_masked_the_password_are_ignored(steps, leave):
    log = make_log(("NodeStart", {"node_info": {"unique_id": "model.*****.orders"}}))["logs/dbt.log"]
    assert len(leave(GOOD | {"logs/dbt.log": log.replace("this run", "this *****")})) == 1
    assert steps.job.monitor.warnings == []


def test_a_skip_names_the_failure_that_held_it_up(tmp_path):
    files = make_artifacts(
        ("model.a", "success"),
        ("model.b", "success"),
        ("test.a_to_b", "fail", "model.a", "model.b"),
        ("test.a_unique", "fail", "model.a"),
        ("model.on_a", "skipped", "model.a"),
        ("model.ephemeral", None, "model.b"),
        ("model.on_both", "skipped", "model.a", "model.ephemeral"),
        ("test.on_both_unique", "skipped", "model.on_both"),
        ("unit_test.sums", "fail", "model.c"),
        ("model.c", "skipped"),
        ("exposure.board", "skipped", "model.c"),
    )
    write_files(tmp_path, files)
    reports = make_reports(read_artifacts(tmp_path, "run_results.json"), str).values()
    assert {one.name: one.message for one in reports if one.status == "skipped"} == {
        "on_a": "Skipped because test a_unique failed.",
        "on_both": "Skipped because test a_to_b failed.",
        "on_both_unique": "Skipped because test a_to_b failed.",
        "c": "Skipped because unit test sums failed.",
    }


@given(st.lists(st.tuples(st.sets(st.integers(0, 11), max_size=3), st.booleans()), max_size=12))
def test_each_skip_is_blamed_on_a_failed_ancestor(models):
    found, blockers = Artifacts(), []
    for at, (parents, breaks) in enumerate(models):
        earlier, unique_id = [one for one in parents if one < at], f"model.p.m{at}"
        above = {name for one in earlier for name in blockers[one]}
        blockers.append(above or ({f"m{at}"} if breaks else set()))
        found.resources[unique_id] = Resource(f"m{at}", tuple(f"model.p.m{one}" for one in earlier))
        found.results[unique_id] = NodeResult(
            unique_id, "skipped" if above else "error" if breaks else "success"
        )
    for report, names in zip(make_reports(found, str).values(), blockers, strict=True):
        if report.status == "skipped":
            assert report.message in [f"Skipped because model {name} failed." for name in names]


@given(st.text(alphabet="“”: a\n", min_size=1))
def test_nothing_of_a_cited_message_is_left_for_a_channel(said):
    assert remove_citations(f"Model x failed{cite(said)}. 1 more.") == "Model x failed. 1 more."
