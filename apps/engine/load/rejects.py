"""Counts a copy's rejected rows, passes them on to be stored, and decides whether there are too many."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from apps.engine.columns import Batch, Column, Kind, Reject, fold_name
from apps.engine.connectors.database import RowRefused
from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.load.plan import Plan
from apps.engine.monitor import Activity
from apps.engine.replicate.schema_changes import format_option
from apps.engine.values import guessed

# A copy that is sure to fail reads on until it has this many to show, so that they can be fixed together.
MAX_REJECTS_ON_FAILURE = 1_000
# The limit is lower where the database must refuse each row, which takes several statements a row.
MAX_REFUSALS_ON_FAILURE = 100
LOGGED_CAUSES = 10
# With these codes the value may well be right, and the target's column too small for it.
COLUMN_TOO_SMALL = ("too_long", "overflow", "lost_digits", "lost_time")
# With these it may be of another type than the values from which the column's type was guessed.
WRONG_TYPE = ("invalid_number", "invalid_boolean", "invalid_date", "invalid_time", "invalid_timestamp")
# With these a constraint that someone put on the target refuses the row.
CONSTRAINTS = ("unique_violation", "check_violation", "foreign_key_violation")


def refuse_reload(why: str) -> StepError:
    return StepError("reload_refused", f"The rejected rows cannot be loaded again. {why}")


def describe_refusal(refusal: RowRefused, batch: Batch, index: int) -> Reject:
    [row] = batch.source_rows.slice(index, 1).to_pylist()
    [shaped] = batch.data.slice(index, 1).to_pylist()
    values = {fold_name(name): value for name, value in (shaped | row).items()}
    value, line = values.get(fold_name(refusal.column)), batch.lines[index].as_py()
    return Reject(refusal.code, refusal.reason, refusal.column, value, batch.file, line, row)


class Rejects:
    def __init__(
        self,
        job: Job,
        max_percent: float,
        redact: Callable[[Reject], Reject],
        plan: Plan | None = None,
    ) -> None:
        self.monitor, self.redact, self.plan = job.monitor, redact, plan
        self.keep = job.keep_rejects
        # Reloaded rows were all rejected once, so no percentage of them is too high.
        self.max_percent = 100 if job.reload else max_percent
        self.first: Reject | None = None
        self.causes: Counter[tuple[str, str]] = Counter()
        self.files: dict[str, int] = {}
        self.all_received = False
        self.unread = 0  # good rows that the load has no need to read, which count in the percentage
        # Is given each row that the database refuses, redacted.
        self.on_refusal: Callable[[Reject], None] = lambda reject: None
        self.on_batch: Callable[[Batch], None] = lambda batch: None

    @property
    def too_many(self) -> bool:
        """Whether the copy must fail, whatever the remaining rows hold."""
        return self._is_over_limit and (self.all_received or not self.max_percent)

    @property
    def may_be_too_many(self) -> bool:
        """Whether the copy fails unless the remaining rows lower the percentage of rejects."""
        return self._is_over_limit and not self.too_many

    @property
    def _is_over_limit(self) -> bool:
        counts = self.monitor.counts
        return counts.failed * 100 > self.max_percent * (counts.received + self.unread)

    def sift(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Count batches as they arrive, and yield them unless the copy is already sure to fail."""
        for batch in batches:
            self.monitor.check()
            self.monitor.activity = Activity.LOADING
            self.monitor.counts.received += len(batch.data) + len(batch.rejects) + batch.skipped
            self.monitor.counts.skipped += batch.skipped
            self.files.setdefault(batch.file, len(self.files))
            # The batch with the first bad row still goes on: the database may refuse an earlier row in it.
            will_fail = self.too_many
            self.add(batch.rejects)
            self.on_batch(batch)
            if len(batch.data) and not will_fail:
                yield batch
        self.all_received = True

    def refuse(self, refusal: RowRefused, batch: Batch, index: int) -> None:
        """Reject a row that the database refused."""
        reject = describe_refusal(refusal, batch, index)
        self.on_refusal(self.redact(reject))
        self.add([reject])
        if self.too_many and self.monitor.counts.failed >= MAX_REFUSALS_ON_FAILURE:
            self.conclude(early=True)

    def add(self, rejects: Sequence[Reject]) -> None:
        if not rejects:
            return
        self.keep([self.redact(reject) for reject in rejects])
        self.monitor.counts.failed += len(rejects)
        self.causes.update((reject.column, reject.reason) for reject in rejects)
        self.first = min(
            [self.first, *rejects] if self.first else rejects,
            key=lambda reject: (self.files.get(reject.file, 0), reject.line or 0),
        )
        if self.too_many and self.monitor.counts.failed >= MAX_REJECTS_ON_FAILURE:
            self.conclude(early=True)

    def conclude(self, *, early: bool = False) -> None:
        """Fail if there are too many bad rows, and warn if there are any."""
        if self.first is None:
            return
        for (column, reason), rows in self.causes.most_common(LOGGED_CAUSES):
            self.monitor.log(f"{rows:,} rejected{f' for column {column}' if column else ''}: {reason}")
        counts = self.monitor.counts
        share = f"{'At least ' if early else ''}{counts.failed:,} of {counts.received + self.unread:,} rows"
        share += " was rejected" if counts.failed == 1 else " were rejected"
        first = (
            f"{'It' if counts.failed == 1 else 'The first'} is at {_locate(self.first)}: {self.first.reason}"
        )
        if not self.too_many:
            self.monitor.warn(f"{share}. {first}")
            return
        limit = f", more than the {self.max_percent:g}% allowed" if self.max_percent else ""
        where = " on the step, or under `tables`," if self.plan and self.plan.replica else ""
        raise StepError(
            "too_many_errors",
            f"{share}{limit}, so nothing was loaded. {first} "
            f"{_advise(self.first, self.plan)}, or {'raise' if self.max_percent else 'set'} "
            f"`max_error_percent`{where} to load the rest.",
        )


def _advise(reject: Reject, plan: Plan | None) -> str:
    if not plan:
        return "Fix the source"
    table, pairs = plan.table, zip(plan.sources, plan.targets, strict=True)
    source, column = next((pair for pair in pairs if pair[0].name == reject.column), (None, None))
    if plan.replica:
        return _advise_replica(reject, plan, plan.replica, column)
    unkeyed = [name for name in plan.scope if table.key and name not in table.key]
    if reject.code == "unique_violation" and unkeyed:
        return f"Add {', '.join(unkeyed)} to the primary key of {table.name}, which all scopes share"
    if reject.code == "not_null" and column:
        return f"Fix the source, let {column.name} of {table.name} take NULL"
    if not source or not column:
        return "Fix the source"
    if reject.code == guessed.CODE:
        return (
            f"To keep such values as they are, change {column.name} of {table.name} to text. Otherwise add "
            f"`cast: {{{plan.fed.get(column.name, source.name)}: {column.kind}}}`"
        )
    narrow = f"{column.name} of {table.name} ({column.native_type})"
    if reject.code in COLUMN_TOO_SMALL and source.native_type:
        return f"Widen {narrow} to hold the source's {source.native_type}"
    is_guessed = column.name in plan.guessed
    if reject.code in COLUMN_TOO_SMALL or (is_guessed and reject.code == "out_of_range"):
        return f"If the value is right, widen {narrow}. If not, fix the source"
    if is_guessed and reject.code in WRONG_TYPE:
        return f"If the value is right, change {narrow} to text. If not, fix the source"
    return "Fix the source"


def _advise_replica(reject: Reject, plan: Plan, copy: CopySpec, column: Column | None) -> str:
    """Advise on a table whose types follow its source's, and so are as wide as its system has them."""
    if reject.code in CONSTRAINTS:
        return f"Drop that constraint from {plan.table.name}"
    if not column or column.name not in plan.fed:
        return "Fix the source"
    if column.name in plan.key and reject.code in ("null_key", "too_long"):
        return f"Fix the source, name other columns, as in {format_option(copy, 'key', ['...'])}"
    name = plan.fed[column.name]
    if column.kind is Kind.TEXT:
        return f"Fix the source, leave the column out with {format_option(copy, 'exclude', [name])}"
    return f"Fix the source, copy the column as text with {format_option(copy, 'cast', {name: 'text'})}"


def _locate(reject: Reject) -> str:
    place = f"{reject.file}, line {reject.line}" if reject.file else f"row {reject.line}"
    return f"{place}, column {reject.column}" if reject.column else place
