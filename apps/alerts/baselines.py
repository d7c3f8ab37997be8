"""Baselines for a workflow's row counts and intervals: pure functions of its history, newest first."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise
from statistics import median

MAX_PEERS = 12
MIN_FACTOR_BELOW = 1.5
MIN_FACTOR_ABOVE = 2.0
MIN_DIFFERENCE = 20  # rows
# Missing rows do more harm than extra ones, so they are worth a few more false alarms.
DEVIATIONS_BELOW = 2.8
DEVIATIONS_ABOVE = 3.5
# For normal noise, the median gap between two draws is this many standard deviations.
MEDIAN_GAP = 0.954
MIN_RUNS = 8
MIN_SPAN = timedelta(days=8)  # so that a weekend has been seen
MIN_SILENCE = timedelta(hours=1)


@dataclass(frozen=True)
class Load:
    at: datetime  # in the tenant's time zone
    rows: int


@dataclass(frozen=True)
class Verdict:
    kind: str  # empty if the load is as usual
    reason: str = ""


@dataclass(frozen=True)
class PeerGroup:
    key: Callable[[datetime], object]
    label: str
    min_runs: int
    min_span: timedelta = timedelta(days=6)


def _classify_day(moment: datetime) -> int:
    """Return one class for Monday to Friday, and one each for Saturday and Sunday."""
    return max(moment.weekday(), 4)


# A load is compared with the first of these groups that has enough runs.
PEER_GROUPS = (
    PeerGroup(lambda at: (at.weekday(), at.hour), "at this hour on this day of the week", 4),
    PeerGroup(lambda at: (_classify_day(at), at.hour), "at this hour on such days", 7),
    PeerGroup(_classify_day, "on such days", MIN_RUNS, timedelta(days=20)),
)


def check_row_count(load: Load, history: Sequence[Load], verb: str = "loaded") -> Verdict | None:
    """Compare a load's row count with those of similar runs. Return None if there are too few of them."""
    for peer_group in PEER_GROUPS:
        key = peer_group.key(load.at)
        peers = [one.rows for one in history if peer_group.key(one.at) == key][:MAX_PEERS]
        if len(peers) >= peer_group.min_runs and load.at - history[-1].at >= peer_group.min_span:
            break
    else:
        return None
    scatter = _measure_scatter(history, peer_group)
    kind = _compare(load.rows, peers, scatter)
    if not kind:
        return Verdict("")
    if peer_group is not PEER_GROUPS[0]:
        # Mondays, say, may always differ, which the few runs on that day are enough to show.
        same_day = [one for one in history if one.at.weekday() == load.at.weekday()]
        closest = [one for one in same_day if one.at.hour == load.at.hour] or same_day
        if not closest or _compare(load.rows, [one.rows for one in closest], scatter) != kind:
            return None
    usual = f"its last {len(peers)} runs {peer_group.label} {verb} about {median(peers):,.0f}"
    return Verdict(kind, f"It {verb} {load.rows:,} row{'s' * (load.rows != 1)}, where {usual}.")


def _compare(rows: int, peers: Sequence[int], scatter: float) -> str:
    usual = median(peers)
    if rows == 0:
        # Where a run brings a handful of rows, it may bring none by chance.
        is_steady = usual >= MIN_DIFFERENCE or (min(peers) > 0 and max(peers) <= min(peers) * 1.5)
        return "no_rows" if is_steady and peers.count(0) * 4 <= len(peers) else ""
    if usual == 0 or abs(rows - usual) < MIN_DIFFERENCE:
        return ""
    if rows * max(math.exp(DEVIATIONS_BELOW * scatter), MIN_FACTOR_BELOW) < usual:
        return "fewer_rows"
    return "more_rows" if rows > usual * max(math.exp(DEVIATIONS_ABOVE * scatter), MIN_FACTOR_ABOVE) else ""


def _measure_scatter(history: Sequence[Load], peer_group: PeerGroup) -> float:
    """Estimate the standard deviation of log(rows) between similar runs, in a way that resists outliers."""
    groups = defaultdict(list)
    for one in history:
        if one.rows:
            groups[peer_group.key(one.at)].append(math.log(one.rows))
    gaps = [abs(a - b) for group in groups.values() for a, b in pairwise(group)]
    return median(gaps) / MEDIAN_GAP if gaps else 0.0


def find_longest_gap(times: Sequence[datetime]) -> timedelta | None:
    """Return the longest interval between the times, or None if there is too little history."""
    if len(times) < MIN_RUNS or times[0] - times[-1] < MIN_SPAN:
        return None
    return max(later - earlier for later, earlier in pairwise(times))
