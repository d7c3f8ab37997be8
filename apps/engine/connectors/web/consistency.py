"""Decides whether a read of all pages has every record once. With no snapshot, it compares reads."""

from collections.abc import Sequence

from apps.engine.connectors.web.pagination import Pager
from apps.engine.connectors.web.record_hashes import fill_each_others_gaps
from apps.engine.errors import StepError

MAX_READS = 4
STEADY_ORDER = "Under `http`, sort the records by id or oldest first with `query`, or follow a `cursor`"


def count_needed(reads: Sequence[Pager]) -> int:
    """How many of the last reads hold every record. 0 asks for another, unless that would be no better."""
    read, number = reads[-1], len(reads)
    earlier = reads[-2] if number > 1 else None
    fault = find_fault(read, earlier)
    if fault and (read.count == 1 or number == MAX_READS or (earlier and read.tally.equals(earlier.tally))):
        raise fault
    if not fault and (read.tally.confirms(earlier.tally) if earlier else not read.may_have_shifted):
        return 1
    if number < MAX_READS:
        return 0
    if read.spec.key and fill_each_others_gaps([one.tally for one in reads]):
        return number
    advice = "" if read.spec.key else " If records keep changing or leaving, name their `key`."
    raise StepError(
        "records_moved",
        f"The records of {read.name} were different in each of {MAX_READS} reads of its pages, so "
        f"one could be missed or come twice. {STEADY_ORDER}.{advice}",
        transient=True,
    )


def find_fault(read: Pager, earlier: Pager | None = None) -> StepError | None:
    """What shows that a read which reached the last page lacks a record, or has one twice."""
    spec, tally = read.spec, read.tally
    if spec.one_page:
        return None
    if tally.pages > 1 and not spec.allow_repeats and _has_overlap(read, earlier):
        by_offset = "If `page_parameter` counts records and not pages, use `offset_parameter` instead. "
        return StepError(
            "pages_overlap",
            f"The pages of {read.name} overlap: a record came twice, and another may be missing. "
            f"{by_offset if spec.page_parameter else ''}{STEADY_ORDER}. To load each record once, name its "
            "`key`. If the service really has equal records, set `allow_repeats`.",
        )
    if spec.check_total and (stated := tally.find_wrong_total()):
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
        return read.tally.has_repeats()
    # Records that come twice in every read were not pushed there by new ones: the order is unsteady.
    repeated = read.tally.find_repeated_ids() if read.is_positional and earlier else None
    return bool(repeated and earlier and repeated == earlier.tally.find_repeated_ids())
