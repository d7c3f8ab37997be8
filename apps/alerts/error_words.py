"""Say what an error code means. An error's own text may quote a row, so a channel gets these words."""

# Each clause completes "The run failed:", and is followed by the codes that it stands for.
_CLAUSES = {
    # Connections
    "a server could not be reached": "connection_failed bastion_failed",
    "a server's name was not found": "unknown_host",
    "a server refused the login": "login_failed bad_credentials bad_private_key",
    "a server's certificate or host key could not be verified": "tls_failed bad_certificate "
    "host_key_changed host_key_unpinned",
    "a server has too many connections": "too_many_connections",
    "a server answered with an error": "http_status server_error source_failed",
    "a web request got no answer": "http_failed http_timeout",
    "a web service limits the rate of requests": "rate_limited",
    "a connection leads to an address or folder that is not allowed": "address_refused path_refused",
    "a connection does not exist": "unknown_connection connection_missing",
    "a connection's settings are wrong": "bad_url bad_settings wrong_region",
    "a connection's secrets cannot be read": "secret_unreadable",
    "the agent may not use a connection": "not_on_agent not_shared other_agent local_secret_refused",
    # Files
    "a file is missing": "missing_file",
    "a folder is missing": "missing_folder",
    "a file has not arrived in full": "file_growing missing_marker",
    "a file is empty": "empty_file",
    "a file cannot be read": "damaged_file unreadable_file unknown_format unsupported_file unclosed_quote",
    "a file is not in the expected encoding": "undecodable_file",
    "a file has changed unexpectedly": "file_changed loaded_file_changed",
    "a file can be read in more than one way": "ambiguous_date ambiguous_footer ambiguous_header "
    "ambiguous_records ambiguous_separator ambiguous_sheet",
    "a file lacks the expected sheet or records": "missing_sheet missing_records",
    "a file cannot be written": "unwritable_file file_exists",
    # Tables
    "a table is missing": "missing_table undefined_table table_gone no_tables",
    "a column is missing": "missing_column undefined_column unknown_column no_matching_columns",
    "the source has lost a column": "lost_column",
    "two columns have the same name": "repeated_column ambiguous_column",
    "a table has no usable key": "missing_key key_not_unique key_changed",
    "a table or database is locked by another program": "table_busy database_locked lock_not_available",
    "a table was changed while it was in use": "source_changed table_changed",
    "a target could not follow a schema change": "schema_change_failed",
    "a target has been emptied since it was loaded": "table_emptied",
    "the source gave no rows, so the target was kept": "empty_source",
    "too many rows would have been deleted": "too_many_deletes",
    "deleting rows would have changed another table": "delete_would_cascade replace_would_cascade "
    "truncate_would_cascade",
    "the database denied a permission": "insufficient_privilege row_security read_only_sql_transaction",
    "the database refused a statement": "sql_error sql_refused syntax_error bad_sql raise_exception",
    "the database cancelled a statement": "query_canceled deadlock_detected",
    "the source's change log cannot be read": "no_log log_not_ready log_dropped slot_busy slot_not_made",
    "a web service's pages did not add up": "pages_overlap records_moved wrong_total",
    # Rows. These are also the codes of rejected rows.
    "too many rows were rejected": "too_many_errors",
    "a value is not a number": "invalid_number not_finite",
    "a value is not a date or a time": "invalid_date invalid_time invalid_timestamp",
    "a value is not of its column's type": "invalid_value invalid_boolean invalid_uuid invalid_binary "
    "guessed_type",
    "a value does not fit its column": "too_long overflow out_of_range lost_digits lost_time",
    "a required value is missing": "not_null not_null_violation null_key",
    "a key is there already": "unique_violation",
    "a row refers to another that is missing": "foreign_key_violation",
    "a row breaks a constraint": "check_violation constraint_violation",
    "a row has the wrong number of fields": "ragged_row",
    "a record is not valid JSON": "invalid_json",
    "a cell cannot be read": "cell_error",
    "an expression could not be worked out": "expression_failed bad_expression bad_formula bad_placeholder",
    # Steps
    "a check found what it should not": "check_failed",
    "a program failed": "program_failed tap_failed dbt_failed dbt_no_results",
    "another tool reported a failure": "external_failed external_failed_unexplained",
    "the tool that runs it has stopped reporting": "silent",
    "a nested workflow failed": "nested_failed",
    "a nested workflow could not start": "workflow_missing bad_call being_reset being_backfilled",
    "it ran past its time limit": "timeout",
    "the definition is no longer valid": "invalid_definition",
    # Towpath itself
    "its worker was lost": "worker_lost worker_shut_down",
    "it is not known whether the step committed": "outcome_unknown",
    "the command that was running it ended": "command_lost",
    "its agent was withdrawn from the tenant": "agent_withdrawn",
    "Towpath was restored from a backup": "restored",
    "there was not enough memory": "out_of_memory",
    "Towpath could not write its own files": "disk_full spool_failed storage_failed",
    "Towpath had an internal error": "internal_error",
}
CLAUSES = {code: clause for clause, codes in _CLAUSES.items() for code in codes.split()}


def explain_code(code: str) -> str:
    """Return a clause for the code. A rare one, or a third party's, is read out as its own words."""
    return CLAUSES.get(code) or code.replace("_", " ")[:60]


def tell_cause(code: str) -> str:
    """Return the end of a sentence that says what failed. It keeps the code, which receivers may match."""
    words = f": {CLAUSES[code]}" if code in CLAUSES else ""
    return f"{words} ({code})." if code else "."
