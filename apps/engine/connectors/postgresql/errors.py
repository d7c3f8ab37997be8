"""Turns psycopg's errors into messages that quote no row."""

import re

import psycopg

from apps.engine.connectors.busy import refuse_busy
from apps.engine.connectors.database import RowRefused
from apps.engine.endpoints import Endpoint, scrub
from apps.engine.errors import StepError
from apps.engine.ssh.tunnel import blame_hop

# By SQLSTATE or its class: lost connections, deadlocks, exhausted resources, lock timeouts and restarts.
TRANSIENT = ("08", "40", "53", "55P03", "57P", "25P03")
# Bad data, broken constraints, oversized rows, a view's check and a trigger's own exception.
ROW_ERRORS = ("22", "23", "54000", "44", "P0001")
# What some types, such as tsvector and those of extensions, raise for a value that they cannot read.
UNREADABLE = ("42601", "XX000")
NEEDS_NO_TRANSACTION = "Add `transaction: false` to the step."
ADVICE = {
    "25001": NEEDS_NO_TRANSACTION,
    "2D000": NEEDS_NO_TRANSACTION,
    "25006": "A source is read-only, and a target must not be a standby.",
    "42501": "Grant it to the connection's user.",
    "42P01": "Check the table's name and schema.",
    "53200": "If it lacks shared memory, raise its max_locks_per_transaction.",
    "53100": "Make room on the server's disk.",
}
# A refused login comes with no SQLSTATE.
LASTING_REFUSAL = re.compile(
    "authentication|password|does not exist|pg_hba|permission denied|not permitted|certif"
)
# From the client's own library. The server's has a SQLSTATE.
NO_MEMORY = re.compile("(?:^|: )(?:out of memory|cannot allocate memory for)")
POOL_IS_FULL = "its pooler has no free connection to the server"
# From the server, from PgBouncer and from Supavisor.
BUSY = re.compile(
    f"{POOL_IS_FULL}|too many (?:clients|connections)|connection slots are reserved"
    "|no more connections allowed|query_wait_timeout|max client(?:s| connections) reached",
    re.IGNORECASE,
)


def translate(error: psycopg.Error, endpoint: Endpoint) -> StepError:
    state = error.sqlstate or ""
    text = error.diag.message_primary or str(error).partition("\n")[0]
    text = scrub(text, [endpoint]).rstrip(".")
    cause = text.rpartition("failed: ")[2].removeprefix("FATAL:").strip()
    if state in ("", "08P01", "53300") and BUSY.search(cause):
        return refuse_busy(endpoint, cause)
    if not state and "FATAL" not in text and NO_MEMORY.search(cause):
        message = (
            f"The worker ran out of memory for what connection {endpoint.name} sent or was to be sent. "
            "Give the worker more memory, or leave out very large values."
        )
        return StepError("out_of_memory", message, transient=True)
    if not state and isinstance(error, psycopg.OperationalError):
        lasting = bool(LASTING_REFUSAL.search(cause))
        advice = (
            "Check its user, password and database." if lasting else "Check that the server is reachable."
        )
        if "certif" in cause:
            advice = "Check the server's certificate, and the `sslmode` in the URL."
        message = f"Connection {endpoint.name} failed: {cause}. {advice}"
        return blame_hop(endpoint, StepError("connection_failed", message, transient=not lasting))

    code = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(error).__name__).lower()
    copying = re.search(r"^COPY .*?, line \d+(?:, column (.*?): )?", error.diag.context or "", re.MULTILINE)
    is_unreadable = state in UNREADABLE and bool(copying and copying[1])
    if state.startswith("22") or is_unreadable:
        # These messages quote the value, or give it after a colon.
        text = re.sub(r'".*"', "(hidden)", text, flags=re.DOTALL).partition(": ")[0]
    if state == "P0001":
        reason = "A trigger on the table refused the row."
    else:
        reason = f"{text[:1].upper()}{text[1:]}."
    message = f"PostgreSQL ({endpoint.name}) said: {text}. {ADVICE.get(state, '')}".strip()
    if state == "42501" and error.diag.source_function == "ExecWithCheckOptions":
        message = (
            f"PostgreSQL ({endpoint.name}) said: {text}. Give the connection's user a policy that allows it."
        )
        return RowRefused("row_security", message, reason=reason)
    if state.startswith(ROW_ERRORS) or is_unreadable:
        column = error.diag.column_name or (copying and copying[1]) or ""
        if not column and (key := re.match(r"Key \((.*?)\)=", error.diag.message_detail or "")):
            column = key[1].replace('"', "")
        return RowRefused(code, message, reason=reason, column=column)
    if state.startswith("42") and error.diag.message_hint:
        message += f" {error.diag.message_hint}"
    return StepError(code, message, transient=state.startswith(TRANSIENT))
