"""Keeps a tenant from loading on top of the rows that a deleted tenant of the same slug has left.

The two have different names in the ledger, such as `acme` and `acme~2`, so the later one starts without
watermarks. But `$(tenant)` leads both to the same tables and files, where an append would double rows.
"""

from collections.abc import Callable

from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.load.history import TargetHistory
from apps.engine.load.ownership import DATE, OwnershipGuard
from apps.engine.load.scope import match_scope


def check_table_is_clear(guard: OwnershipGuard) -> None:
    """Refuse while the table holds a predecessor's rows that this load cannot tell from its own."""
    owners = guard.owners
    ours = {column: value for column, value in guard.fixed.items() if not DATE.match(value)}
    for name in _list_predecessors(owners.tenant):
        if (marks := owners.listed.get(name)) is None:
            continue
        used = {column: values for column in ours if (values := marks.get(column))}
        if any(ours[column] not in used[column] for column in used.keys() & guard.scope.keys()):
            continue
        # A constant that has only ever had this one value marks all of the predecessor's rows.
        theirs = {column: ours[column] for column, values in used.items() if values == [ours[column]]}
        if guard.database.has_rows(guard.table.name, match_scope(theirs)):
            where = " and ".join(f"{column} is {value}" for column, value in theirs.items())
            advice = f"Delete the rows where {where}" if where else "Empty it"
            raise _refuse(owners.slug, f"{guard.table.name} holds", advice)
        del owners.listed[name]


def check_file_is_clear(
    history: TargetHistory, job: Job, path: object, holds_rows: Callable[[], bool]
) -> None:
    """Refuse a tenant's first write to a file that may hold a predecessor's rows."""
    tenant = job.stream.partition("/")[0]
    if not (names := _list_predecessors(tenant)) or history.state.get("cleared_for") == tenant:
        return
    streams = (stream for name in names for stream in history.ledger.list_streams(f"{name}/"))
    # The ledger says only that a step has written files here, and not which.
    if holds_rows() and any(stream.endswith(" > files") for stream in streams):
        raise _refuse(names[0], f"{path} may hold", "Move it away")
    history.state["cleared_for"] = tenant


def _list_predecessors(tenant: str) -> list[str]:
    slug, _, generation = tenant.partition("~")
    return [slug + f"~{number}" * (number > 1) for number in range(1, int(generation or 1))]


def _refuse(slug: str, finding: str, advice: str) -> StepError:
    return StepError(
        "deleted_tenants_rows",
        f"{finding} rows that an earlier tenant named {slug} loaded before it was deleted, so "
        f"nothing was changed. {advice}, or load somewhere else.",
    )
