"""Change a column of a table that a workflow writes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from apps.connections.models import Connection
from apps.core.db.locks import lock_tenant, retry_on_deadlock
from apps.core.errors import Invalid, Refused
from apps.core.validation import explain_first
from apps.engine.columns import fold_name
from apps.engine.definition.alter import AlterSpec
from apps.engine.definition.placeholders import PLACEHOLDER, dump
from apps.engine.definition.system_steps import dump_system_step
from apps.engine.worker import handlers
from apps.execution.actions.start import launch, reload_for
from apps.execution.worker.rpc import Unanswered, ask
from apps.locks.models import Lock
from apps.locks.services import digest_key
from apps.locks.waits import describe_holder
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run, Scope
from apps.workflows.after.tables import TableIndex
from apps.workflows.column_uses import ColumnUse, ColumnUses
from apps.workflows.confirmations import check_confirmation, fingerprint_workflow
from apps.workflows.models import Workflow
from apps.workflows.replicas import explain_unknown_tables
from apps.workflows.streams import name_in_ledger
from apps.workflows.target_names import expand_name, list_choices, normalize_name
from apps.workflows.targets import list_written

MAX_WARNINGS = 20
UNNAMED_USE = "Another workflow uses this table too, and may need the column."


class TableBusy(Refused):
    """Another run has locked the table. Pass `when_free` to queue the change behind that run."""


class ColumnNeeded(Refused):
    """Workflows need the column, and the caller has not agreed to change it anyway."""


def read_change(values: Mapping[str, Any]) -> AlterSpec:
    try:
        return AlterSpec.model_validate(values)
    except ValidationError as error:
        raise Invalid(explain_first(error)) from None


def alter_table(
    *,
    member: Member,
    workflow: Workflow,
    change: AlterSpec,
    agree: Callable[[list[str]], bool] = lambda warnings: False,
    when_free: bool = False,
    foreground: bool = False,
    confirmation: str = "",
) -> Run:
    """Queue the change. If workflows need the column, `agree` gets the warnings and says whether to go on."""
    workflow = reload_for(member, Action.EDIT, workflow)
    check_confirmation(confirmation, checked := fingerprint_workflow(workflow))
    change, connection = _resolve(member, workflow, change)
    if (warnings := _warn(member, workflow, change, connection)) and not agree(warnings):
        raise ColumnNeeded(f"The column {change.column} of {change.table} is in use, so nothing was changed.")
    agent = workflow.agent
    keys = [] if when_free else ask(member, connection, handlers.find_locks, agent=agent, change=change)

    @retry_on_deadlock
    def start() -> Run:
        with lock_tenant(member.tenant_id) as now:
            check_confirmation(checked, fingerprint_workflow(reload_for(member, Action.EDIT, workflow)))
            queue = Lock.objects.filter(key__in=map(digest_key, keys)).exclude(state=Lock.State.UNSETTLED)
            # A stream's poll soon ends, and the change then gets the lock before the next one.
            if ahead := queue.exclude(node__run__is_routine=True).first():
                raise TableBusy(f"{change.table} is busy: {describe_holder(member, ahead)}.")
            details = {"change": dump(change)} | ({"in_use": True} if warnings else {})
            audit.record(member, "table.alter", f"{change.connection}: {change.table}", **details)
            steps = [dump_system_step("change", "alter", change)]
            return launch(
                member, workflow, now, foreground=foreground, scope=Scope.SCHEMA, system_steps=steps
            )

    return start()


def list_warnings(*, member: Member, workflow: Workflow, change: AlterSpec) -> list[str]:
    """Return a sentence for each step that the change may break, and change nothing."""
    workflow = reload_for(member, Action.EDIT, workflow)
    return _warn(member, workflow, *_resolve(member, workflow, change))


def list_tables(workflow: Workflow) -> list[tuple[str, str]]:
    """Return the (connection, table) pairs that the workflow writes. Runs show what a placeholder names."""
    written = list(dict.fromkeys(list_written(workflow)))
    found = [pair for pair in written if not PLACEHOLDER.search(pair[1])]
    if len(found) < len(written):
        index = TableIndex(workflow.tenant_id)
        known = {key for pair in found for key in index.find_keys(*pair)}
        for connection, pattern in written:
            for name in expand_name(workflow, connection, pattern):
                if known.isdisjoint(keys := index.find_keys(connection, name)):
                    found.append((connection, name))
                    known |= keys
    return found


def explain_missing_tables(workflow: Workflow) -> str:
    """Return a sentence about tables that cannot be offered until the workflow has run, or ""."""
    for connection, name in list_written(workflow):
        if not expand_name(workflow, connection, name):
            return f"The tables that `{name}` stands for are not known yet. Run the workflow first."
    return explain_unknown_tables(workflow)


def find_table(workflow: Workflow, table: str, connection: str = "") -> tuple[str, str]:
    """Return the one of `list_tables` that a name means, whatever its letter case and default schema."""
    tables = list_tables(workflow)
    among = [pair for pair in tables if connection in ("", pair[0])]
    index = TableIndex(workflow.tenant_id)
    found = (
        [pair for pair in among if pair[1] == table]
        or [pair for pair in among if normalize_name(pair[1]) == normalize_name(table)]
        or [pair for pair in among if index.find_keys(*pair) & index.find_keys(pair[0], table)]
    )
    if len(found) == 1:
        return found[0]
    labels = list_choices(": ".join(pair) for pair in found or tables)
    if found:
        raise Invalid(f"`{table}` matches several tables. Name one exactly, with its connection: {labels}.")
    sentences = [
        f"{workflow} does not write {table}{f' in {connection}' if connection else ''}.",
        labels and f"Its tables are {labels}.",
        explain_missing_tables(workflow),
    ]
    raise Invalid(" ".join(filter(None, sentences)))


def _resolve(member: Member, workflow: Workflow, change: AlterSpec) -> tuple[AlterSpec, Connection]:
    _, table = find_table(workflow, change.table, change.connection)
    connection = Connection.objects.restrict(member, Action.EDIT).filter(name=change.connection).first()
    if connection is None:
        member.deny(f"using the connection {change.connection}")
    return change.model_copy(update={"table": table}), connection


def _warn(member: Member, workflow: Workflow, change: AlterSpec, connection: Connection) -> list[str]:
    if change.operation in ("add", "drop_not_null"):
        return []
    finder = ColumnUses(member.tenant_id, change.connection, change.table, change.column)
    uses = sorted(finder.find_all(), key=lambda use: use.workflow != workflow)
    copies = [use for use in uses if use.copied_from]
    loaded: dict[ColumnUse, list[str] | None] = {}
    if copies:
        steps = [
            use.workflow.stream_prefix + name_in_ledger(use.workflow.version, use.step) for use in copies
        ]
        with suppress(Unanswered):  # Each of these steps may then load the column.
            found = ask(
                member,
                connection,
                handlers.list_loaded,
                agent=workflow.agent,
                table=change.table,
                steps=steps,
            )
            loaded = dict(zip(copies, found, strict=False))
    visible = set(Workflow.objects.restrict(member).values_list("pk", flat=True))

    def explain() -> Iterator[str]:
        for use in uses:
            columns = loaded.get(use)
            if columns is not None and fold_name(change.column) not in map(fold_name, columns):
                continue
            if use.workflow.pk not in visible:
                yield UNNAMED_USE
            elif member.may(Action.VIEW_OBJECTS, use.workflow.type_id):
                yield _explain_use(use, change, is_certain=columns is not None)
            else:
                yield f"The workflow `{use.workflow}` uses this table too, and may need the column."
        if finder.is_shared():
            yield UNNAMED_USE

    warnings = list(dict.fromkeys(explain()))
    rest = len(warnings) - MAX_WARNINGS
    return warnings[:MAX_WARNINGS] + ([f"And {rest:,} more."] if rest > 0 else [])


def _explain_use(use: ColumnUse, change: AlterSpec, *, is_certain: bool) -> str:
    subject = f"The step `{use.step}` of `{use.workflow}`"
    if not (source := use.copied_from):
        return f"{subject} {use.role}."
    advice = {
        "drop": f"To go on without it, give this table `exclude: [{source}]`, or take it out of `columns`.",
        "rename": f"To go on loading it, give this table `rename: {{{source}: {change.new_name}}}`.",
        "retype": "Later values must fit the new type.",
    }
    condition = "" if is_certain else f", if its source has `{source}`"
    return f"{subject} {use.role}{condition}. {advice[change.operation]}"
