"""What a run that has ended says of its workflow. No reason holds its error, which may quote a row."""

from dataclasses import dataclass, field

from apps.alerts.baselines import Load, judge_rows
from apps.alerts.history import list_successes
from apps.alerts.models import VOLUME_KINDS, Kind
from apps.runs.models import Run, Scope
from apps.runs.status import ENDED_BADLY, ENDED_WELL, SUCCEEDED, Status


@dataclass
class Judgement:
    run: Run
    # Each is a sentence, by kind of incident.
    troubles: dict[str, str] = field(default_factory=dict)
    recoveries: dict[str, str] = field(default_factory=dict)

    def recover(self, words: str, *kinds: str) -> None:
        self.recoveries |= dict.fromkeys(kinds, f"Run {self.run.pk} {words}.")


def judge(run: Run) -> Judgement:
    """It only reads, so no worker waits while it goes through the history."""
    found = Judgement(run)
    if run.scope == Scope.RELOAD:
        if run.status in SUCCEEDED and not run.failed:
            found.recover("loaded the rejected rows", Kind.REJECTED)
        return found
    if run.status == Status.SKIPPED:
        if run.slot:
            found.troubles[Kind.SKIPPED] = explain_skip(run)
        return found
    found.recover("came", Kind.MISSING)
    found.recover("took its slot" if run.slot else "did its work", Kind.SKIPPED)
    if run.status in ENDED_BADLY:
        found.troubles[Kind.FAILED] = explain_failure(run)
    if run.status in SUCCEEDED and run.failed:
        rows = f"{run.failed:,} of {run.received:,} rows"
        found.troubles[Kind.REJECTED] = f"Run {run.pk} succeeded, but rejected {rows}."
    if run.status in ENDED_WELL:
        found.recover("found no work" if run.status == Status.NO_WORK else "succeeded", Kind.FAILED)
        _judge_checks(run, found)
    if run.status in SUCCEEDED and not run.found_no_work:
        found.recover("found work", Kind.NO_WORK)
        # Another tool may give no counts, which is not to say that it loaded nothing.
        if run.is_counted:
            _judge_counts(run, found)
    return found


def _judge_checks(run: Run, found: Judgement) -> None:
    warned = run.nodes.filter(kind="check", is_current=True, status=Status.WARNING)
    if run.status == Status.WARNING and (path := warned.values_list("path", flat=True).first()):
        found.troubles[Kind.CHECK_WARNING] = f"A check of run {run.pk} warned{_name_step(path)}."
    else:
        found.recover("passed its checks", Kind.CHECK_WARNING)


def _judge_counts(run: Run, found: Judgement) -> None:
    if (run.received or run.loaded) and not run.failed:
        found.recover("rejected no rows", Kind.REJECTED)
    history = [Load(one.at, one.loaded) for one in list_successes(run) if one.is_counted]
    began = (run.started_at or run.queued_at).astimezone(run.tenant.zone)
    verdict = judge_rows(Load(began, run.loaded), history)
    if verdict and verdict.kind:
        found.troubles[verdict.kind] = verdict.reason
    if run.loaded:  # A weekend's usual empty load is no recovery.
        over = [kind for kind in VOLUME_KINDS if kind != verdict.kind] if verdict else [Kind.NO_ROWS]
        found.recover(f"loaded {run.loaded:,} row{'s' * (run.loaded != 1)}", *over)


def explain_skip(run: Run) -> str:
    assert run.slot is not None
    is_overlap = run.warning.endswith("had not ended.")
    cause = "the run before it had not ended" if is_overlap else "the workflow could not be started"
    return f"The slot of {run.slot.astimezone(run.tenant.zone):%Y-%m-%d %H:%M %Z} was skipped: {cause}."


def explain_failure(run: Run) -> str:
    step = _name_step(run.error_step)
    code = f" ({run.error_code})" if run.error_code else ""
    return f"Run {run.pk} {'failed' if run.status == Status.FAILED else 'ended in error'}{step}{code}."


def _name_step(path: str) -> str:
    # Steps further down may be those of a workflow of another type.
    return f" at the step {path.partition('/')[0][:100]}" if path else ""
