"""What a workflow waits for and what it starts, limited to what a member may see."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from difflib import get_close_matches

from django.db import models
from django.utils.functional import cached_property

from apps.execution.actions.start import WRITING_SCOPES, find_active_run, name_run
from apps.execution.triggers.after.holds import find_hold
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.workflows.after.graph import Graph
from apps.workflows.models import Arrival, Input, TableUse, Workflow
from apps.workflows.target_names import strip_schema


class InputState(models.TextChoices):
    WAITING = "waiting", "No new data"
    ARRIVED = "arrived", "New data"
    LOADING = "loading", "Being loaded"
    PARTIAL = "partial", "Failed half way"
    HIDDEN = "hidden", "Not shown to your role"


@dataclass(frozen=True)
class InputStatus:
    state: InputState
    workflow: str | None = None
    connection: str | None = None
    table: str | None = None
    table_id: str | None = None  # of the table's page
    written_by: list[str] = field(default_factory=list)
    run: int | None = None  # the run that brought the data, or that holds the input
    arrived_at: datetime | None = None
    warning: str = ""

    @property
    def label(self) -> str:
        return f"{self.connection}: {self.table}" if self.table else self.workflow or "Another workflow"


@dataclass(frozen=True)
class Link:
    workflow: str
    table: str | None  # the table through which it is started


class Links:
    def __init__(self, member: Member) -> None:
        self.member, self.graph = member, Graph(member.tenant_id)

    @cached_property
    def _visible(self) -> set[str]:
        workflows = self.graph.workflows.items()
        return {name for name, one in workflows if self.member.may(Action.VIEW, one.type_id)}

    @cached_property
    def _table_names(self) -> dict[str, str]:
        return dict(TableUse.objects.restrict(self.member).exclude(name="").values_list("identity", "name"))

    def list_inputs(self, workflow: Workflow) -> list[InputStatus]:
        inputs = self.graph.inputs.get(workflow.name, ())
        return [
            self._describe_table(one) if one.connection else self._describe_workflow(one) for one in inputs
        ]

    def list_started(self, workflow: Workflow) -> list[Link]:
        """Return the workflows that wait for this one, or for a table that it writes."""
        edges = self.graph.list_edges(workflow.name) if self.graph.inputs and not workflow.archived_at else ()
        return [
            Link(edge.end, str(edge.input) if edge.input.connection else None)
            for edge in edges
            if edge.input and edge.end in self._visible
        ]

    def list_waiting_for(self, identity: str) -> list[str]:
        """Return the workflows that wait for a table."""
        return sorted(name for name in self.graph.list_waiting_for(identity) if name in self._visible)

    def list_warnings(self, workflow: Workflow) -> list[str]:
        return [one.warning for one in self.list_inputs(workflow) if one.warning]

    def summarise(self, workflow: Workflow, inputs: list[InputStatus]) -> str:
        """Return a sentence on what it takes for the workflow to start."""
        if refusal := workflow.tenant.explain_inactive():
            return refusal
        if not workflow.schedule.is_enabled:
            return "It is switched off. New data is kept, and starts one run once it is switched on."
        labels = {state: [one.label for one in inputs if one.state == state] for state in InputState}
        if partial := next((one for one in inputs if one.state == InputState.PARTIAL), None):
            return f"Run {partial.run} left {partial.label} half loaded. Restart, undo or delete that run."
        if missing := labels[InputState.WAITING]:
            more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
            return f"It waits for new data from {', '.join(missing[:3])}{more}."
        if loading := labels[InputState.LOADING]:
            return f"It waits until {loading[0]} has been loaded."
        if labels[InputState.HIDDEN]:
            return "It starts once all its inputs have new data."
        if active := find_active_run(workflow, WRITING_SCOPES):
            return f"Every input has new data. It starts when {name_run(self.member, active)} has ended."
        return "Every input has new data, so the scheduler starts it next."

    def _describe_workflow(self, awaited: Input) -> InputStatus:
        if awaited.name not in self._visible:
            if awaited.name in self.graph.workflows or not self.member.role.is_admin:
                return InputStatus(InputState.HIDDEN)
            warning = f"There is no workflow `{awaited.name}`, so this one cannot start."
            return InputStatus(InputState.WAITING, workflow=awaited.name, warning=warning)
        return replace(self._find_state(awaited), workflow=awaited.name)

    def _describe_table(self, table: Input) -> InputStatus:
        writers = [name for name in self.graph.list_writers(table) if name in self._visible]
        pages = sorted(self.graph.tables.find_identities(table) & self._table_names.keys())
        return replace(
            self._find_state(table),
            connection=table.connection,
            table=table.name,
            table_id=table.identity if table.identity in pages else next(iter(pages), None),
            written_by=writers,
            warning="" if writers else self._explain_unwritten(table),
        )

    def _explain_unwritten(self, table: Input) -> str:
        if table.connection not in self.graph.tables.connections:
            return f"There is no connection `{table.connection}`, so `{table}` cannot have new data."
        who = "No workflow" if self.member.role.is_admin else "No workflow that you may see"
        known = {strip_schema(name): name for name in self._table_names.values()}
        close = get_close_matches(strip_schema(table.name), known, n=1)
        return (
            f"{who} is known to write `{table}`, so it may never have new data. "
            + (f"Did you mean `{known[close[0]]}`? " if close else "")
            + "A `sql` or `command` step must name it in `writes`."
        )

    def _find_state(self, awaited: Input) -> InputStatus:
        if self.member.sees_only_own_runs:
            return InputStatus(InputState.HIDDEN)
        arrival = awaited.arrivals.filter(state=Arrival.State.READY).last()
        if hold := find_hold(awaited, self.graph.tables):
            state, run = InputState.LOADING if hold.is_under_way else InputState.PARTIAL, hold.run_id
        elif arrival:
            state, run = InputState.ARRIVED, arrival.run_number
        else:
            return InputStatus(InputState.WAITING)
        if not Run.objects.restrict(self.member).filter(pk=run).exists():
            # The time and the outcome of a run that the member may not see are not theirs to know.
            is_deleted = not Run.objects.filter(pk=run).exists()
            return InputStatus(state if is_deleted else InputState.HIDDEN)
        return InputStatus(state, run=run, arrived_at=arrival.written_at if arrival else None)


def list_causes(member: Member, run: Run) -> list[Run]:
    """Return the runs whose new data started this one, newest first."""
    return list(Run.objects.restrict(member).filter(pk__in=run.causes)) if run.causes else []
