"""The wizard's answers so far, its suggestions, and the definition that it generates."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any

import yaml

from apps.connections.models import Connection
from apps.core.errors import Refused
from apps.engine.catalogue import get_kind
from apps.engine.definition.children import PARENT_PREFIX
from apps.engine.definition.parent import REFERENCE
from apps.engine.free_names import choose_free, fold_target
from apps.execution.worker import rpc_previews
from apps.permissions.models import Member
from apps.workflows.models import Workflow
from apps.workflows.services import Conflict, apply_workflow
from apps.workflows.web.wizard import web_sources

MAX_SOURCES = 50
CURSOR_KINDS = ("timestamptz", "timestamp", "date", "integer", "decimal")
NEW_FILES = "*"  # in the place of a cursor column
TAP_STATE = "*state"  # likewise
# Creation times do not match, since such a cursor would miss every update.
CHANGE_TIME = re.compile(r"(last|date|time)*(updated?|modified|changed|edited)(at|on|date|time|ts|utc)*")
NOT_THE_TABLES_FAULT = ("missing_table", "bad_table_name", "connection_failed", "bastion_failed")
IDENTIFIER = re.compile(r"(?i)(.*[ _])?(id|key|sku|code)")


@dataclass
class Draft:
    """The wizard's state. It is stored in the session, so it holds plain values, and no rows or secrets."""

    connection: str = ""
    source_key: str = "table"
    is_web: bool = False
    chosen: list[str] = field(default_factory=list)
    # These five are keyed by the name of a table or file.
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    outlines: dict[str, dict[str, Any]] = field(default_factory=dict)
    children: dict[str, list[str]] = field(default_factory=dict)  # the arrays that get tables of their own
    checks: dict[str, dict[str, Any]] = field(
        default_factory=dict
    )  # what trying a web source's paging showed
    suggested: dict[str, str] = field(default_factory=dict)  # the free targets that were last offered
    typed: dict[str, Any] = field(default_factory=dict)  # on the Load page, valid or not
    unreadable: dict[str, str] = field(default_factory=dict)  # the sources that were left out, and why
    token: str = field(default_factory=lambda: token_hex(8))  # It changes whenever the answers are dropped.
    # To replicate a database, these take the place of `chosen`.
    is_replicating: bool = False
    schemas: list[str] = field(default_factory=list)
    exceptions: list[str] = field(default_factory=list)  # the names and wildcards to leave out

    @property
    def ticked(self) -> list[str]:
        """What the user chose. A source that was left out is tried again, unless they untick it."""
        return [*self.chosen, *self.unreadable]

    def read_from(self, connection: Connection) -> None:
        if connection.name != self.connection:
            vars(self).update(vars(Draft(connection.name)))
        self.is_web, self.source_key = connection.address.is_web, find_source_key(connection) or "table"

    def choose(self, names: list[str], *, is_replicating: bool) -> None:
        """Take the sources to load. The earlier answers stay only if they were about some of the same."""
        if is_replicating != self.is_replicating or not (is_replicating or set(names) & set(self.ticked)):
            vars(self).update(vars(Draft(self.connection, self.source_key, self.is_web)))
        self._set_chosen(list(dict.fromkeys(names)))
        self.is_replicating, self.outlines, self.unreadable = is_replicating, {}, {}

    def leave_out(self, name: str, problem: str) -> None:
        self._set_chosen([one for one in self.chosen if one != name])
        self.unreadable[name] = problem

    def _set_chosen(self, names: list[str]) -> None:
        before, self.chosen = self.suggest_name(), names
        if before != self.suggest_name() and re.fullmatch(rf"{before}(_\d+)?", self.typed.get("name", "")):
            del self.typed["name"]  # It was only the suggestion.

    def suggest_name(self) -> str:
        is_single = len(self.chosen) == 1 and not self.is_replicating
        return make_name(suggest_target(self, self.chosen[0]) if is_single else self.connection)

    def is_unreadable(self, problem: dict[str, Any]) -> bool:
        """Return whether a preview's problem is a table's own, and one that no answer or wait could fix."""
        is_own = problem["code"] not in NOT_THE_TABLES_FAULT and not problem["is_transient"]
        return self.source_key == "table" and is_own

    def describe_source(self, name: str) -> dict[str, Any]:
        request = web_sources.describe_request(self, name) if self.is_web else {}
        return {self.source_key: name, **self.options.get(name, {}), **request}

    def describe_load_source(self, name: str, cursor: str) -> dict[str, Any]:
        """Return a step's `from`, with the inferred options pinned: the next file may be ambiguous."""
        settled = self.outlines[name].get("settled", {})
        source = {
            "connection": self.connection,
            self.source_key: name,
            **settled,
            **self.describe_source(name),
        }
        return web_sources.keep_since(source, cursor)

    def preview(self, name: str, *, member: Member, connection: Connection) -> dict[str, Any]:
        """Preview a source, and keep its outline if it can be read."""
        self.outlines.pop(name, None)
        if self.is_web:
            web_sources.complete(self, name, member=member, connection=connection)
        found = rpc_previews.preview(member=member, connection=connection, source=self.describe_source(name))
        if not found["problem"]:
            self.outlines[name] = {key: found[key] for key in ("columns", "keys", "refers_to", "settled")}
            self.outlines[name]["with_objects"] = [
                one["name"] for one in found["arrays"] if one["has_objects"]
            ]
        return found

    def order(self) -> list[str]:
        """Return the chosen tables, each after those that it refers to. A cycle is cut at its first table."""
        ordered: list[str] = []
        seen: set[str] = set()

        def visit(name: str) -> None:
            if name in self.chosen and name not in seen:
                seen.add(name)
                for parent in self.outlines[name]["refers_to"]:
                    visit(parent)
                ordered.append(name)

        for name in self.chosen:
            visit(name)
        return ordered


def find_source_key(connection: Connection) -> str | None:
    """Return the key under `from` that the connection reads, or None if the wizard cannot read it."""
    kind = get_kind(connection.scheme)
    return next((key for key in ("table", "path", "stream") if kind and key in kind.sources), None)


def make_name(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")[:55] or "data"


def make_unique(name: str, taken: set[str]) -> str:
    """Return a name that is not in `taken`, and add it to `taken`."""
    names = (name, *(f"{name}_{number}" for number in range(2, len(taken) + 2)))
    taken.add(free := next(one for one in names if one not in taken))
    return free


def suggest_target(draft: Draft, name: str) -> str:
    if draft.source_key == "table":
        return name if name.startswith('"') else name.split(".", 1)[-1]
    if draft.source_key == "stream":
        return make_name(name)
    stem = name.rpartition("/")[2].removesuffix(".gz").rsplit(".", 1)[0]
    if draft.is_web and REFERENCE.search(name):
        parts = re.sub(r"\.\w+$", "", REFERENCE.sub("{}", name)).rstrip("/").split("/")
        words = [part for part in parts if "{" not in part] + (["details"] if "{" in parts[-1] else [])
        stem = "_".join(words[-2:])
    return re.sub(r"\W+", "_", stem.lower()).strip("_")[:30] or "data"


def list_children(draft: Draft, name: str, table: str, taken: set[str]) -> list[dict[str, Any]]:
    """Return a copy's `children`, named after its table. Add their folded names to `taken`."""
    children = []
    for array in draft.children.get(name, ()):
        ending = make_name(re.sub(r"\.\*$", ".values", array))[:25]
        stem, quote = (table[:-1], '"') if table.endswith('"') else (table, "")
        [free] = choose_free([f"{stem}_{ending}{quote}"], taken, "")
        taken.add(fold_target(free))
        flatten = {"flatten": True} if array in draft.outlines[name].get("with_objects", ()) else {}
        children.append({"array": array, "table": free, **flatten})
    return children


def _guess_key(names: list[str]) -> list[str]:
    """Return the columns that probably identify a row. A parent's id alone does not."""
    own = [name for name in names if not name.startswith(PARENT_PREFIX)]
    key = [name for name in own[:1] if IDENTIFIER.fullmatch(name)]
    key = key or [name for name in own if name.lower() == "id"]
    return [name for name in names[:1] if key and name not in own] + key


def suggest_load(draft: Draft, outline: dict[str, Any]) -> dict[str, Any]:
    """Suggest a mode, key and cursor. With no enforced key, only a replace cannot lose or duplicate rows."""
    columns = outline["columns"]
    if not outline["keys"]:
        return {"mode": "replace", "key": _guess_key([one["name"] for one in columns]), "cursor": ""}
    if draft.source_key == "stream":
        return {"mode": "merge", "key": outline["keys"][0], "cursor": TAP_STATE}
    cursors = (
        one["name"]
        for one in columns
        if one["kind"] in CURSOR_KINDS[:3]
        and CHANGE_TIME.fullmatch(re.sub(r"[\W_]", "", one["name"].lower()))
    )
    return {"mode": "merge", "key": outline["keys"][0], "cursor": next(cursors, "")}


def write_definition(draft: Draft, settings: dict[str, Any], loads: dict[str, dict[str, Any]]) -> str:
    """Return the workflow's YAML. `loads` has each source's `to`, `children` and `cursor`, in order."""
    ids: dict[str, str] = {}
    steps: list[dict[str, Any]] = []
    for name, load in loads.items():
        copy = {"from": draft.describe_load_source(name, load["cursor"]), "to": load["to"]}
        if load["children"]:
            copy["children"] = load["children"]
        if cursor := load["cursor"]:
            ways: dict[str, Any] = {NEW_FILES: {"files": True}, TAP_STATE: {"state": True}}
            copy["incremental"] = ways.get(cursor, {"column": cursor})
        if cursor == NEW_FILES and load["to"]["mode"] == "append":
            copy["incremental"]["changed_files"] = "new_rows"
        if percent := settings["max_error_percent"]:
            copy["max_error_percent"] = int(percent) if percent.is_integer() else percent
        if not settings["diagnostics"]:
            copy["diagnostics"] = False
        needs = [ids[parent] for parent in draft.outlines[name]["refers_to"] if parent in ids]
        ids[name] = make_unique(make_name(suggest_target(draft, name)), set(ids.values()))
        steps.append({"id": ids[name], **({"needs": needs} if steps else {}), "copy": copy})
    # Whoever saves the YAML without a look at `unreadable` must still be able to tell.
    notes = [f"# Left out, since it could not be read: {json.dumps(name)}\n" for name in draft.unreadable]
    return "".join(notes) + write_document(settings, steps)


def write_document(settings: dict[str, Any], steps: list[dict[str, Any]]) -> str:
    document = {"name": settings["name"], "type": settings["type"]}
    if agent := settings["agent"]:
        document["agent"] = agent
    if schedule := settings["schedule"]:
        document["schedule"] = schedule
    # Through JSON, so that two steps with the same options get no YAML alias.
    return yaml.safe_dump(
        json.loads(json.dumps({**document, "steps": steps})),
        sort_keys=False,
        default_flow_style=None,
        allow_unicode=True,
        width=200,
    )


def create_workflow(*, member: Member, source: str) -> Workflow:
    with suppress(Conflict):
        applied = apply_workflow(member=member, source=source, base_version=0)
        if applied.change == "created":
            return applied.workflow
    raise Refused("There is already a workflow of that name. Go back and rename yours.")
