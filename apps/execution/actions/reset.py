"""Reset, Truncate and Reset, and Set watermark. Each is a run, so that a worker does it under table locks."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from apps.connections.models import Connection
from apps.core.db.locks import lock_tenant, retry_on_deadlock
from apps.core.errors import Invalid, Refused
from apps.engine.definition.placeholders import PLACEHOLDER
from apps.engine.definition.reset import ResetSpec, WatermarkSpec
from apps.engine.definition.system_steps import dump_system_step
from apps.engine.worker import handlers
from apps.execution.actions.cursor_types import ask_cursor_types, check_values, guess_cursor_type
from apps.execution.actions.start import explain_busy, launch, reload_for
from apps.execution.worker.rpc import Unanswered, ask
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run, Scope
from apps.workflows.confirmations import check_confirmation, fingerprint_loads
from apps.workflows.models import Workflow
from apps.workflows.replicas import explain_unknown_tables, list_copies
from apps.workflows.streams import filter_watermarks, name_in_ledger, read_bindings
from apps.workflows.target_names import find_target, list_family
from apps.workflows.targets import Scopes, find_other_writer, list_scopes

MAX_AUDITED_WATERMARKS = 100


@dataclass(frozen=True)
class TruncateTarget:
    """A table that Truncate and Reset would empty."""

    connection: str
    table: str
    rows: int | None  # None where the table does not exist, or could not be counted
    problem: str = ""
    scopes: Scopes = ()  # If there are any, only the rows in them are counted and deleted.

    @property
    def share(self) -> str:
        """Describe which rows are deleted, or return "" if all are."""
        scopes = (" and ".join(f"{name} is {value}" for name, value in one.items()) for one in self.scopes)
        return f"only where {', or '.join(scopes)}" if self.scopes else ""


def _describe_watermarks(workflow: Workflow) -> dict[str, Any]:
    """Return, for the audit trail, the watermarks that a reset forgets."""
    values = dict(workflow.watermarks.values_list("stream", "value")[: MAX_AUDITED_WATERMARKS + 1])
    if len(values) > MAX_AUDITED_WATERMARKS:
        return {"watermarks": f"over {MAX_AUDITED_WATERMARKS}"}
    return {"before": {"watermark": values}} if values else {}


@retry_on_deadlock
def reset_workflow(
    *,
    member: Member,
    workflow: Workflow,
    truncate: bool = False,
    table: str = "",
    foreground: bool = False,
    confirmation: str = "",
) -> Run:
    """Forget the watermarks and, with `truncate`, empty the target tables. Each connection is one step.

    `table` limits that to one table, named as `find_target` accepts it.
    """
    with lock_tenant(member.tenant_id) as now:
        workflow = reload_for(member, Action.RESET, workflow)
        if reason := explain_no_reset(member, workflow, truncate=truncate, table=table):
            raise Refused(reason)
        check_confirmation(confirmation, fingerprint_loads(workflow))
        system_steps = []
        turns = [turn for route in read_bindings(workflow.version).values() for turn in route.turns]
        epoch = max((turn["epoch"] for turn in turns if "connection" in turn), default=0)
        for name, tables in list_targets(workflow, table).items():
            spec = ResetSpec(
                connection=name,
                prefix=workflow.stream_prefix,
                truncate=tables if truncate else (),
                scopes=_pick_scopes(workflow, name, tables) if truncate else {},
                **(_limit_to_table(workflow, name, tables[-1]) if table else {"epoch": epoch}),
            )
            system_steps.append(dump_system_step(name, "reset", spec))
        details: dict[str, Any] = {"table": spec.table} if table else _describe_watermarks(workflow)
        audit.record(member, "workflow.truncate" if truncate else "workflow.reset", workflow, **details)
        return launch(
            member, workflow, now, foreground=foreground, scope=Scope.RESET, system_steps=system_steps
        )


def _pick_scopes(workflow: Workflow, connection: str, tables: Collection[str]) -> dict[str, Scopes]:
    return {table: scopes for table, scopes in list_scopes(workflow, connection).items() if table in tables}


def _limit_to_table(workflow: Workflow, connection: str, table: str) -> dict[str, Any]:
    """Return the fields of a `ResetSpec` that resets one table."""
    kept = {}
    for step, binding in read_bindings(workflow.version).items():
        if binding.turns and binding.target[:2] == [connection, table]:
            streams = filter_watermarks(workflow, step).values_list("stream", flat=True)
            for items in {"", *(stream.removeprefix(step) for stream in streams)}:
                kept[workflow.stream_prefix + binding.name + items] = binding.turns[-1]["epoch"]
    return {"table": table, "kept": kept}


@retry_on_deadlock
def set_watermark(
    *,
    member: Member,
    workflow: Workflow,
    step: str,
    value: str,
    time_zone: str = "",
    foreground: bool = False,
    confirmation: str = "",
) -> Run:
    """Set a step's watermark, so that it next loads the rows after `value`. See `Window` for `time_zone`."""
    value, workflow = value.strip(), reload_for(member, Action.RESET, workflow)
    settable = workflow.definition.settable_copies
    if step.partition("[")[0] in workflow.definition.replicates:
        raise Invalid(
            "A replicate step keeps its tables equal to their source, so its watermarks cannot be set by "
            "hand. Reset a table to compare all its rows again."
        )
    if step not in settable:
        raise Invalid(f"Name a step that has a watermark to set: {', '.join(settable) or 'there is none'}.")
    checked = fingerprint_loads(workflow)
    check_confirmation(confirmation, checked)
    cursors = [guess_cursor_type({"The watermark": value})]
    with suppress(Unanswered):  # The run waits for a worker, and checks the value itself.
        cursors = ask_cursor_types(member, workflow, [step], {}) or cursors
    check_values({"The watermark": value}, cursors, time_zone)
    given: dict[str, Any] = {
        "copy": settable[step],
        "stream": workflow.stream_prefix + name_in_ledger(workflow.version, step),
        "value": value,
    }
    if time_zone and all(cursor.is_zoned for cursor in cursors):
        given["time_zone"] = time_zone
    with lock_tenant(member.tenant_id) as now:
        workflow = reload_for(member, Action.RESET, workflow)
        if reason := explain_busy(member, workflow):
            raise Refused(reason)
        check_confirmation(checked, fingerprint_loads(workflow))
        details: dict[str, Any] = {key: given[key] for key in ("value", "time_zone") if key in given}
        details["before"] = {
            "value": workflow.watermarks.filter(stream=step).values_list("value", flat=True).first()
        }
        audit.record(member, "workflow.watermark", workflow, step=step, **details)
        system_steps = [dump_system_step(step, "watermark", WatermarkSpec(**given))]
        return launch(
            member, workflow, now, foreground=foreground, scope=Scope.RESET, system_steps=system_steps
        )


def explain_no_reset(member: Member, workflow: Workflow, *, truncate: bool, table: str = "") -> str:
    """Return why the workflow's state forbids a reset, or "" if it allows one."""
    targets = list_targets(workflow, table)
    if not targets:
        return "This workflow copies nothing, so it has no state to reset."
    if truncate and not table and (reason := explain_unknown_tables(workflow)):
        return reason
    if truncate and (unknown := next(filter(PLACEHOLDER.search, chain(*targets.values())), None)):
        return (
            f"Towpath cannot list the tables that {unknown} stands for. Use Reset, and empty them yourself."
        )
    if truncate and (shared := find_other_writer(workflow, targets, is_partial=bool(table))):
        name, other = shared
        shown = Workflow.objects.restrict(member).filter(pk=other.pk).exists()
        who = f"The workflow {other}" if shown else "Another workflow"
        return f"{who} also writes {name}, and would lose its rows. Use Reset, which keeps them."
    return explain_busy(member, workflow)


def list_targets(workflow: Workflow, table: str = "") -> dict[str, tuple[str, ...]]:
    """Return the target tables by connection, last step first, since a table may refer to an earlier one."""
    if table:
        connection, found = find_target(workflow, table)
        return {connection: tuple(reversed(list_family(workflow, connection, found)))}
    loads = reversed(workflow.definition.loads.values())
    targets: dict[str, dict[str, None]] = {load.target.connection: {} for load in loads}
    for _, copy in reversed(list(list_copies(workflow))):
        if copy.target.table:
            targets[copy.target.connection][copy.target.table] = None
    return {name: tuple(tables) for name, tables in targets.items()}


def list_truncate_targets(*, member: Member, workflow: Workflow, table: str = "") -> list[TruncateTarget]:
    """Return the tables that Truncate and Reset would empty, with their rows counted by a worker."""
    member.require(Action.RESET, workflow)
    targets = {name: tables for name, tables in list_targets(workflow, table).items() if tables}
    connections = {one.name: one for one in Connection.objects.filter(tenant=workflow.tenant_id)}
    # The user confirms the current fingerprint, so counts from before a load must not be shown with it.
    found, count = [], partial(ask, member, agent=workflow.agent, fingerprint=fingerprint_loads(workflow))
    for name, tables in targets.items():
        counts, problem = {}, "" if name in connections else f"There is no connection named {name}."
        scopes = _pick_scopes(workflow, name, tables)
        try:
            if not problem:
                counts = count(connections[name], handlers.count_rows, tables=list(tables), scopes=scopes)
        except Unanswered as error:
            problem = str(error)
        found += [TruncateTarget(name, one, counts.get(one), problem, scopes.get(one, ())) for one in tables]
    return found


def list_repeats(workflow: Workflow, *, truncate: bool, table: str = "") -> list[str]:
    """Return the targets to which the run after a reset would append the same rows again."""
    targets = [copy.target for copy in workflow.definition.copies.values() if copy.incremental]
    if table:
        chosen = find_target(workflow, table)
        targets = [target for target in targets if (target.connection, target.table) == chosen]
    kept = [target for target in targets if target.mode == "append" and not (truncate and target.table)]
    return list(dict.fromkeys(f"{target.connection}: {target.table or target.path}" for target in kept))
