"""Explains what verify left out, and why rows may differ although nothing is wrong. No note holds a value."""

from apps.engine.columns import fold_name
from apps.engine.compare.varying import may_vary
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.placeholders import list_bound_names
from apps.engine.incremental.stream import Stream
from apps.engine.job import Job
from apps.engine.load.marks import find_mark_column
from apps.engine.load.ownership import Marks
from apps.engine.load.plan import Plan
from apps.engine.verify.logged_changes import LoggedChanges

NEVER_DELETES = (
    "This merge has no `deletes` key, so rows that the source has lost stay in the target, and count as "
    "extra. If you keep them on purpose, write `deletes: keep`: the load stays the same, and Verify accepts "
    "them. Repair removes such rows only if the copy has `deletes: remove` or `deletes: mark`."
)
NOT_LOADED = "This step has not loaded the table since it was created or reset, so every difference counts."
NO_SUMS = (
    "The last load left no checksums that fit these rows and columns, so changes at the source since then "
    "count as real differences. Run the workflow and verify again."
)
UNCLEAR = (
    "Some rows have changed at the source where the target has changed too. Those that cannot be told apart "
    "count as real differences."
)


def list_left_out(plan: Plan, spec: CopySpec) -> dict[str, str]:
    """Return the reason for each of the table's columns that is not compared."""
    mark, reasons = find_mark_column(plan), {}
    loaded = {held.name: given.name for given, held in zip(plan.sources, plan.targets, strict=True)}
    for name in (column.name for column in plan.table.columns if column != mark):
        if name in plan.stamps:
            is_stamp = loaded[name] in spec.stamps
            reasons[name] = "It is a stamp." if is_stamp else "It depends on the run, the clock or chance."
        elif name in plan.table.computed:
            reasons[name] = "The target computes it."
        elif name not in loaded:
            reasons[name] = "The step does not load it."
    return reasons


def has_other_tenants(stream: Stream, job: Job) -> bool:
    """Return whether rows of other tenants may be among those that are compared."""
    tenants = stream.history.state.get("tenants", {})
    scope = {fold_name(name): value for name, value in stream.spec.target.scope.items()}

    def may_share(marks: Marks) -> bool:
        used = {fold_name(name): values for name, values in marks.items()}
        return all(name in used and value in (used[name] or [value]) for name, value in scope.items())

    return any(may_share(marks) for name, marks in tenants.items() if name != job.stream.partition("/")[0])


def explain_sharing(stream: Stream, job: Job) -> str:
    """Return a note if other steps or tenants load the table too, or else ""."""
    if has_other_tenants(stream, job):
        others = "Other tenants"
    elif not stream.spec.target.scope and any(
        name != stream.name and name.endswith(f" > {stream.table}")
        for name in stream.ledger.list_streams(job.stream.partition("/")[0] + "/")
    ):
        others = "Other steps, or other items or parameters of this one,"
    else:
        return ""
    return (
        f"{others} have loaded {stream.destination} too, and their rows count as differences. "
        "Give each its own `scope` in `to`, and only its own rows are compared."
    )


def explain_selection(spec: CopySpec) -> str:
    """Return a note if the source's rows depend on a parameter or the clock, or else ""."""
    query = spec.source.query or ""
    names = set(list_bound_names({"query": query, "where": spec.where})) - {"run_tenant", "run_workflow"}
    if not names and not may_vary(query):
        return ""
    used = ", ".join(f":{name}" for name in sorted(names)) or "the clock or chance"
    return (
        f"The source's rows depend on {used}, so rows that were loaded with other values count as "
        "differences. Verify with the load's date and parameters, and give each load its own `scope` in `to`."
    )


def explain_watermark(spec: CopySpec) -> str:
    assert spec.incremental
    if spec.incremental.runs:
        return "Rows of a run that is not listed count as real differences. No load or Repair takes them."
    return (
        f"A row that changed at the source without a newer {spec.incremental.column} counts as a real "
        "difference, since the watermark does not show it."
    )


def explain_log(logged: LoggedChanges) -> str:
    """Return a note if the source's log cannot be read from the table's position, or else ""."""
    if logged.loss:
        return f"The position in the log is lost, since {logged.loss}. The next run compares all rows."
    return logged.error and f"The source's log cannot be read. {logged.error}"


def explain_rewritten(reason: str) -> str:
    return (
        f"Any row of the table may have changed, since {reason}, so all that differ count as changed at the "
        "source. The next run compares all rows. Verify again after it."
    )
