"""Parse an event into facts. Real events break the strict schema, so only the fields used are checked."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from apps.core.errors import Invalid
from apps.engine.limits import make_storable

Facts = dict[str, Any]

ENDS = ("COMPLETE", "ABORT", "FAIL")  # each overrides those before it
TYPES = ("START", "RUNNING", "OTHER", *ENDS)
# Whether a test with this status found a problem. One that was skipped says nothing either way.
TEST_STATUSES = {"pass": False, "fail": True, "warn": True, "error": True, "skip": None, "skipped": None}
EARLIEST_WINS = ("first", "start")
MAX_ID_LENGTH = 200
MAX_FACTS = 10_000
MAX_ROWS = 10**13


def merge(one: Facts, other: Facts) -> Facts:
    """Merge facts. Each key keeps its greatest or least value, so order and repeats do not matter."""
    merged = one | other
    for key in one.keys() & other.keys():
        merged[key] = (min if key in EARLIEST_WINS else max)(one[key], other[key])
    if len(merged) > MAX_FACTS:
        raise Invalid(f"A run may report {MAX_FACTS:,} counts and assertions. Split it into child runs.")
    return merged


def read_event(event: Any) -> list[tuple[str, Facts]]:
    """Return (run id, facts) for the event's run and then for its ancestors, or [] if it has no run."""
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

    facets, times = _get(event, "run", "facets"), {"first": at, "last": at}
    own: Facts = {"job": _read_job(event, is_own=True), **times}
    checks = list(_read_checks(event))
    if kind == "FAIL" and _only_skipped_tests(event, [failed for _, failed in checks]):
        kind = "ABORT"
    if kind == "START":
        own["start"] = at
    if kind in ENDS:
        own["end"] = [ENDS.index(kind), at]
    if message := _text(facets, "errorMessage", "message"):
        own["error"] = [at, message, _text(facets, "errorMessage", "stackTrace")]
    if nominal := _read_time(_get(facets, "nominalTime", "nominalStartTime")):
        own["nominal"] = [at, nominal]
    for key, value in (*_read_counts(event), *(check for check in checks if check[1] is not None)):
        fact = [at, kind in ENDS, value]
        own[key] = max(own.get(key, fact), fact)

    found = [(uid, own)]
    parent = _get(facets, "parent") or _get(facets, "parentRun")
    for named in (parent, _get(parent, "root")):
        if not (above := _read_id(named)) or above in dict(found):
            break
        # A run's own `parent` facet overrides the `root` that its children name.
        found[-1][1]["parent"] = [len(found) == 1, above]
        found.append((above, {"job": _read_job(named, is_own=False), **times}))
    return found


def _list_datasets(event: Any) -> Iterator[tuple[str, list[str], list[Any]]]:
    """Yield each dataset's side, its namespace and name, and its two sets of facets."""
    for side in ("input", "output"):
        for dataset in _list(event, f"{side}s"):
            name = [_text(dataset, "namespace"), _text(dataset, "name")]
            yield side, name, [_get(dataset, f"{side}Facets"), _get(dataset, "facets")]


def _read_counts(event: Any) -> Iterator[tuple[str, int]]:
    for side, name, both in _list_datasets(event):
        for facets in both:
            rows = _get(facets, f"{side}Statistics", "rowCount")
            if type(rows) in (int, float) and 0 <= rows <= MAX_ROWS:
                yield f"{side} {json.dumps(name)}", int(rows)


def _read_checks(event: Any) -> Iterator[tuple[str, bool | None]]:
    """Yield each assertion's or test's key and whether it failed, or None if it was skipped."""
    for _, name, both in _list_datasets(event):
        lists = [_list(facets, "dataQualityAssertions", "assertions") for facets in both]
        # dbt repeats its assertions in the other set of facets, with only their older fields.
        stated = [{_identify(one) for one in checks if _read_status(one)} for checks in lists]
        for checks, elsewhere in zip(lists, reversed(stated), strict=True):
            for check in checks:
                key = _name_check(check, *name, *_identify(check))
                if status := _read_status(check):
                    yield key, TEST_STATUSES[status]
                elif type(success := _get(check, "success")) is bool and _identify(check) not in elsewhere:
                    if not success and _may_be_skipped(event, check):
                        key = _name_check(check, *name, *_identify(check), is_unsure=True)
                    yield key, not success
    for test in _list(event, "run", "facets", "test", "tests"):
        if status := _read_status(test):
            is_unsure = status == "fail" and _may_be_skipped(event, test)
            key = _name_check(test, "", "", "", "", _text(test, "name"), is_unsure=is_unsure)
            yield key, TEST_STATUSES[status]


def _may_be_skipped(event: Any, check: Any) -> bool:
    """dbt-ol sends a skipped test as a failed one, only without a count of failures or a message."""
    is_dbt = _text(event, "job", "facets", "jobType", "integration").upper() == "DBT"
    has_error = _text(event, "run", "facets", "errorMessage", "message")
    return is_dbt and not has_error and _get(check, "actual") is None


def _name_check(check: Any, *parts: str, is_unsure: bool = False) -> str:
    """Return a fact's key: the dataset's namespace and name, the column, type, name, severity and a mark."""
    mark = ["unsure"] if is_unsure else []
    return f"check {json.dumps([*parts, _text(check, 'severity').lower(), *mark])}"


def _identify(check: Any) -> tuple[str, str, str]:
    return _text(check, "column"), _text(check, "assertion"), _text(check, "name")


def _read_status(check: Any) -> str:
    return status if (status := _text(check, "status").lower()) in TEST_STATUSES else ""


def _only_skipped_tests(event: Any, failures: list[bool | None]) -> bool:
    """Return whether a test job failed only by skipping tests: dbt sends FAIL unless all of them passed."""
    is_test = _text(event, "job", "facets", "jobType", "jobType").upper() == "TEST"
    has_error = _text(event, "run", "facets", "errorMessage", "message")
    return is_test and not has_error and None in failures and not any(failures)


def _read_job(holder: Any, *, is_own: bool) -> list[Any]:
    return [is_own, _text(holder, "job", "name") or "unnamed", _text(holder, "job", "namespace")]


def _read_id(holder: Any) -> str:
    if len(uid := _text(holder, "run", "runId").lower()) > MAX_ID_LENGTH:
        raise Invalid(f"A `runId` has at most {MAX_ID_LENGTH} characters. Use a UUID.")
    return uid


def _read_time(value: Any) -> str | None:
    """Parse a time into ISO text that sorts by time. A time without a zone is UTC."""
    with suppress(TypeError, ValueError):
        if 1970 <= (time := datetime.fromisoformat(value)).year < 3000:
            return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC).isoformat(timespec="microseconds")
    return None


def _get(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _text(value: Any, *keys: str) -> str:
    return make_storable(found.strip()) if isinstance(found := _get(value, *keys), str) else ""


def _list(value: Any, *keys: str) -> list[Any]:
    return found if isinstance(found := _get(value, *keys), list) else []
