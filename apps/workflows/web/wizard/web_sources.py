"""Completes a web source's options: where its records are, its paging, and the parent of a path like a/{id}.

A parent's own options are kept under its path, like those of any source, whether or not it is loaded too.
"""

from typing import TYPE_CHECKING, Any

from apps.connections.models import Connection
from apps.engine.definition.children import PARENT_PREFIX
from apps.engine.definition.parent import MAX_LEVELS, REFERENCE
from apps.execution.worker import rpc_previews
from apps.permissions.models import Member

if TYPE_CHECKING:
    from apps.workflows.web.wizard.drafts import Draft

REQUEST_KEYS = ("records", "http", "parent")


def find_parent(draft: "Draft", path: str) -> dict[str, Any]:
    """Return what was said about a path's parent. By default, that of orders/{id}/items is orders."""
    given = draft.options.get(path, {}).get("parent") or {}
    if not isinstance(given, dict) or not (given or REFERENCE.search(path)):
        return {}
    return {"path": path.partition("{")[0].rstrip("/")} | given


def list_ancestors(draft: "Draft", path: str) -> list[str]:
    """Return the paths whose options this one uses, its parent first."""
    found = [path]
    while (parent := find_parent(draft, found[-1])) and parent.keys().isdisjoint(REQUEST_KEYS):
        if (
            not isinstance(name := parent["path"], str)
            or not name
            or name in found
            or len(found) > MAX_LEVELS
        ):
            break
        found.append(name)
    return found[1:]


def describe_request(draft: "Draft", path: str) -> dict[str, Any]:
    """Return the `records`, `http` and `parent` of a path."""
    request: dict[str, Any] = {}
    for name in reversed([path, *list_ancestors(draft, path)]):
        options = draft.options.get(name, {})
        parent = find_parent(draft, name)
        own = {key: options[key] for key in REQUEST_KEYS if key in options}
        request = own | ({"parent": parent | request} if parent else {})
    return request


def keep_since(source: dict[str, Any], cursor: str) -> dict[str, Any]:
    """Return the source with only the `since_parameter` that suits its cursor."""

    def keep_level(level: dict[str, Any], depth: int) -> dict[str, Any]:
        is_kept = bool(cursor) and depth == ("parent" in source and cursor.startswith(PARENT_PREFIX))
        http = {
            key: value for key, value in level.get("http", {}).items() if is_kept or key != "since_parameter"
        }
        changed = {"http": http, "parent": "parent" in level and keep_level(level["parent"], depth + 1)}
        return {key: changed.get(key, value) for key, value in level.items() if changed.get(key, True)}

    return keep_level(source, 0)


def complete(draft: "Draft", path: str, *, member: Member, connection: Connection) -> None:
    """Have a worker suggest what the path and its parents lack, and check their paging if it has changed."""
    for name in reversed([path, *list_ancestors(draft, path)]):
        request = describe_request(draft, name)
        if draft.checks.get(name, {}).get("request") == request:
            continue
        draft.checks.pop(name, None)
        found = rpc_previews.suggest_paging(
            member=member, connection=connection, source={"path": name, **request}
        )
        if not found["note"]:
            return
        options = draft.options.setdefault(name, {})
        if found["records"]:
            options["records"] = found["records"]
        if found["paging"]:
            options["http"] = options.get("http", {}) | found["paging"]
        checked = {"note": found["note"], "is_checked": found["is_checked"]}
        draft.checks[name] = checked | {"request": describe_request(draft, name)}
