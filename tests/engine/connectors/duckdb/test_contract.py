"""The shared contract, with DuckDB as the database. What needs a savepoint or another dialect is left out."""

# The imports are the tests.
# ruff: noqa: F401

import pytest

from tests.engine.load.test_copy_modes import (
    test_a_missing_source_is_named,
    test_a_required_column_must_be_in_the_source,
    test_a_source_query_takes_parameters_and_cannot_write,
    test_a_source_that_fails_halfway_leaves_the_old_rows,
    test_a_table_can_be_replaced_from_itself,
    test_a_view_is_a_source,
    test_append_creates_the_table_and_then_adds_to_it,
    test_awkward_names_stay_names,
    test_merge_keeps_the_last_of_a_key_and_rejects_a_null_key,
    test_merge_needs_a_key_that_identifies_a_row,
    test_merge_takes_the_sources_key_and_counts_what_changed,
    test_replace_from_an_empty_source_needs_permission,
    test_replace_keeps_views,
)
from tests.engine.load.test_copy_rejects import (
    test_a_failed_copy_leaves_no_new_table,
    test_one_bad_row_fails_the_step_and_is_named_without_its_value,
    test_past_the_limit_nothing_loads,
)
from tests.engine.load.test_copy_values import (
    test_a_lone_column_keeps_null_apart_from_empty_text,
    test_an_enum_that_the_target_lacks_arrives_as_text,
    test_chinook_comes_back_exact,
    test_common_types_come_back_exact,
)
from tests.engine.load.test_stop_and_recovery import (
    test_a_claim_that_comes_twice_writes_once,
    test_a_claim_that_was_settled_first_cannot_write,
    test_each_copy_extends_its_stream,
    test_many_may_create_the_ledger_at_once,
    test_partly_committed_sql_settles_as_open,
    test_recovery_after_commit_returns_what_the_step_did,
)
from tests.engine.steps.test_alter import (
    change,
    test_a_column_loses_not_null_and_keeps_all_else,
    test_columns_are_added_renamed_retyped_and_dropped,
    test_retyping_keeps_values_exact,
    test_retyping_refuses_to_change_a_value,
)
from tests.engine.steps.test_sql import (
    test_a_failing_statement_rolls_back_the_others,
    test_sql_can_run_outside_a_transaction,
    test_statements_run_with_bound_parameters_and_are_counted,
)
from tests.engine.steps.test_test_run import test_a_test_run_of_a_first_load_leaves_not_even_a_ledger


@pytest.fixture
def target(duck):
    return duck


@pytest.fixture
def source(duck, steps, tmp_path):
    store = type(duck)("shop", f"duckdb:///{tmp_path}/shop.duckdb")
    steps.endpoints["shop"] = store.endpoint
    return store
