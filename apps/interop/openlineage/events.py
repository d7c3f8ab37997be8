"""Reading an event into facts. Real events break the strict schema, so only what is used is checked."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from apps.nodes.logs import make_storable
from apps.tenants.errors import Invalid

Facts = dict[str, Any]

ENDS = ("COMPLETE", "ABORT", "FAIL")  # each beats those before it
TYPES = ("START", "RUNNING", "OTHER", *ENDS)
EARLIEST_WINS = ("first", "start")
MAX_ID_LENGTH = 200
MAX_FACTS = 10_000
MAX_ROWS = 10**13


def merge(one: Facts, other: Facts) -> Facts:
    """Each key keeps its greatest value, or its least, so order and repeats make no difference."""
    merged = one | other
    for key in one.keys() & other.keys():
        merged[key] = (min if key in EARLIEST_WINS else max)(one[key], other[key])
    if len(merged) > MAX_FACTS:
        raise Invalid(f"A run may report {MAX_FACTS:,} counts and assertions. Split it into child runs.")
    return merged


def read_event(event: Any) -> list[tuple[str, Facts]]:
    """Facts by run id: of its own run, then of those that it names above it. None if it has no run."""
    if not isinstance(event, dict):
        raise Invalid("An event is a JSON object. Send an array of them to /api/v1/lineage/batch.")
    if event.get("run") is None and (_text(event, "job", "name") or _text(event, "dataset", "name")):
        return []
    if not (uid := _read_id(event)) or not _text(event, "job", "name"):
        raise Invalid("An event needs `run.runId` and `job.name`, as text.")
    if (at := _read_time(event.get("eventTime"))) is None:
        raise Invalid("An event needs an `eventTime` like 2030-01-31T02:30:00Z.")
    if (kind := str(event.get("eventType") or "OTHER").upper()) not in TYPES:
        raise Invalid(f"`eventType` is one of {', '.join(TYPES)}.")

    facets, times = _dig(event, "run", "facets"), {"first": at, "last": at}
    own: Facts = {"job": _read_job(event, is_own=True), **times}
    if kind == "START":
        own["start"] = at
    if kind in ENDS:
        own["end"] = [ENDS.index(kind), at]
    if message := _text(facets, "errorMessage", "message"):
        own["error"] = [at, message, _text(facets, "errorMessage", "stackTrace")]
    if nominal := _read_time(_dig(facets, "nominalTime", "nominalStartTime")):
        own["nominal"] = [at, nominal]
    for key, value in _read_datasets(event):
        fact = [at, kind in ENDS, value]
        own[key] = max(own.get(key, fact), fact)

    found = [(uid, own)]
    parent = _dig(facets, "parent") or _dig(facets, "parentRun")
    for named in (parent, _dig(parent, "root")):
        if not (above := _read_id(named)) or above in dict(found):
            break
        # What a run says of its own parent beats what its children say of their root.
        found[-1][1]["parent"] = [len(found) == 1, above]
        found.append((above, {"job": _read_job(named, is_own=False), **times}))
    return found


def _read_datasets(event: Any) -> Iterator[tuple[str, Any]]:
    for side in ("input", "output"):
        for dataset in _list(event, f"{side}s"):
            name = [_text(dataset, "namespace"), _text(dataset, "name")]
            for facets in (_dig(dataset, f"{side}Facets"), _dig(dataset, "facets")):
                rows = _dig(facets, f"{side}Statistics", "rowCount")
                if type(rows) in (int, float) and 0 <= rows <= MAX_ROWS:
                    yield f"{side} {json.dumps(name)}", int(rows)
                for check in _list(facets, "dataQualityAssertions", "assertions"):
                    if isinstance(success := _dig(check, "success"), bool):
                        subject = [*name, _text(check, "column"), _text(check, "assertion")]
                        yield f"check {json.dumps(subject)}", not success


def _read_job(holder: Any, *, is_own: bool) -> list[Any]:
    return [is_own, _text(holder, "job", "name") or "unnamed", _text(holder, "job", "namespace")]


def _read_id(holder: Any) -> str:
    if len(uid := _text(holder, "run", "runId").lower()) > MAX_ID_LENGTH:
        raise Invalid(f"A `runId` has at most {MAX_ID_LENGTH} characters. Use a UUID.")
    return uid


def _read_time(value: Any) -> str | None:
    """As text that sorts by time. Without a zone it is UTC."""
    with suppress(TypeError, ValueError):
        if 1970 <= (time := datetime.fromisoformat(value)).year < 3000:
            return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC).isoformat(timespec="microseconds")
    return None


def _dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _text(value: Any, *keys: str) -> str:
    return make_storable(found.strip()) if isinstance(found := _dig(value, *keys), str) else ""


def _list(value: Any, *keys: str) -> list[Any]:
    return found if isinstance(found := _dig(value, *keys), list) else []
