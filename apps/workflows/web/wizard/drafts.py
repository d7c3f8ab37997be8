"""The answers so far, what is suggested for them, and the definition that they make."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import yaml

from apps.connections.models import Connection
from apps.core.errors import Refused
from apps.execution.worker import rpc_previews
from apps.permissions.models import Member
from apps.workflows.models import Workflow
from apps.workflows.services import Conflict, apply_workflow

MAX_SOURCES = 50
CURSOR_KINDS = ("timestamptz", "timestamp", "date", "integer", "decimal")
NEW_FILES = "*"  # in the place of a cursor column
# A time of creation is not among these: following it would miss every update.
CHANGE_TIME = re.compile(r"(last|date|time)*(updated?|modified|changed|edited)(at|on|date|time|ts|utc)*")
IDENTIFIER = re.compile(r"(?i)(.*[ _])?(id|key|sku|code)")


@dataclass
class Draft:
    """It lives in the session, so it holds plain values, and no rows or secrets."""

    connection: str = ""
    source_key: str = "table"
    is_web: bool = False
    chosen: list[str] = field(default_factory=list)
    # These three are by the name of a table or file.
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    outlines: dict[str, dict[str, Any]] = field(default_factory=dict)
    suggested: dict[str, str] = field(default_factory=dict)  # the free targets that were last offered
    typed: dict[str, Any] = field(default_factory=dict)  # on the Load page, valid or not

    def read_from(self, connection: str, source_key: str, *, is_web: bool = False) -> None:
        if connection != self.connection:
            self.chosen, self.options, self.outlines = [], {}, {}
        self.connection, self.source_key, self.is_web = connection, source_key, is_web

    def describe_source(self, name: str) -> dict[str, Any]:
        return {self.source_key: name, **self.options.get(name, {})}

    def describe_load_source(self, name: str) -> dict[str, Any]:
        """With the options that the previewed file's values settled, since the next one's may not."""
        settled = self.outlines[name].get("settled", {})
        return {"connection": self.connection, self.source_key: name, **settled, **self.options.get(name, {})}

    def look_at(self, name: str, *, member: Member, connection: Connection) -> dict[str, Any]:
        """Preview a source, and keep its outline if it can be read."""
        self.outlines.pop(name, None)
        found = rpc_previews.preview(member=member, connection=connection, source=self.describe_source(name))
        if not found["problem"]:
            self.outlines[name] = {key: found[key] for key in ("columns", "keys", "refers_to", "settled")}
        return found

    def order(self) -> list[str]:
        """Each table after those that it refers to. A circle of references is cut at its first table."""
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


def make_name(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")[:55] or "data"


def make_unique(name: str, taken: set[str]) -> str:
    """A name that is not among those taken, to which it is added."""
    names = (name, *(f"{name}_{number}" for number in range(2, len(taken) + 2)))
    taken.add(free := next(one for one in names if one not in taken))
    return free


def suggest_target(draft: Draft, name: str) -> str:
    if draft.source_key == "table":
        return name if name.startswith('"') else name.split(".", 1)[-1]
    stem = name.rpartition("/")[2].removesuffix(".gz").rsplit(".", 1)[0]
    return re.sub(r"\W+", "_", stem.lower()).strip("_")[:30] or "data"


def suggest_load(outline: dict[str, Any]) -> dict[str, Any]:
    """Without a key that the source enforces, only a replace is sure to neither lose nor double a row."""
    columns = outline["columns"]
    if not outline["keys"]:
        likely = [one["name"] for one in columns[:1] if IDENTIFIER.fullmatch(one["name"])]
        return {"mode": "replace", "key": likely, "cursor": ""}
    cursors = (
        one["name"]
        for one in columns
        if one["kind"] in CURSOR_KINDS[:3]
        and CHANGE_TIME.fullmatch(re.sub(r"[\W_]", "", one["name"].lower()))
    )
    return {"mode": "merge", "key": outline["keys"][0], "cursor": next(cursors, "")}


def write_definition(draft: Draft, settings: dict[str, Any], loads: dict[str, dict[str, Any]]) -> str:
    """`loads` holds each source's `to` and `cursor`, in the order in which they load."""
    ids: dict[str, str] = {}
    steps: list[dict[str, Any]] = []
    for name, load in loads.items():
        copy = {"from": draft.describe_load_source(name), "to": load["to"]}
        if cursor := load["cursor"]:
            copy["incremental"] = {"files": True} if cursor == NEW_FILES else {"column": cursor}
        if cursor == NEW_FILES and load["to"]["mode"] == "append":
            copy["incremental"]["changed_files"] = "new_rows"
        if percent := settings["max_error_percent"]:
            copy["max_error_percent"] = int(percent) if percent.is_integer() else percent
        if not settings["diagnostics"]:
            copy["diagnostics"] = False
        needs = [ids[parent] for parent in draft.outlines[name]["refers_to"] if parent in ids]
        ids[name] = make_unique(make_name(suggest_target(draft, name)), set(ids.values()))
        steps.append({"id": ids[name], **({"needs": needs} if steps else {}), "copy": copy})
    document = {"name": settings["name"], "type": settings["type"]}
    if schedule := settings["schedule"]:
        document["schedule"] = schedule
    return yaml.safe_dump(
        {**document, "steps": steps}, sort_keys=False, default_flow_style=None, allow_unicode=True, width=200
    )


def create_workflow(*, member: Member, source: str) -> Workflow:
    with suppress(Conflict):
        applied = apply_workflow(member=member, source=source, base_version=0)
        if applied.change == "created":
            return applied.workflow
    raise Refused("There is already a workflow of that name. Go back and rename yours.")
