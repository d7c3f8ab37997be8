"""Makes a table equal to its source by writing only the rows that differ."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

from apps.engine.columns import Batch, Kind
from apps.engine.compare.differences import Differences
from apps.engine.compare.last_load import LoadRecorder
from apps.engine.compare.matching import Outcome
from apps.engine.connectors.database import RowRefused
from apps.engine.connectors.tables import ALL_ROWS, Condition, quote
from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.load.addresses import Assignment, change_addressed
from apps.engine.load.deletes import delete_keys, refuse_deletions
from apps.engine.load.insert import Appender
from apps.engine.load.key_clashes import check_staged_keys
from apps.engine.load.marks import find_mark_column, render_now
from apps.engine.load.ownership import OwnershipGuard
from apps.engine.load.parent_rows import ParentRows
from apps.engine.load.plan import Plan
from apps.engine.load.rejects import Rejects
from apps.engine.load.staging import Stage, refuse_repeated_key
from apps.engine.transform.reader import TransformedReader

# `max_delete_percent` applies to tables with more rows than this.
UNGUARDED_ROWS = 100
ORDER_BY = re.compile(r"\border\s+by\b", re.IGNORECASE)


@dataclass
class Subset:
    """The target's rows to which a comparison is confined, since the others are known to be equal."""

    among: Condition
    table_rows: int  # the live rows of the whole table. The load brings this up to date.


@dataclass
class Referrers:
    """The other tables of a transaction that applies a log. Their rows may refer to those to be deleted."""

    check: Callable[[Differences, Iterable[Batch]], None]  # raises if deleting these rows would harm them
    load: Callable[[], None] | None = None  # loads those that have changed


def load_differences(
    guard: OwnershipGuard,
    plan: Plan,
    spec: CopySpec,
    reader: TransformedReader,
    rejects: Rejects,
    record: LoadRecorder,
    *,
    has_marks: bool,
    subset: Subset | None = None,
    referrers: Referrers | None = None,
    parents: ParentRows | None = None,
) -> None:
    """Compare the table with the source's rows, and write what differs. Equal rows are skipped."""
    target, counts = guard.database, guard.database.monitor.counts
    among, unread = subset.among if subset else ALL_ROWS, 0
    with Differences(target, plan, has_marks=has_marks) as found:
        if observe := record.share_hashes(plan):
            found.compare(reader, sift=rejects.sift, observe=observe)
        else:
            found.compare(reader, among=among, sift=lambda batches: record.watch(rejects.sift(batches)))
        if subset:
            rejects.unread = unread = max(subset.table_rows - found.target_rows, 0)
        if rejects.too_many:
            return
        if not subset:
            target.monitor.log(
                f"Compared with {found.target_rows:,} rows of {plan.table.name}: {found.missing:,} missing, "
                f"{found.extra:,} extra, {found.different:,} that may differ."
            )
        is_ordered = reader.cursor or spec.source.path or ORDER_BY.search(spec.source.query or "")
        if found.has_conflicts and not is_ordered:
            advice = (
                ", or give the query an ORDER BY that puts the row to keep last" if spec.source.query else ""
            )
            target.monitor.warn(
                f"Different rows of the source share a value of {', '.join(plan.key)}, and {plan.table.name} "
                "gets only the last that is read, which may be another on every run. "
                f"Name a `key` that tells them apart{advice}."
            )
        is_referred_to = referrers and (referrers.load or plan.table.refers_to_itself)
        waits = bool(is_referred_to and plan.key and found.extra and spec.deletes == "remove")
        if not (deletes_last := waits or must_delete_last(plan)):
            counts.deleted += remove_extra(guard, plan, spec, found, unread, referrers)
        if plan.key:
            _merge_changed(guard, plan, reader, rejects, found, parents, holds_extra=waits)
        else:
            _append_missing(guard, plan, rejects, found)
        if waits and rejects.too_many:
            return
        if waits and referrers and referrers.load:
            referrers.load()
        if deletes_last:
            counts.deleted += remove_extra(guard, plan, spec, found, unread, referrers)
        if subset:
            subset.table_rows += counts.inserted + found.source.count(Outcome.RETURNED) - counts.deleted
    counts.skipped = counts.received - counts.loaded - counts.failed


def must_delete_last(plan: Plan) -> bool:
    """Return whether to delete after writing. Deleting first frees unique values for new rows.

    But a row may refer to a deleted one until it is updated, so such a table deletes last, if no key that is
    deleted can equal one that is written.
    """
    return plan.table.refers_to_itself and _has_exact_key(plan)


def _has_exact_key(plan: Plan) -> bool:
    return all(
        column.kind in (Kind.INTEGER, Kind.UUID) or column.name in plan.scope for column in plan.key_columns
    )


def remove_extra(
    guard: OwnershipGuard,
    plan: Plan,
    spec: CopySpec,
    found: Differences,
    unread: int = 0,
    referrers: Referrers | None = None,
) -> int:
    """Remove or mark the target's rows that the source lacks, as `deletes` says. Return their number.

    `unread` is the number of the target's rows that were known to be equal, and left out of the comparison.
    """
    outcomes = [Outcome.EXTRA, Outcome.REPEATED, *([Outcome.MARKED] if spec.deletes == "remove" else [])]
    if spec.deletes == "keep" or not found.target.count(*outcomes):
        return 0
    if found.unknown_keys:
        guard.database.monitor.warn(
            f"No rows of {plan.table.name} were deleted, since the key cannot be read in "
            f"{found.unknown_keys:,} of the rejected rows. Fix those in the source."
        )
        return 0
    # Whatever another tenant has loaded into the scope would count as extra.
    guard.check_emptying()
    # Changing a column's type since the comparison may have moved the rows.
    has_addresses = found.address and set(found.plan.table.columns) <= set(plan.table.columns)
    if found.target.count(Outcome.REPEATED) and (spec.deletes == "mark" or not has_addresses):
        raise refuse_repeated_key(plan)
    _check_share(plan, spec, found, found.target_rows + unread)
    if referrers and spec.deletes == "remove" and (plan.key or found.address):
        referrers.check(found, found.target.read(*outcomes))
    rows = found.target.read(*outcomes)
    if plan.key and not has_addresses:
        own = [name for name in plan.key if name not in plan.scope]
        keys = (replace(batch, data=batch.data.select(own)) for batch in rows)
        return delete_keys(guard, plan, keys, marks=spec.deletes == "mark", must_change=True)
    if (recorder := guard.database.recorder) and plan.key and _has_bad_keys(found, outcomes):
        recorder.load.key = []  # Undo then finds the rows by their values
    mark = find_mark_column(plan) if spec.deletes == "mark" else None
    return _change_rows(guard, found, rows, Assignment(quote(mark.name), render_now(mark)) if mark else None)


def _has_bad_keys(found: Differences, outcomes: list[Outcome]) -> bool:
    """Return whether any of the target's rows with these outcomes repeats a key, or has NULL in it."""
    rows = found.target.read(*outcomes)
    has_null = any(batch.data[name].null_count for batch in rows for name in found.plan.key)
    return has_null or bool(found.target.count(Outcome.REPEATED))


def _check_share(plan: Plan, spec: CopySpec, found: Differences, held: int) -> None:
    # Without a key, an updated row is an extra and a missing one, and only the net loss is a deletion.
    lost = found.extra - (0 if plan.key else found.missing)
    if held <= UNGUARDED_ROWS or lost * 100 <= spec.max_delete_percent * held:
        return
    percent = ceil(lost * 100 / held)
    place = (
        f"for {spec.replica.options or spec.source.table} under `tables`" if spec.replica else "on the copy"
    )
    raise StepError(
        "too_many_deletes",
        f"{lost:,} of the {held:,} rows of {plan.table.name} ({percent}%) are not in the source, "
        f"more than the {spec.max_delete_percent:g}% that one run may delete, so nothing was changed. "
        f"Check the source. If they should go, set `max_delete_percent: {percent}` {place} for one run.",
    )


def _change_rows(
    guard: OwnershipGuard, found: Differences, rows: Iterator[Batch], change: Assignment | None
) -> int:
    table = guard.table
    if not found.address:
        raise StepError(
            "missing_key",
            f"Single rows of {table.name} cannot be deleted without a key, since it is a view, or has a "
            "column named rowid. Name the columns that identify a row with `key`.",
        )
    try:
        return change_addressed(guard.database, table, found.address, rows, change)
    except RowRefused as refusal:
        raise refuse_deletions(table.name, refusal) from None


def _merge_changed(
    guard: OwnershipGuard,
    plan: Plan,
    reader: TransformedReader,
    rejects: Rejects,
    found: Differences,
    parents: ParentRows | None,
    *,
    holds_extra: bool,
) -> None:
    outcomes = [Outcome.MISSING, Outcome.DIFFERENT, Outcome.RETURNED, Outcome.REFUSED]
    outcomes += [Outcome.EQUAL] if parents else []  # Their arrays were not compared.
    if not found.source.count(*outcomes):
        return
    # With a cursor, the merge chooses the newest of a key's rows.
    outcomes += [Outcome.SUPERSEDED] if reader.cursor else []
    unmarks = bool(found.mark)
    stage = Stage(
        guard,
        plan,
        rejects,
        reader.cursor_column,
        overwrites=True,
        unmarks=unmarks,
        updates_key=True,
        parents=parents,
    )
    # SQLite may hold a key in another form, which reads back the same and matches nothing.
    if _has_exact_key(plan) and guard.database.system != "sqlite":
        stage.may_have_new = bool(found.source.count(Outcome.MISSING, Outcome.REFUSED))
    stage.load(
        found.source.read(*outcomes), partial(check_staged_keys, plan, found=found, holds_extra=holds_extra)
    )


def _append_missing(guard: OwnershipGuard, plan: Plan, rejects: Rejects, found: Differences) -> None:
    """Add a keyless table's missing rows. Its different rows are those that gain a value in a new column."""
    target, counts = guard.database, guard.database.monitor.counts
    if replaced := found.different:
        guard.check_emptying()
        _change_rows(guard, found, found.target.read(Outcome.DIFFERENT), None)
    if found.mark and found.target.count(Outcome.RETURNED):
        guard.check_emptying()
        unmark = Assignment(quote(found.mark.name), "NULL")
        returned = _change_rows(guard, found, found.target.read(Outcome.RETURNED), unmark)
        counts.updated += returned
        counts.loaded += returned
    outcomes = Outcome.MISSING, Outcome.DIFFERENT, Outcome.REFUSED
    if not found.source.count(*outcomes):
        return
    if plan.table.refers_to_itself or (target.recorder and target.recorder.needs_statements):
        Stage(guard, plan, rejects, None).load(found.source.read(*outcomes))
    else:
        Appender(target, plan.table.name, plan.targets, rejects).insert(found.source.read(*outcomes))
    replaced = min(replaced, counts.inserted)
    counts.inserted -= replaced
    counts.updated += replaced
