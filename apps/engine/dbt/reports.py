"""Turns dbt's results into reports, says which failure caused each skip, and words the step's error."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from apps.engine.dbt.artifacts import STARTED, Artifacts, NodeResult
from apps.engine.errors import DBT_BUILD_FAILED, DBT_SOURCE_STALE, DBT_TEST_FAILED, cite
from apps.engine.job import Report, ReportStatus

MAX_TRACED_FAILURES = 200
MAX_NAMED = 3
MAX_NAME_LENGTH = 250
MAX_CITED_LENGTH = 1000
BUILT = ("model", "seed", "snapshot")
TESTS = ("test", "unit_test")
NOUNS = {"unit_test": "unit test", "operation": "hook"}
NEVER_RUN = ("exposure", "saved_query")  # dbt lists them among its results all the same
# Any other status counts as a failure, so that one which dbt adds cannot pass for a success.
STATUSES: dict[str, ReportStatus] = {
    "success": "success",
    "pass": "success",
    "warn": "warning",
    "skipped": "skipped",
    "no-op": "skipped",
    "reused": "skipped",
    STARTED: "cancelled",
}
# Such as "Database Error in model orders (models/orders.sql)", and the line that names a deleted file.
BOILERPLATE = re.compile(r"\A[\w ]*Error in [\w ]+ \S+ \(.*\)\n|\n\s*compiled [Cc]ode at .*")


def make_reports(artifacts: Artifacts, mask: Callable[[str], str]) -> dict[str, Report]:
    """Return a report for each result, by unique id. Each comes after those that it depends on."""
    results = [one for one in artifacts.results.values() if one.kind not in NEVER_RUN]
    repeats = Counter(artifacts.get_resource(one.id).name for one in results)

    @cache
    def name(unique_id: str) -> str:
        short = artifacts.get_resource(unique_id).name
        return mask(unique_id if repeats[short] > 1 else short)[:MAX_NAME_LENGTH]

    causes = _trace_skips(artifacts, results)
    reports = {}
    for result in results:
        kind, status = NOUNS.get(result.kind, result.kind), STATUSES.get(result.status, "failed")
        subject, said = f"{kind.capitalize()} {name(result.id)}", mask(result.message)
        code, message = "", f"{subject} {'passed' if result.status == 'pass' else 'succeeded'}{cite(said)}."
        if status in ("failed", "warning"):
            code, message = _explain(result, subject, said)
        elif status == "cancelled":
            message = f"{subject} had not finished when dbt ended."
        elif status == "skipped" and (cause := causes.get(result.id)):
            message = f"Skipped because {NOUNS.get(cause.kind, cause.kind)} {name(cause.id)} failed."
        elif status == "skipped":
            message = f"dbt skipped it{cite(said)}."
        reports[result.id] = Report(
            name(result.id),
            kind,
            status,
            message,
            error_code=code if status == "failed" else "",
            detail=said if status == "failed" else "",
            started_at=result.started_at,
            finished_at=result.finished_at,
            rows=result.rows if result.kind in BUILT and status == "success" else None,
            needs=tuple(map(name, artifacts.get_resource(result.id).needs)),
        )
    return reports


def _explain(result: NodeResult, subject: str, said: str) -> tuple[str, str]:
    verb = "warned" if result.status == "warn" else "failed"
    if result.kind == "test" and result.status in ("fail", "warn") and result.failures:
        return DBT_TEST_FAILED, f"{subject} {verb}: {result.failures:,} row{'s' * (result.failures != 1)}."
    if result.kind == "source" and result.status in ("error", "warn"):
        age = (
            "" if result.age_seconds is None else f": its newest row is {_format_age(result.age_seconds)} old"
        )
        return DBT_SOURCE_STALE, f"{subject} is stale{age}."
    code = DBT_TEST_FAILED if result.kind in TESTS and result.status == "fail" else DBT_BUILD_FAILED
    return code, f"{subject} {verb}{cite(shorten(BOILERPLATE.sub('', said)))}."


def shorten(message: str) -> str:
    """Put a message of dbt's on one line, without the carets that point into the line above."""
    text = " ".join(re.sub(r"(?m)^ *\^$", "", message[: 10 * MAX_CITED_LENGTH]).split())
    return text if len(text) <= MAX_CITED_LENGTH else f"{text[:MAX_CITED_LENGTH]}…"


def _format_age(seconds: int) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:,} {unit}"
    return f"{seconds} s"


def summarise(reports: Sequence[Report], verb: str) -> str:
    """Return the first report's message, and count the others."""
    first, *others = reports
    if not others:
        return first.message
    names = ", ".join(f"{one.kind} {one.name}" for one in others[:MAX_NAMED])
    return f"{first.message} {len(others):,} more {verb}: {names}{', …' if others[MAX_NAMED:] else '.'}"


def _trace_skips(artifacts: Artifacts, results: Sequence[NodeResult]) -> dict[str, NodeResult]:
    """Return the failure behind each skipped node. dbt's results do not say."""
    skipped = {one.id for one in results if one.status == "skipped"}
    failures = [one for one in results if one.status not in STATUSES]
    children = defaultdict(list)
    for unique_id, resource in artifacts.resources.items():
        for parent in resource.needs:
            children[parent].append(unique_id)
    causes: dict[str, NodeResult] = {}
    # A failed test holds up no other test, so a test under a failed model must get that as its cause.
    for failure in sorted(failures, key=lambda one: one.kind == "test")[:MAX_TRACED_FAILURES]:
        if not skipped:
            break
        needs = artifacts.get_resource(failure.id).needs
        if failure.kind == "test":  # It holds up what is built on all the nodes that it tests.
            below = [_find_descendants([parent], children) for parent in needs]
            built = [one for one in set.intersection(*below or [set()]) if not one.startswith("test.")]
            held = _find_descendants(built, children).union(built)
        elif failure.kind == "unit_test":  # It runs before its model.
            held = _find_descendants(needs[:1], children).union(needs[:1])
        else:
            held = _find_descendants([failure.id], children)
        causes |= dict.fromkeys(held & skipped, failure)
        skipped -= held
    # A failed hook, or a failure under fail_fast, holds up nodes that do not depend on it.
    if len(failures) == 1 or (failures and failures[0].kind == "operation"):
        causes |= dict.fromkeys(skipped, failures[0])
    return causes


def _find_descendants(roots: Iterable[str], children: dict[str, list[str]]) -> set[str]:
    found: set[str] = set()
    pending = list(roots)
    while pending:
        fresh = [one for one in children.get(pending.pop(), ()) if one not in found]
        found.update(fresh)
        pending += fresh
    return found
