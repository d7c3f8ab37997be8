"""Finds what a step asks of a connection that its kind cannot do."""

from collections.abc import Iterator, Mapping

from apps.engine.catalogue.kind import Kind
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.kinds import load_step_kinds
from apps.engine.definition.step import Step

# The keys that lead from a step to the line at fault, and what is wrong there.
Fault = tuple[tuple[str, ...], str]


def find_faults(step: Step, kinds: Mapping[str, Kind]) -> Iterator[Fault]:
    """`kinds` is by connection. One that is not there is not judged."""
    for keys, name, ability, wish, mend in _list_wishes(step, kinds):
        kind = kinds[name]
        sentences = (f"Connection `{name}` ({kind.title}) cannot {wish}.", kind.reasons.get(ability), mend)
        yield keys, " ".join(filter(None, sentences))


# The keys, the connection, the ability that it lacks, what was asked in words, and what to do.
Wish = tuple[tuple[str, ...], str, str, str, str]


def _list_wishes(step: Step, kinds: Mapping[str, Kind]) -> Iterator[Wish]:
    if step.copy_:
        yield from _check_source(step.copy_, kinds)
        yield from _check_target(step.copy_, kinds)
    if step.action and (need := load_step_kinds()[step.kind].requires):
        wish = f"run `{step.kind}` steps"
        for name in sorted(step.action.connections & kinds.keys()):
            if not need.is_met(kinds[name]):
                yield (step.kind, "connection"), name, need.ability, wish, need.advice


def _check_source(copy: CopySpec, kinds: Mapping[str, Kind]) -> Iterator[Wish]:
    if not (kind := kinds.get(name := copy.source.connection)):
        return
    for key in ("table", "query", "path", "http"):
        if getattr(copy.source, key) is not None and key not in kind.sources:
            mend = _offer(tuple(one for one in kind.sources if one != "http"))
            yield ("copy", "from", key), name, key, f"be read with `{key}`", mend
            return
    for way in ("column", "files", "runs", "deletions"):
        if getattr(copy.incremental, way, None) and way not in kind.incremental:
            mend = _offer(kind.incremental) or "Remove `incremental`."
            yield ("copy", "incremental", way), name, way, f"find new rows by `{way}`", mend


def _check_target(copy: CopySpec, kinds: Mapping[str, Kind]) -> Iterator[Wish]:
    if not (kind := kinds.get(name := copy.target.connection)):
        return
    key, mode = "table" if copy.target.table else "path", copy.target.mode
    if kind.target is None:
        yield ("copy", "to", "connection"), name, "target", "be written to", "Use it only under `from`."
    elif kind.target != key:
        yield ("copy", "to", key), name, "target", f"be written with `{key}`", _offer((kind.target,))
    elif mode not in kind.modes:
        yield ("copy", "to", "mode"), name, mode, f"take `mode: {mode}`", _offer(kind.modes)


def _offer(choices: tuple[str, ...]) -> str:
    return f"Use `{'` or `'.join(choices)}`." if choices else ""
