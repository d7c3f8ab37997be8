"""Says whether a source's log can be followed, for Test connection and the wizard. Results are JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from apps.engine.cdc import open_log
from apps.engine.cdc.log import LoggedTable, LogOptions, Requirement
from apps.engine.connectors import connect
from apps.engine.connectors.tables import TableName
from apps.engine.endpoints import Endpoint, scrub
from apps.engine.errors import StepError, Stopped
from apps.engine.monitor import Monitor


def check_log(
    endpoint: Endpoint, monitor: Monitor, options: LogOptions, tables: Sequence[TableName]
) -> dict[str, Any]:
    """Return what the source lacks, and which of the tables would be compared instead. Change nothing."""
    logged: dict[TableName, LoggedTable] = {}
    try:
        with connect(endpoint, monitor) as source:
            log = open_log(source, options)
            requirements = log.list_requirements(tables)
            logged = log.open_snapshot(tables) if tables else {}
    except StepError as error:  # Some servers only speak the protocol, and have no such settings.
        requirements = [Requirement(f"The check failed. {scrub(error.message, [endpoint])}")]
    except Stopped:
        requirements = [Requirement("The check did not end in time.")]
    return {
        "can_follow": not requirements,
        "requirements": [asdict(one) for one in requirements],
        "sql": write_script(requirements, endpoint.database),
        "compared": [
            {"table": str(name), "reason": table.obstacle or "it has no key"}
            for name, table in logged.items()
            if table.obstacle or not table.key
        ],
    }


def write_script(requirements: Sequence[Requirement], database: str) -> str:
    """Return the SQL to hand to the database's owner, with the rest as comments."""

    def comment(text: str) -> str:
        # A line break in a table's name would end the comment, and the owner would run what follows it.
        return text and f"-- {' '.join(text.split())}"

    if not any(one.sql for one in requirements):
        return ""
    # A slot belongs to the database in which it is made, and some statements refuse to share a transaction.
    heading = comment(f"Run each statement by itself{f', in the database {database}' if database else ''}.")
    parts = (filter(None, [comment(one.problem), one.sql, comment(one.advice)]) for one in requirements)
    return "\n\n".join([heading, *map("\n".join, parts)])
