"""Undo: revert a run's loads. An undo is itself a run, so that a worker does it under table locks."""

from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from django.db.models import Count, Exists, Max, Min, OuterRef, Q, QuerySet

from apps.connections.models import Connection
from apps.core.db.locks import lock_tenant
from apps.core.errors import Refused
from apps.engine.columns import fold_name
from apps.engine.definition.kinds import list_read_only_kinds
from apps.engine.definition.placeholders import fill
from apps.engine.definition.system_steps import dump_system_step
from apps.engine.definition.undo import RELOAD_INSTEAD, SYSTEMS, UndoSpec
from apps.engine.errors import StepError
from apps.engine.worker import handlers
from apps.execution.actions.registry import RunAction, fingerprint_run
from apps.execution.actions.start import LOADING_SCOPES, explain_busy, launch, name_run, reload_for
from apps.execution.actions.verify import verify_after
from apps.execution.models import TableLoad
from apps.execution.orchestration.variables import gather_variables
from apps.execution.worker.rpc import Unanswered, ask
from apps.nodes.models import CHANGED_ROWS, Kind, Node
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run, Scope
from apps.runs.status import OUTCOME_UNKNOWN, SUCCEEDED, Status
from apps.workflows.confirmations import fingerprint, fingerprint_workflow
from apps.workflows.models import TableUse, Version, Workflow
from apps.workflows.validity import get_valid_definition

# What a log node has written is on the nodes of its tables.
HARMLESS_KINDS = (
    Kind.GROUP,
    Kind.LOOP,
    Kind.HANDLER,
    Kind.PROBE,
    Kind.LOG,
    Kind.EXTERNAL,
    *list_read_only_kinds(),
)
COMMITTED = Q(kind="copy", status__in=SUCCEEDED, error_code="")
MAX_LATER_RUNS = 10  # that are looked at, to choose a refusal's advice


@dataclass
class Preview:
    refusal: str = ""
    tables: list[dict[str, Any]] = field(default_factory=list)
    staying: list[str] = field(default_factory=list)  # the steps whose work is not reverted
    warnings: list[str] = field(default_factory=list)


def explain_no_undo(member: Member, run: Run) -> str:
    """Return why the run cannot be undone, as far as the portal knows without querying the targets."""
    if run.undone_at:
        return "This run has been undone already."
    if run.scope not in LOADING_SCOPES or run.version is None:
        return "Only a run that loads rows can be undone."
    if not run.undo_runs:
        advice = _advise(
            member, Action.EDIT, run.workflow, "add `undo: 3` to the workflow, for its next runs"
        )
        return f"This run kept nothing to undo it with. {advice}"
    if run.workflow.archived_at:
        return f"Its workflow is archived. {_advise(member, Action.EDIT, run.workflow, 'restore it first')}"
    if reason := explain_busy(member, run.workflow):
        return reason
    if run.nodes.filter(kind__in=("copy", Kind.LOG), is_current=True, error_code=OUTCOME_UNKNOWN).exists():
        advice = _advise(member, Action.RUN, run, "restart the run first, which finds it out")
        return f"The outcome of one of its copies is unknown. {advice}"
    if not _plan(run)[0]:
        if run.definition.compares and not (run.loaded or run.deleted):
            return "This run changed no rows, so there is nothing to undo."
        return "This run committed no copy into PostgreSQL or SQLite, so there is nothing to undo."
    return _explain_later_loads(member, run)


def _advise(member: Member, action: Action, subject: Run | Workflow, what: str) -> str:
    """Tell the member to do it or, if their role may not, whom to ask."""
    may = type(subject).objects.restrict(member, action).filter(pk=subject.pk).exists()
    return f"{what[0].upper()}{what[1:]}." if may else f"Ask a tenant admin to {what}."


def _explain_later_loads(member: Member, run: Run) -> str:
    """Advise undoing a later run only if all of them can be, or a good load would be lost for nothing."""
    later: list[Run] = []
    # By workflow: how many more of its runs the journal can hold, which its newest run decided.
    room: dict[int, int] = {}
    for one, is_nested in _find_later_loads(run):
        later.append(one)
        room[one.workflow_id] = room.get(one.workflow_id, one.undo_runs) - 1
        if is_nested or one.tenant_id != run.tenant_id or room[one.workflow_id] < 0 or not _is_kept(one):
            who = name_run(member, one)
            return f"Rows have been loaded since, by {who}, which you cannot undo. {RELOAD_INSTEAD}"
        if room.get(run.workflow_id) == 0:
            return f"Rows have been loaded since, by as many runs as `undo` keeps. {RELOAD_INSTEAD}"
        if len(later) == MAX_LATER_RUNS:
            break
    if not later:
        return ""
    if not _is_kept(run):
        return f"Its workflow has been reset since. {RELOAD_INSTEAD}"
    advice = _advise(member, UNDO.permission, later[0], "undo that run first")
    more = " Others between the two must be undone too." if later[1:] else ""
    return f"Rows have been loaded since, by {name_run(member, later[0])}. {advice}{more}"


def _is_kept(run: Run) -> bool:
    """Return whether the run's loads went into a journal that no Reset has emptied since."""
    resets = run.workflow.runs.filter(scope=Scope.RESET, status__in=SUCCEEDED, pk__gt=run.pk)
    return bool(run.undo_runs and _plan(run)[0]) and not resets.exists()


UNDO = RunAction(
    name="undo",
    label="Undo",
    done="Undone",
    icon="undo",
    order=30,
    permission=Action.RESET,
    explain_state=explain_no_undo,
    explanation="These tables and their watermarks go back to how they were before this run. "
    "The next run reads the same rows again, so fix the source first.",
    is_destructive=True,
    applies_to=lambda run: bool(run.undo_runs) and run.scope not in (Scope.UNDO, Scope.VERIFY),
    fingerprint=lambda run: fingerprint(fingerprint_run(run), fingerprint_workflow(run.workflow)),
)


@UNDO.register
def undo_run(*, member: Member, run: Run, foreground: bool = False, confirmation: str = "") -> Run:
    """Queue a run that reverts this run's loads."""
    # The command line, which runs in the foreground, has checked the preview already.
    if not foreground and (refusal := preview_undo(member=member, run=run).refusal):
        raise Refused(refusal)
    with lock_tenant(member.tenant_id) as now:
        run = Run.objects.get(pk=run.pk)
        workflow = reload_for(member, UNDO.permission, run.workflow)
        UNDO.check(member, run, confirmation)
        specs = _plan(run)[0]
        # The first connection needs no separate check, since nothing has changed yet if its undo fails.
        system_steps = [
            dump_system_step(f"check_{number}", "undo", spec.model_copy(update={"only_check": True}))
            for number, spec in enumerate(specs[1:], 1)
        ]
        for number, spec in enumerate(specs, 1):
            last = spec.model_copy(update={"is_last": spec is specs[-1]})
            system_steps.append(dump_system_step(f"undo_{number}" if specs[1:] else "undo", "undo", last))
        audit.record(member, "run.undo", run)
        undo = launch(
            member, workflow, now, foreground=foreground, scope=Scope.UNDO, system_steps=system_steps
        )
        if not foreground:
            verify_after(member=member, run=undo)
        return undo


def preview_undo(*, member: Member, run: Run) -> Preview:
    """Return what an undo would change in each target table, or why it would be refused."""
    member.require(UNDO.permission, run)
    if refusal := explain_no_undo(member, run):
        return Preview(refusal)
    specs, staying = _plan(run)
    preview, agent = Preview(staying=staying), run.workflow.agent
    for spec in specs:
        connection = Connection.objects.get(tenant=run.tenant_id, name=spec.connection)
        try:
            answer = ask(member, connection, handlers.preview_undo, agent=agent, spec=spec)
        except Unanswered as error:
            preview.warnings.append(f"The rows in {spec.connection} could not be counted. {error}")
            continue
        if answer["refusal"]:
            return Preview(answer["refusal"])
        preview.tables += [{"connection": spec.connection, **table} for table in answer["tables"]]
    return preview


def find_newest_load(member: Member, workflow: Workflow) -> Run | None:
    """Return the workflow's newest run that committed a copy and has not been undone."""
    runs = Run.objects.restrict(member).filter(workflow=workflow, scope__in=LOADING_SCOPES, undone_at=None)
    return next((run for run in runs.history()[:100] if _list_own(run).filter(COMMITTED).exists()), None)


def _list_own(run: Run) -> QuerySet[Node]:
    nodes = run.nodes.exclude(context__has_key="parameters").order_by()
    # In a workflow that compares, a load that changed and rejected no row is not in the target's journal.
    compares = [one.pk for one in Version.objects.filter(pk__in=nodes.values("version")) if _compares(one)]
    return nodes.exclude(COMMITTED & ~CHANGED_ROWS & Q(failed=0, version__in=compares)) if compares else nodes


def _compares(version: Version) -> bool:
    definition = get_valid_definition(version)
    return definition is not None and definition.compares


def _plan(run: Run) -> tuple[list[UndoSpec], list[str]]:
    """Return what to undo in each connection, last written first, and the steps whose work stays."""
    connections = Connection.objects.filter(tenant=run.tenant_id, scheme__in=SYSTEMS)
    supported = set(connections.values_list("name", flat=True))
    worked = _list_own(run).exclude(kind__in=HARMLESS_KINDS).exclude(status=Status.SKIPPED)
    steps = list(
        worked.filter(COMMITTED | ~Q(kind="copy") & Q(started_at__isnull=False))
        .values("version", "step")
        # An attempt that follows one of unknown outcome may only have found that it had committed.
        .annotate(first=Min("pk"), last=Max("finished_at"), loads=Count("pk", filter=Q(doubted_claims=[])))
        .order_by("-last")
    )
    nodes = run.nodes.select_related("version").in_bulk([step["first"] for step in steps])
    loads: dict[str, int] = {}
    staying = []
    for step in steps:
        node = nodes[step["first"]]
        target = node.spec.load and node.spec.load.target
        is_file = node.spec.copy_ and node.spec.copy_.target.path
        if target and not is_file and target.connection in supported:
            loads[target.connection] = loads.get(target.connection, 0) + step["loads"]
        else:
            staying.append(f"{node.step} ({f'copy to {target.connection}' if target else node.kind})")
    specs = [
        UndoSpec(connection=name, prefix=run.workflow.stream_prefix, run=run.pk, loads=count)
        for name, count in loads.items()
        if name not in run.undone_in
    ]
    return specs, list(dict.fromkeys(reversed(staying)))


def _find_later_loads(run: Run) -> Iterator[tuple[Run, bool]]:
    """Yield the later loads by the same workflow, and those by others that may depend on this run's rows.

    Each is a run, and whether a workflow nested in it loaded. So a run may come twice.
    A load whose `scope` gives a column another value has other rows.
    """
    own = _list_own(run).filter(COMMITTED)
    last = own.aggregate(at=Max("finished_at"))["at"]
    others = Node.objects.filter(COMMITTED, run__undone_at=None, run__scope__in=LOADING_SCOPES)
    others = others.exclude(run=run).exclude(run__status=Status.NO_WORK).order_by("-finished_at")
    siblings = run.workflow.runs.filter(Q(version__undo__gt=0) | Q(scope=Scope.REPAIR), finished_at__gt=last)
    found = set()
    for sibling in siblings.filter(pk__in=others.filter(finished_at__gt=last).values("run"))[:100]:
        if _plan(sibling)[0]:
            found.add((sibling.pk, False))
            yield sibling, False
    # A load that compares receives every row, even if it writes none. These siblings have nothing to undo.
    wrote_nothing = Q(received=0, deleted=0) | (Q(is_replicate=True) | Q(run__in=siblings)) & ~CHANGED_ROWS
    others = others.exclude(wrote_nothing)
    if not _filter_later(others, own).exists():
        return
    by_scope = defaultdict(list)
    for node, scope in _read_scopes(own, ()):
        by_scope[tuple(scope.items())].append(node)
    for ours, nodes in by_scope.items():
        tables = Q(parent__in=[node.parent_id for node in nodes if node.is_table])
        group = own.filter(tables | Q(pk__in=[node.pk for node in nodes]))
        for node, theirs in _read_scopes(_filter_later(others, group), found):
            if all(theirs.get(column, value) == value for column, value in ours):
                found.add((node.run_id, node.is_nested))
                yield node.run, node.is_nested


def _filter_later(others: QuerySet[Node], own: QuerySet[Node]) -> QuerySet[Node]:
    """Return the other nodes that loaded a table after one of `own` did."""
    files = TableUse.objects.filter(name="").values("identity")  # Undo leaves those as they are.
    loads = TableLoad.objects.filter(node__in=own).exclude(identity__in=files)
    earlier = loads.filter(identity=OuterRef("identity"), node__finished_at__lt=OuterRef("node__finished_at"))
    first = own.aggregate(at=Min("finished_at"))["at"]
    later = TableLoad.objects.filter(
        Exists(earlier), identity__in=loads.values("identity"), node__finished_at__gt=first
    )
    return others.filter(pk__in=later.values("node"))


def _read_scopes(
    loads: QuerySet[Node], known: Container[tuple[int, bool]]
) -> Iterator[tuple[Node, dict[str, str]]]:
    """Yield each load with its `scope`, in folded case. One table stands for all of a replicate step's.

    `known` may grow meanwhile. It has the runs whose own, or nested, loads need not be read.
    """
    found = loads.annotate(nested=Q(context__has_key="parameters"))
    rows = found.values_list("pk", "parent", "is_replicate", "run", "nested")
    steps = {(is_table, up if is_table else pk): (pk, run, nested) for pk, up, is_table, run, nested in rows}
    for pk, run_id, is_nested in steps.values():
        if (run_id, is_nested) in known:
            continue
        node, scope = Node.objects.get(pk=pk), {}
        if get_valid_definition(node) and (load := node.spec.load):
            with suppress(StepError):  # It then counts as a load of the whole table.
                scope = fill({"scope": dict(load.target.scope)}, gather_variables(node))["scope"]
        yield node, {fold_name(column): str(value).casefold() for column, value in scope.items()}
