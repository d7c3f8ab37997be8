"""Runs a sql step."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from apps.engine import ledger
from apps.engine.connectors import connect, find_endpoint
from apps.engine.connectors.database import ScriptRunner
from apps.engine.connectors.sql.sql_lineage import find_read_tables
from apps.engine.connectors.sql.statements import Statement
from apps.engine.definition.sql import SqlSpec
from apps.engine.errors import StepError
from apps.engine.job import Job, Result, Table
from apps.engine.monitor import Activity, Counts
from apps.engine.outputs import limit_outputs

# The tables that SQL inserts into, and the sequences that it names.
SEQUENCE_USERS = re.compile(r"""\b(?:into\s+|(?:next|set)val\s*\(\s*')((?:"[^"]+"|[\w.])+)""", re.IGNORECASE)


def _open_target(spec: SqlSpec, job: Job) -> AbstractContextManager[ScriptRunner]:
    connector = connect(find_endpoint(job.endpoints, spec.connection), job.monitor)
    return job.share_target(ScriptRunner.require(connector))


def find_tables(spec: SqlSpec, job: Job) -> list[Table]:
    with _open_target(spec, job) as database:
        # Even with no `writes`, the step writes the ledger, which some systems lock as they do any table.
        if not spec.writes and database.one_writer:
            return [replace(database.identify(ledger.NAME), name="")]
        return list({table.identity: table for table in map(database.identify, spec.writes)}.values())


def run(spec: SqlSpec, job: Job) -> Result:
    job.monitor.activity = Activity.SQL
    with _open_target(spec, job) as database:
        statements = database.split_statements(spec.run)
        _check(database, statements, spec)
        if not job.is_test_run:
            job.monitor.tables_read += find_read_tables(database, spec.run)
        database.prepare_script()
        try:
            with ledger.writing(database, job, transactional=spec.transaction) as entry:
                if job.is_test_run:
                    _shield_sequences(database, spec)
                outputs: dict[str, Any] = {}
                rows = sum(
                    _run_one(database, statement, spec, job, outputs if statement is statements[-1] else None)
                    for statement in statements
                )
                if database.in_transaction and not spec.transaction:
                    raise StepError("open_transaction", "The SQL ends inside a transaction. Add COMMIT.")
                entry.result = Result(limit_outputs({"rows": rows} | outputs, job.monitor))
        except BaseException:
            if spec.transaction:
                job.monitor.counts = Counts()
            raise
    return entry.result


def _check(database: ScriptRunner, statements: Sequence[Statement], spec: SqlSpec) -> None:
    if not statements:
        raise StepError("bad_sql", "`run` holds only comments. Give it at least one SQL statement.")
    for table in spec.writes if spec.transaction else ():
        database.check_writable(database.locate(table))
    for statement in statements:
        if spec.transaction and database.commits(statement):
            raise StepError(
                "commits_by_itself",
                f"Line {statement.line} of the SQL has {statement.verb}, which commits or starts a "
                "transaction, but the step is already one transaction. Remove it, or add "
                "`transaction: false` to the step.",
            )


def _shield_sequences(database: ScriptRunner, spec: SqlSpec) -> None:
    for name in dict.fromkeys((*spec.writes, *SEQUENCE_USERS.findall(spec.run))):
        try:
            located = database.locate(name)
        except StepError:
            continue  # The pattern also finds words in comments.
        database.shield_sequences(located)


def _run_one(
    database: ScriptRunner, statement: Statement, spec: SqlSpec, job: Job, outputs: dict[str, Any] | None
) -> int:
    rows = 0
    try:
        if outputs is not None and (statement.only_reads or statement.verb == "CALL"):
            outputs |= database.fetch_first_row(statement, job.parameters)
        else:
            rows = database.run_script_statement(statement, job.parameters)
    except StepError as error:
        message = f"The statement on line {statement.line} of the SQL failed. {error.message}"
        if not spec.transaction:
            message += " What was committed before it stays."
        raise StepError(error.code, message, transient=error.transient and spec.transaction) from None
    _count(job.monitor.counts, statement.verb, rows)
    changed = f"changed {rows:,} {'row' if rows == 1 else 'rows'}" if rows else "done"
    job.monitor.log(f"{statement.verb} on line {statement.line}: {changed}.")
    return rows


def _count(counts: Counts, verb: str, rows: int) -> None:
    if verb == "DELETE":
        counts.deleted += rows
        return
    counts.received += rows
    counts.loaded += rows
    if verb in ("UPDATE", "MERGE"):
        counts.updated += rows
    else:
        counts.inserted += rows
