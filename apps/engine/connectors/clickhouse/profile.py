"""Overrides the settings of a user's profile that would cut or change a read or a write without an error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from apps.engine.errors import StepError

TABLE_FILTERS = "additional_table_filters"
# Past these limits the server gives an error, or with the mode `break` only a part of the rows.
OVERFLOWS = {
    "read_overflow_mode": ("max_rows_to_read", "max_bytes_to_read"),
    "read_overflow_mode_leaf": ("max_rows_to_read_leaf", "max_bytes_to_read_leaf"),
    "result_overflow_mode": ("max_result_rows", "max_result_bytes"),
    "timeout_overflow_mode": ("max_execution_time",),
    "timeout_overflow_mode_leaf": ("max_execution_time_leaf",),
    "group_by_overflow_mode": ("max_rows_to_group_by",),
    "sort_overflow_mode": ("max_rows_to_sort", "max_bytes_to_sort"),
    "set_overflow_mode": ("max_rows_in_set", "max_bytes_in_set"),
    "join_overflow_mode": ("max_rows_in_join", "max_bytes_in_join"),
    "distinct_overflow_mode": ("max_rows_in_distinct", "max_bytes_in_distinct"),
    "transfer_overflow_mode": ("max_rows_to_transfer", "max_bytes_to_transfer"),
}


def _off(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), "0")


# Without these the profile itself could not be read whole.
HANDSHAKE = _off("limit offset max_result_rows max_result_bytes") | {"additional_result_filter": ""}
# What every statement needs. Each value is written as system.settings shows it.
EXACT = {
    **_off("limit offset page discard_query_data run_query_in_background use_query_cache"),
    **_off("skip_unavailable_shards parallel_replicas_count external_storage_max_read_rows"),
    **_off("input_format_allow_errors_num input_format_allow_errors_ratio engine_file_empty_if_not_exists"),
    **_off("s3_ignore_file_doesnt_exist azure_ignore_file_doesnt_exist hdfs_ignore_file_doesnt_exist"),
    **_off("describe_include_subcolumns describe_include_virtual_columns"),
    **_off("date_time_64_output_format_cut_trailing_zeros_align_to_groups_of_thousands"),
    **dict.fromkeys(("select", "filter", "order", "sort", "additional_result_filter"), ""),
    "apply_deleted_mask": "1",
    "apply_patch_parts": "1",
    "date_time_output_format": "simple",
}
WRITING = {
    **_off(
        "async_insert insert_deduplicate materialized_views_ignore_errors ignore_drop_queries_probability"
    ),
    "deduplicate_insert": "disable",
    "insert_deduplication_token": "",
}
# Only for Towpath's own statements, since a tenant's SQL may rely on the profile's values.
OWN = _off(
    "empty_result_for_aggregation_by_empty_set aggregate_functions_null_for_empty data_type_default_nullable "
    "input_format_arrow_case_insensitive_column_matching"
)
# The rest are sent where the profile lets them be, and done without elsewhere.
NO_LIMITS = _off(
    "max_execution_time max_execution_time_leaf max_estimated_execution_time min_execution_speed "
    "min_execution_speed_bytes max_result_rows max_result_bytes"
)
FOR_READS = {
    **NO_LIMITS,
    **_off("output_format_arrow_string_as_string output_format_arrow_low_cardinality_as_dictionary"),
    **_off("do_not_merge_across_partitions_select_final use_skip_indexes_if_final"),
}
FOR_OWN = {
    **FOR_READS,
    **OWN,
    **WRITING,
    **_off("output_format_json_quote_64bit_integers extremes max_table_size_to_drop"),
    **_off("database_atomic_wait_for_drop_and_detach_synchronously"),
    "max_partitions_per_insert_block": "10000",
}
# By itself the server would answer before a mutation had ended, or a shard had its rows.
FOR_SCRIPTS = {
    **WRITING,
    "mutations_sync": "2",
    "lightweight_deletes_sync": "2",
    "alter_sync": "2",
    "distributed_foreground_insert": "1",
}
# One row, which no limit on a result can cut.
LIST_SETTINGS = """
    SELECT groupArray([name, value, toString(readonly OR min IS NOT NULL OR max IS NOT NULL)])
    FROM system.settings
"""


@dataclass(frozen=True)
class Profile:
    connection: str
    values: Mapping[str, str]
    locked: frozenset[str]

    @classmethod
    def read(cls, connection: str, settings: Sequence[Sequence[str]]) -> "Profile":
        """Build a profile from the result of LIST_SETTINGS."""
        locked = frozenset(name for name, _, is_locked in settings if is_locked != "0")
        return cls(connection, {name: value for name, value, _ in settings}, locked)

    def can_set(self, name: str, value: str) -> bool:
        return name in self.values and (name not in self.locked or self.values[name] == value)

    @property
    def filters_tables(self) -> bool:
        return TABLE_FILTERS in self.locked and self.values[TABLE_FILTERS] != "{}"

    def override(self, wanted: Mapping[str, str]) -> dict[str, str]:
        """Return the wanted settings that this server has, that differ, and that the user may change."""
        return {
            name: value
            for name, value in wanted.items()
            if self.values.get(name, value) != value and name not in self.locked
        }

    def check_writable(self) -> None:
        if self.values["readonly"] != "0":
            message = f"The ClickHouse user of connection {self.connection} may only read."
            raise StepError("read_only", f"{message} Write with a user whose setting readonly is 0.")
        self._require(WRITING | OWN)

    def _require(self, wanted: Mapping[str, str]) -> None:
        for name, value in wanted.items():
            if name in self.values and not self.can_set(name, value):
                raise self._refuse(name, value)

    def make_exact(self) -> dict[str, str]:
        """Return the overrides for every statement. Raise where one is needed and not allowed."""
        self._require(EXACT)
        # Where this one is locked, it says what the user may see, as a row policy does.
        wanted = {**EXACT, TABLE_FILTERS: "{}"}
        for mode, limits in OVERFLOWS.items():
            if self.values.get(mode, "throw") != "throw":
                # Without the limit all rows come. Failing that, an error is better than some of them.
                wanted |= dict.fromkeys(limits, "0") | {mode: "throw"}
                if mode in self.locked and not all(self.can_set(limit, "0") for limit in limits):
                    raise self._refuse(mode, "throw")
        return self.override(wanted)

    def _refuse(self, name: str, value: str) -> StepError:
        return StepError(
            "unsafe_profile",
            f"The ClickHouse user of connection {self.connection} has the setting {name} = "
            f"'{self.values[name]}', which can drop or change rows without an error, and may not change it. "
            f"Set it to '{value}' in the user's profile, or let the user change it (with readonly at 0 or 2, "
            "and no constraint on it).",
        )
