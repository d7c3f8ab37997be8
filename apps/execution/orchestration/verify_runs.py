"""Decide what a verify run or a repair runs, and how a verify run ends."""

from apps.engine.definition.placeholders import fill
from apps.engine.definition.replicate import ITEM
from apps.engine.definition.table_patterns import is_chosen
from apps.execution.orchestration.same_work import uses_date
from apps.execution.orchestration.variables import gather_variables
from apps.nodes.models import Kind, Node
from apps.runs.models import Run, Scope
from apps.verification.records import supersede_unseen
from apps.verification.reports import NOT_CHOSEN

CONDITION_FALSE = "Its condition does not hold."
NOTHING_VERIFIED = "No table was verified. Check the names of the chosen steps and tables."


def explain_skip(node: Node) -> str:
    """Return why a verify run or a repair skips this step or iteration, or "" if it runs it."""
    run = node.run
    if not node.iteration and (
        reason := node.definition.verify_plan.explain_skip(node.step, is_repair=run.scope == Scope.REPAIR)
    ):
        return reason
    if node.is_table and node.context["items"][ITEM].get("gone"):
        return "The source has lost this table. Its copy is kept."
    if run.only_tables and node.kind != Kind.LOOP and (copy := node.spec.copy_):
        table = fill({"table": copy.target.table}, gather_variables(node))["table"]
        return "" if is_chosen(table, run.only_tables) else NOT_CHOSEN
    return ""


def conclude(run: Run) -> str:
    """Return the warning of a verify run that has ended, or "" if it found its tables equal."""
    # Some of the run's readers may not know of the tables of a nested workflow of another type.
    own = run.verifications.filter(node__is_current=True, node__nested_types="")
    if _is_complete(run):
        supersede_unseen(run, by_date=uses_date(run.version))
    if differing := own.differing().count():
        return f"Tables that differ from their source: {differing:,} of {own.count():,}."
    if not run.nodes.filter(kind=Kind.VERIFY, started_at__isnull=False).exists():
        return NOTHING_VERIFIED
    if unseen := _count_unseen(run):
        total = len(run.only_tables)
        return f"Chosen tables that were not verified: {unseen:,} of {total:,}. Check their names."
    return ""


def _count_unseen(run: Run) -> int:
    """Return how many of the chosen names match no table that the run verified."""
    verified = set(run.verifications.values_list("table", flat=True)) if run.only_tables else set()
    others = set(run.only_tables or ()) - verified
    return sum(not any(is_chosen(table, [name]) for table in verified) for name in others)


def _is_complete(run: Run) -> bool:
    """Return whether the run verified every table that its workflow loads."""
    nodes = run.nodes.filter(is_current=True)
    if run.only_steps or run.only_tables or nodes.exclude(error_code="").exists():
        return False
    return not nodes.filter(skip_reason=CONDITION_FALSE).exists()
