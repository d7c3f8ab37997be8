"""Checks that a read of all pages has every record once. Services have no snapshot, so reads are compared."""

from collections.abc import Sequence

from apps.engine.connectors.web.pagination import Pager
from apps.engine.connectors.web.record_hashes import are_complete_together
from apps.engine.errors import StepError

MAX_READS = 4
STABLE_ORDER = "Under `http`, sort the records by id or oldest first with `query`, or follow a `cursor`"


def count_complete_reads(reads: Sequence[Pager]) -> int:
    """Return how many of the last reads hold every record, or 0 to read again. Raise if that cannot help."""
    read, number = reads[-1], len(reads)
    earlier = reads[-2] if number > 1 else None
    error = find_inconsistency(read, earlier)
    if error and (read.count == 1 or number == MAX_READS or (earlier and read.stats.equals(earlier.stats))):
        raise error
    if not error and (read.stats.confirms(earlier.stats) if earlier else not read.may_have_shifted):
        return 1
    if number < MAX_READS:
        return 0
    if read.spec.key and are_complete_together([one.stats for one in reads]):
        return number
    advice = "" if read.spec.key else " If records keep changing or leaving, name their `key`."
    raise StepError(
        "records_moved",
        f"The records of {read.name} were different in each of {MAX_READS} reads of its pages, so "
        f"one could be missed or come twice. {STABLE_ORDER}.{advice}",
        transient=True,
    )


def find_inconsistency(read: Pager, earlier: Pager | None = None) -> StepError | None:
    """Return the error that shows that a complete read lacks a record or has one twice, if there is one."""
    spec, stats = read.spec, read.stats
    if spec.one_page:
        return None
    if stats.pages > 1 and not spec.allow_repeats and _has_overlap(read, earlier):
        advice = ""
        if spec.page_parameter:
            advice = "If `page_parameter` counts records and not pages, use `offset_parameter` instead. "
        elif spec.offset_parameter:
            advice = f"If {spec.offset_parameter} counts from 1, set it to 1 in `query` or the body. "
        return StepError(
            "pages_overlap",
            f"The pages of {read.name} overlap: a record came twice, and another may be missing. "
            f"{advice}{STABLE_ORDER}. To load each record once, name its "
            "`key`. If the service really has equal records, set `allow_repeats`.",
        )
    if spec.check_total and (stated := stats.find_wrong_total()):
        advice = "Check `first_page`. " if spec.page_parameter else ""
        return StepError(
            "wrong_total",
            f"{read.name} gave {stated.found:,} {stated.unit}(s), but {stated.name} states "
            f"{stated.value:,}. {advice}If the service limits how far it pages, narrow the `query`. "
            "If that number is an estimate or counts something else, set `check_total: false`.",
        )
    return None


def _has_overlap(read: Pager, earlier: Pager | None) -> bool:
    if not read.spec.key:
        return read.stats.has_repeats()
    # If the same records repeat in every read, new records did not push them there: the order is unstable.
    repeated = read.stats.find_repeated_ids() if read.is_positional and earlier else None
    return bool(repeated and earlier and repeated == earlier.stats.find_repeated_ids())
