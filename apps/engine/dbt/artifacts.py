"""Reads what dbt left in its target and log folders. Any of it may be missing or of another shape."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

MAX_ARTIFACT_BYTES = 200 * 2**20
MAX_EVENT_BYTES = 2**20
MAX_ROWS = 10**13
STARTED = "started"  # not one of dbt's statuses: the node had not ended when dbt did
# Most of a manifest's size. They are dropped as it is parsed.
BULKY_KEYS = ("raw_code", "compiled_code", "macro_sql", "columns", "unrendered_config", "description")
EVENTS = ("NodeStart", "NodeFinished", "MainEncounteredError", "NoNodesForSelectionCriteria")
EVENT_MARKS = [f'"{name}"'.encode() for name in (*EVENTS, "MainReportVersion")]


@dataclass(frozen=True)
class Resource:
    """A model, test, source or the like, as the manifest describes it."""

    name: str
    needs: tuple[str, ...] = ()  # unique ids
    relation: tuple[str, str, str] | None = None  # its database, schema and table


@dataclass(frozen=True)
class NodeResult:
    id: str
    status: str
    message: str = ""
    started_at: datetime | None = None
    finished_at: datetime | None = None
    rows: int | None = None  # written by a model
    failures: int | None = None  # found by a test
    age_seconds: int | None = None  # of a source's newest row

    @property
    def kind(self) -> str:
        return self.id.partition(".")[0]


@dataclass
class Artifacts:
    results: dict[str, NodeResult] = field(default_factory=dict)  # by unique id, in the order of ending
    resources: dict[str, Resource] = field(default_factory=dict)
    has_results: bool = False  # dbt got as far as writing them, though there may be none
    error: str = ""  # that ended dbt itself
    unmatched: dict[str, None] = field(default_factory=dict)  # selectors
    problems: list[str] = field(default_factory=list)  # with the files
    invocation: str = ""

    def get_resource(self, unique_id: str) -> Resource:
        """Without a manifest, the name comes from an id such as test.shop.not_null_orders_id.4f2a."""
        kind, *parts = unique_id.split(".")
        name = ".".join(parts[1 : 2 if kind == "test" else None]) or unique_id
        return self.resources.get(unique_id) or Resource(name)


def read_artifacts(scratch: Path, results_file: str) -> Artifacts:
    """Read a run's results. The log supplies those that dbt did not write, as when it was stopped."""
    found = Artifacts()
    _read_log(scratch / "logs" / "dbt.log", found)
    if document := _load(scratch / "target" / results_file, "results", list, found):
        results = [_read_result(_text(one, "unique_id"), one) for one in document["results"]]
        if all(one.id and one.status for one in results):
            written = {one.id: one for one in results}
            found.results = written | {key: one for key, one in found.results.items() if key not in written}
            found.has_results = True
        else:
            found.problems.append(f"dbt's {results_file} has a result without an id or a status.")
    if found.results and (document := _load(scratch / "target" / "manifest.json", "nodes", dict, found)):
        for section in ("nodes", "sources", "unit_tests"):
            for unique_id, node in (_get(document, dict, section) or {}).items():
                if _text(node, "name"):
                    found.resources[unique_id] = _read_resource(unique_id, node)
    return found


def _load(path: Path, key: str, kind: type, found: Artifacts) -> dict[str, Any] | None:
    """Return an artifact whose `key` holds a `kind`. Otherwise note the problem."""
    try:
        if path.stat().st_size > MAX_ARTIFACT_BYTES:
            found.problems.append(f"dbt's {path.name} is over {MAX_ARTIFACT_BYTES // 2**20} MB.")
            return None
        document: dict[str, Any] = json.loads(path.read_text("utf-8"), object_hook=_drop_bulk)
    except FileNotFoundError:
        found.problems.append(f"dbt wrote no {path.name}.")
        return None
    except (OSError, ValueError, RecursionError):
        document = {}
    if _get(document, kind, key) is None:
        found.problems.append(f"dbt's {path.name} cannot be read.")
        return None
    invocation = _text(document, "metadata", "invocation_id")
    if invocation and found.invocation and invocation != found.invocation:
        found.problems.append(f"dbt's {path.name} is from another run.")
        return None
    found.invocation = found.invocation or invocation
    return document


def _drop_bulk(entry: dict[str, Any]) -> dict[str, Any]:
    for key in BULKY_KEYS if "unique_id" in entry else ():
        entry.pop(key, None)
    return entry


def _read_log(path: Path, found: Artifacts) -> None:
    for event in _list_events(path):
        found.invocation = _read_id(event, "info", "invocation_id") or found.invocation
        data = _get(event, dict, "data")
        unique_id = _read_id(data, "node_info", "unique_id")
        is_ephemeral = _text(data, "node_info", "materialized") == "ephemeral"
        if is_ephemeral and _text(data, "run_result", "status") != "error":
            continue  # It is only compiled into other models.
        match _text(event, "info", "name"):
            case "NodeStart" if unique_id:
                found.results[unique_id] = NodeResult(
                    unique_id, STARTED, started_at=_time(event, "info", "ts")
                )
            case "NodeFinished" if unique_id:
                found.results.pop(unique_id, None)
                found.results[unique_id] = _read_result(unique_id, _get(data, dict, "run_result"))
            case "MainEncounteredError":
                found.error = _text(data, "exc")
            case "NoNodesForSelectionCriteria":
                found.unmatched[_text(data, "spec_raw")] = None


def _read_id(value: Any, *keys: str) -> str:
    """dbt masks the password all over its log, so a password such as test spoils some ids."""
    return "" if "*****" in (text := _text(value, *keys)) else text


def _list_events(path: Path) -> Iterator[Any]:
    with suppress(OSError), path.open("rb") as log:
        for line in iter(partial(log.readline, MAX_EVENT_BYTES), b""):
            if any(mark in line for mark in EVENT_MARKS):
                with suppress(ValueError, RecursionError):
                    yield json.loads(line)


def _read_result(unique_id: str, result: Any) -> NodeResult:
    """Read an entry of run_results.json or sources.json, or the log's version of one."""
    timing = _get(result, list, "timing") or _get(result, list, "timing_info") or []

    def pick(choose: Callable[..., datetime | None], key: str) -> datetime | None:
        return choose(filter(None, (_time(one, key) for one in timing)), default=None)

    message = _text(result, "message") or _text(result, "error")
    failures = _count(result, "failures")
    return NodeResult(
        unique_id,
        _text(result, "status").lower(),
        "" if message == "None" else message,
        pick(min, "started_at"),
        pick(max, "completed_at"),
        rows=_count(result, "adapter_response", "rows_affected"),
        failures=_count(result, "num_failures") if failures is None else failures,
        age_seconds=_count(result, "max_loaded_at_time_ago_in_s"),
    )


def _read_resource(unique_id: str, node: Any) -> Resource:
    name = ".".join(filter(None, (_text(node, "source_name"), _text(node, "name"))))
    if unique_id.startswith("model.") and (version := node.get("version")) is not None:
        name += f".v{version}"
    needs = [one for one in _get(node, list, "depends_on", "nodes") or () if isinstance(one, str)]
    schema, table = _text(node, "schema"), _text(node, "identifier") or _text(node, "alias")
    relation = None
    if schema and table and (in_sql := _text(node, "relation_name")):
        # A project can turn `quoting` off, and PostgreSQL then folds the name.
        schema = schema if f'"{schema}".' in in_sql else schema.lower()
        relation = _text(node, "database"), schema, table if in_sql.endswith('"') else table.lower()
    return Resource(name, tuple(dict.fromkeys(needs)), relation)


def _get(value: Any, kind: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, kind) else None


def _text(value: Any, *keys: str) -> str:
    return str(_get(value, str, *keys) or "").strip()


def _count(value: Any, *keys: str) -> int | None:
    number = _get(value, int | float, *keys)
    return int(number) if number is not None and 0 <= number <= MAX_ROWS else None


def _time(value: Any, *keys: str) -> datetime | None:
    with suppress(ValueError):
        if 1970 < (time := datetime.fromisoformat(_text(value, *keys))).year < 3000:
            return time.replace(tzinfo=time.tzinfo or UTC)
    return None
