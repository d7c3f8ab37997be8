"""Compares a copy in two definitions, for differences that matter to the rows that it has loaded."""

import re
from dataclasses import dataclass
from typing import Any

from apps.engine.columns import fold_name
from apps.engine.definition.columns import ShapeOptions
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.files import FileOptions
from apps.engine.definition.formulas import find_references
from apps.engine.definition.pagination import WAYS
from apps.engine.definition.parent import ParentSpec
from apps.engine.definition.placeholders import dump, find_formulas, list_bound_names
from apps.engine.definition.workflow import Definition

# Matches quoted text, a line comment, or else a run of white space.
SQL_SPACE = re.compile(r"""('[^']*'|"[^"]*"|--[^\n]*\n)|\s+""")
HIDING_KEYS = ("columns", "exclude", "compute", "constants", "mask", "children")
PAGING_KEYS = {*WAYS, "cursor_parameter", "first_page", "key", "headers", "json_", "form"}


@dataclass(frozen=True)
class CopyChange:
    keys: list[str]  # the changed settings that affect the rows, as a message names them
    cursor: str  # why the watermark would no longer apply, if so
    is_scope_changed: bool
    has_new_inputs: bool = False  # a parameter, `with` value or loop item that it uses has another value

    @property
    def may_hide_values(self) -> bool:
        return any(f"`{key}`" in self.keys for key in HIDING_KEYS)

    @property
    def alters_source_values(self) -> bool:
        return any(f"`{key}`" in self.keys for key in ("query", *FileOptions.model_fields))


def compare_copies(before: Definition, former_step: str, after: Definition, step: str) -> CopyChange:
    old, new = before.copies[former_step], after.copies[step]
    old_rows, new_rows = _describe_rows(old), _describe_rows(new)
    keys = [f"`{key}`" for key in new_rows if old_rows[key] != new_rows[key]]
    if (deletions := _describe_deletions(new)) and deletions != _describe_deletions(old):
        keys.append("`deletions`")
    # An input that only one of them has belongs to a key that has changed.
    old_inputs, new_inputs = _list_inputs(before, former_step), _list_inputs(after, step)
    names = [name for (name, key), value in new_inputs.items() if old_inputs.get((name, key), value) != value]
    keys += dict.fromkeys(names)
    is_scope_changed = "`constants`" in keys and old.target.scope != new.target.scope
    if is_scope_changed:
        keys[keys.index("`constants`")] = "`scope`"
    return CopyChange(keys, _explain_new_cursor(old, new), is_scope_changed, bool(names))


def _describe_rows(copy: CopySpec) -> dict[str, Any]:
    """Return the settings that affect the rows, normalized so that equivalent forms are equal."""
    source, incremental = copy.source, copy.incremental
    # A column of the scope is a constant, and a part of every key.
    constants = {fold_name(name): value for name, value in copy.with_scope_columns().constants.items()}
    runs = incremental and incremental.runs
    return {
        **{key: getattr(source, key) for key in FileOptions.model_fields},
        **{key: getattr(copy, key) for key in ShapeOptions.model_fields if key != "diagnostics"},
        "query": _normalize_sql(source.query),
        "http": source.http.model_dump(include=PAGING_KEYS, exclude_defaults=True) if source.http else {},
        "parent": _describe_parent(source.parent),
        "fields": set(source.fields),
        "parent_streams": set(source.parent_streams),
        "exclude": set(map(fold_name, copy.exclude)),
        "columns": copy.columns if copy.target.path else set(copy.columns),
        "cast": {name: declared.lower().replace(" ", "") for name, declared in copy.cast.items()},
        "constants": constants,
        "compute": {name: _normalize_sql(text) for name, text in copy.compute.items()},
        "where": _normalize_sql(copy.where),
        "children": {
            child.table: child.model_dump(exclude={"allow_empty", "allow_partial"}) for child in copy.children
        },
        "mode": copy.target.mode,
        "key": set(map(fold_name, copy.target.key)) - constants.keys(),
        "runs": incremental and runs and (_normalize_sql(runs.query), fold_name(incremental.column or "")),
    }


def _describe_parent(parent: ParentSpec | None) -> tuple[object, ...]:
    if parent is None:
        return ()
    http = parent.http and parent.http.model_dump(include={*PAGING_KEYS, "query"}, exclude_defaults=True)
    return parent.path, parent.records, http or {}, set(parent.columns), _describe_parent(parent.parent)


def _describe_deletions(copy: CopySpec) -> tuple[object, ...]:
    if not copy.incremental or not (feed := copy.incremental.deletions):
        return ()
    return feed.table, _normalize_sql(feed.query), (feed.key,) if isinstance(feed.key, str) else feed.key


def _list_inputs(definition: Definition, step: str) -> dict[tuple[str, str], Any]:
    """Return the values that the copy takes from elsewhere in the definition, by their names in messages."""
    copy, given = dump(definition.copies[step]), definition.steps_by_id[step].values
    used = set(list_bound_names(copy))
    # SQL names a part of a row with an underscore, as in :item_id.
    used |= {name[:at] for name in used for at, letter in enumerate(name) if letter == "_"}
    values = {name: value for name, value in given.items() if name in used}
    used -= values.keys()
    for formula in find_formulas([copy, {"values": values}]):
        used.update(part or "" if name == "params" else name for name, part in find_references(formula))
    inputs: dict[tuple[str, str], Any] = {("`with`", name): value for name, value in values.items()}
    for name, parameter in definition.parameters.items():
        # With watermarks of its own, another value starts from the beginning anyway.
        if name in used and not parameter.own_watermark:
            inputs[f"the parameter `{name}`", ""] = parameter.read(name, parameter.default)
    for _, around in definition.outline.places[step].chain:
        loop = (one := definition.steps_by_id.get(around)) and one.for_each
        if loop and loop.name in used and isinstance(loop.items, list):
            for item in (item for item in loop.items if isinstance(item, dict) and item):
                inputs[f"the loop's `{loop.name}`", str(item.get(loop.key or next(iter(item))))] = item
    return inputs


def _explain_new_cursor(old: CopySpec, new: CopySpec) -> str:
    before, after = _name_cursor(old), _name_cursor(new)
    if fold_name(before) != fold_name(after):
        return f"reads {after} instead of {before}"
    feeds = [copy.incremental and copy.incremental.deletions for copy in (old, new)]
    if feeds[1] and (not feeds[0] or fold_name(feeds[0].column) != fold_name(feeds[1].column)):
        return f"follows deletions by `{feeds[1].column}`, which has no watermark"
    return ""


def _name_cursor(copy: CopySpec) -> str:
    if not (incremental := copy.incremental):
        return "all rows"
    if incremental.state:
        return (
            f"the tap's new rows by `{key}`" if (key := incremental.replication_key) else "the tap's new rows"
        )
    if incremental.runs:
        return f"new runs by `{incremental.runs.column}`"
    return "new files" if incremental.files else f"new rows by `{incremental.column}`"


def _normalize_sql(sql: str | None) -> str | None:
    return sql and SQL_SPACE.sub(lambda found: found[1] or " ", sql).strip()
