"""Finds what a step asks of a connection that its kind cannot do."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from apps.engine.catalogue.kind import Kind
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.kinds import load_step_kinds
from apps.engine.definition.replicate import LOG_SYSTEMS, TARGET_SYSTEMS, ReplicateSpec
from apps.engine.definition.step import Step


class _Gap(NamedTuple):
    keys: tuple[str, ...]  # lead from the step to the offending line
    connection: str
    ability: str  # the key of the kind's `reasons`
    action: str  # completes "cannot"
    advice: str


def find_faults(step: Step, kinds: Mapping[str, Kind]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield the keys and the message of each problem. A connection that `kinds` lacks is not checked."""
    for gap in _list_gaps(step, kinds):
        kind = kinds[gap.connection]
        problem = f"Connection `{gap.connection}` ({kind.title}) cannot {gap.action}."
        yield gap.keys, " ".join(filter(None, (problem, kind.reasons.get(gap.ability), gap.advice)))


def _list_gaps(step: Step, kinds: Mapping[str, Kind]) -> Iterator[_Gap]:
    if step.copy_:
        yield from _check_source(step.copy_, kinds)
        yield from _check_target(step.copy_, kinds)
    if step.replicate:
        yield from _check_replicate(step.replicate, kinds)
    if step.action and (need := load_step_kinds()[step.kind].requires):
        action = f"run `{step.kind}` steps"
        for name in sorted(step.action.connections & kinds.keys()):
            if not need.is_met(kinds[name]):
                yield _Gap((step.kind, "connection"), name, need.ability, action, need.advice)


def _check_source(copy: CopySpec, kinds: Mapping[str, Kind]) -> Iterator[_Gap]:
    if not (kind := kinds.get(name := copy.source.connection)):
        return
    for key in ("table", "query", "path", "http", "stream"):
        if getattr(copy.source, key) is not None and key not in kind.sources:
            advice = _offer(tuple(one for one in kind.sources if one != "http"))
            yield _Gap(("copy", "from", key), name, key, f"be read with `{key}`", advice)
            return
    if copy.source.parent and "http" not in kind.sources:
        yield _Gap(("copy", "from", "parent"), name, "http", "be read with `parent`", "Name a web service.")
    for way in ("column", "files", "runs", "deletions", "state"):
        if getattr(copy.incremental, way, None) and way not in kind.incremental:
            advice = _offer(kind.incremental) or "Remove `incremental`."
            yield _Gap(("copy", "incremental", way), name, way, f"find new rows by `{way}`", advice)


def _check_target(copy: CopySpec, kinds: Mapping[str, Kind]) -> Iterator[_Gap]:
    if not (kind := kinds.get(name := copy.target.connection)):
        return
    key, mode = "table" if copy.target.table else "path", copy.target.mode
    if kind.target is None:
        yield _Gap(("copy", "to", "connection"), name, "target", "be written to", "Use it only under `from`.")
    elif kind.target != key:
        yield _Gap(("copy", "to", key), name, "target", f"be written with `{key}`", _offer((kind.target,)))
    elif mode not in kind.modes:
        yield _Gap(("copy", "to", "mode"), name, mode, f"take `mode: {mode}`", _offer(kind.modes))
    elif copy.children and kind.scheme not in TARGET_SYSTEMS:
        advice = "Use PostgreSQL, MySQL, SQLite or DuckDB."
        yield _Gap(("copy", "children"), name, "children", "take `children`", advice)


def _check_replicate(spec: ReplicateSpec, kinds: Mapping[str, Kind]) -> Iterator[_Gap]:
    if (kind := kinds.get(name := spec.source.connection)) and "table" not in kind.sources:
        advice = "It has no tables. Name a database, or use a `copy` step."
        yield _Gap(("replicate", "from", "connection"), name, "table", "be replicated", advice)
    elif kind and spec.follows_log:
        yield from _check_log(spec, kind)
    if not (kind := kinds.get(name := spec.target.connection)):
        return
    if kind.scheme not in TARGET_SYSTEMS:
        action, advice = "be the target of `replicate`", "Use PostgreSQL, MySQL, SQLite or DuckDB."
        yield _Gap(("replicate", "to", "connection"), name, "replicate", action, advice)
    elif kind.scheme == "sqlite" and (schema := spec.target.schema_) and schema.lower() != "main":
        advice = f"It has no schemas. Use `prefix: {schema}_` to keep the tables apart."
        yield _Gap(("replicate", "to", "schema"), name, "schema", "take `schema`", advice)


def _check_log(spec: ReplicateSpec, kind: Kind) -> Iterator[_Gap]:
    name = spec.source.connection
    if kind.scheme not in LOG_SYSTEMS:
        advice = (
            "Towpath reads the logs of PostgreSQL and MySQL. Use `changes: compare` or `changes: cursor`."
        )
        yield _Gap(("replicate", *spec.log_keys), name, "log", "be followed with `changes: log`", advice)
    elif kind.scheme != "postgresql":
        advice = "Only PostgreSQL has slots and publications. MySQL keeps its log for a set time. Remove it."
        for key in (key for key in type(spec.log).model_fields if key in spec.log.model_fields_set):
            yield _Gap(("replicate", "log", key), name, key, f"take `{key}`", advice)


def _offer(choices: tuple[str, ...]) -> str:
    return f"Use `{'` or `'.join(choices)}`." if choices else ""
