"""Find the problems and recoveries in an ended run. Reasons omit any text that may quote a row."""

from collections import Counter
from dataclasses import dataclass, field

from django.db.models import Q

from apps.alerts.baselines import Load, check_row_count
from apps.alerts.error_words import explain_code, tell_cause
from apps.alerts.history import list_successes
from apps.alerts.models import VOLUME_KINDS, Kind
from apps.engine.errors import NAMING_CODES, remove_citations
from apps.interop.openlineage.summary import find_assertion_warning
from apps.nodes.models import Kind as NodeKind
from apps.nodes.rejects import find_parts
from apps.runs.models import Run, Scope
from apps.runs.status import ENDED_BADLY, ENDED_WELL, SUCCEEDED, Status
from apps.workflows.validity import get_valid_definition

MAX_FINDING_LENGTH = 1000
MAX_REJECT_PARTS = 100


@dataclass
class Evaluation:
    run: Run
    # Both map a kind of incident to a sentence for the alert.
    problems: dict[str, str] = field(default_factory=dict)
    recoveries: dict[str, str] = field(default_factory=dict)

    def recover(self, text: str, *kinds: str) -> None:
        self.recoveries |= dict.fromkeys(kinds, f"Run {self.run.pk} {text}.")


def evaluate_run(run: Run) -> Evaluation:
    """Compare a run with its workflow's history. This only reads, so call it outside any lock."""
    result = Evaluation(run)
    if run.scope == Scope.RELOAD:
        if run.status in SUCCEEDED and not run.failed:
            result.recover("loaded the rejected rows", Kind.REJECTED)
        return result
    if run.status == Status.SKIPPED:
        if run.slot:
            result.problems[Kind.SKIPPED] = explain_skip(run)
        return result
    result.recover("came", Kind.MISSING)
    result.recover("took its slot" if run.slot else "did its work", Kind.SKIPPED)
    if run.status in ENDED_BADLY:
        result.problems[Kind.FAILED] = explain_failure(run)
    if run.status in SUCCEEDED and run.failed:
        rows = f"{run.records.failed:,} of {run.records.received:,} rows"
        result.problems[Kind.REJECTED] = (
            f"Run {run.pk} succeeded, but rejected {rows}.{_explain_rejects(run)}"
        )
    if run.status in ENDED_WELL:
        result.recover("found no work" if run.status == Status.NO_WORK else "succeeded", Kind.FAILED)
        _evaluate_checks(run, result)
    if run.status in SUCCEEDED and not run.found_no_work:
        result.recover("found work", Kind.NO_WORK)
        # Another tool may report no counts, which does not mean that it loaded nothing.
        if run.is_counted:
            _evaluate_counts(run, result)
    return result


def _evaluate_checks(run: Run, result: Evaluation) -> None:
    warned = run.nodes.filter(kind="check", is_current=True, status=Status.WARNING)
    if run.status == Status.WARNING and (path := warned.values_list("path", flat=True).first()):
        result.problems[Kind.CHECK_WARNING] = f"A check of run {run.pk} warned{_name_step(path)}."
    elif run.status == Status.WARNING and (reason := _explain_tests(run)):
        result.problems[Kind.CHECK_WARNING] = reason
    else:
        result.recover("passed its checks", Kind.CHECK_WARNING)


def _explain_tests(run: Run) -> str:
    """Name the dbt test or the reported assertion that a run warned of, if there is one."""
    if run.is_external:
        warning = find_assertion_warning(run)
        return warning and f"A check of run {run.pk} warned.{_name_finding(warning)}"
    steps = run.nodes.filter(kind="dbt", is_current=True, status=Status.WARNING)
    if not (step := steps.filter(error_code__in=("", *NAMING_CODES)).first()):
        return ""
    finding = "" if step.nested_types else _name_finding(step.warning)
    return f"A check of run {run.pk} warned{_name_step(step.path)}.{finding}"


def _name_finding(message: str) -> str:
    return f" {remove_citations(message)[:MAX_FINDING_LENGTH]}"


def _evaluate_counts(run: Run, result: Evaluation) -> None:
    if run.records.received and not run.failed:
        result.recover("rejected no rows", Kind.REJECTED)
    definition = get_valid_definition(run)
    if definition and definition.is_stream:  # A few seconds' changes have no usual number.
        result.recover("was part of a stream", *VOLUME_KINDS)
        return
    earlier = [one for one in list_successes(run) if one.is_counted]
    # A workflow that receives no records is judged by the rows that its SQL writes.
    by_sql = not (run.records.received or any(one.records.received for one in earlier))
    rows, verb = (run.records.sql_rows, "wrote") if by_sql else (run.records.loaded, "loaded")
    history = [Load(one.at, one.records.sql_rows if by_sql else one.records.loaded) for one in earlier]
    began = (run.started_at or run.queued_at).astimezone(run.tenant.zone)
    verdict = check_row_count(Load(began, rows), history, verb)
    if verdict and verdict.kind and not (verdict.kind == Kind.NO_ROWS and _only_compared(run)):
        result.problems[verdict.kind] = verdict.reason
    if rows:  # A weekend's usual empty load is no recovery.
        recovered = [kind for kind in VOLUME_KINDS if kind != verdict.kind] if verdict else [Kind.NO_ROWS]
        result.recover(f"{verb} {rows:,} row{'s' * (rows != 1)}", *recovered)


def _only_compared(run: Run) -> bool:
    """Return whether the run loaded nothing because the rows that it compared were equal or deleted."""
    definition = get_valid_definition(run)
    return bool(definition and definition.compares and (run.skipped or run.deleted))


def explain_skip(run: Run) -> str:
    assert run.slot is not None
    is_overlap = run.warning.endswith("had not ended.")
    cause = "the run before it had not ended" if is_overlap else "the workflow could not be started"
    return f"The slot of {run.slot.astimezone(run.tenant.zone):%Y-%m-%d %H:%M %Z} was skipped: {cause}."


def explain_failure(run: Run) -> str:
    ended = f"Run {run.pk} {'failed' if run.status == Status.FAILED else 'ended in error'}"
    finding = _name_finding(run.error) if run.error_code in NAMING_CODES else ""
    rejects = _explain_rejects(run) if run.error_code == "too_many_errors" else ""
    return f"{ended}{_name_step(run.error_step)}{tell_cause(run.error_code)}{finding}{rejects}"


def _explain_rejects(run: Run) -> str:
    """Return a sentence on the commonest cause of the rejected rows: in a failure, of the failed step's."""
    parts = find_parts(run).filter(node__nested_types="")
    if run.error_step:  # A change log's node holds the rejected rows of the table that it failed on.
        parts = parts.filter(
            Q(node__path=run.error_step) | Q(node__kind=NodeKind.LOG, node__status=Status.FAILED)
        )
    totals: Counter[tuple[str, str]] = Counter()
    for causes in parts.values_list("causes", flat=True)[:MAX_REJECT_PARTS]:
        for code, column, _, rows in causes:
            totals[code, column] += rows
    if not totals:
        return ""
    [((code, column), _)] = totals.most_common(1)
    place = f", in the column {column[:100]}" if column else ""
    return f" {'Most often' if len(totals) > 1 else 'The cause'}: {explain_code(code)}{place}."


def _name_step(path: str) -> str:
    # Steps further down may be those of a workflow of another type.
    return f" at the step {path.partition('/')[0][:100]}" if path else ""
