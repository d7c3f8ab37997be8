"""The wizard's forms for replicating a database, and the `replicate` steps that they generate."""

import json
import re
from pathlib import Path
from typing import Any

from django import forms
from pydantic import ValidationError

from apps.connections.models import Connection
from apps.core.errors import Invalid
from apps.engine.definition.log import LogSettings
from apps.engine.definition.replicate import LOG_SYSTEMS, TARGET_SYSTEMS
from apps.engine.definition.table_patterns import MAX_TABLES, PatternIndex, parse_pattern
from apps.engine.free_names import fold_target
from apps.execution.worker import rpc_previews
from apps.permissions.models import Member
from apps.workflows.web.wizard import drafts, targets
from apps.workflows.web.wizard.forms import SCHEDULES, SITE_DATABASE, WorkflowForm

MAX_SCHEMAS = 50
MAX_NAMED_OVERWRITES = 20
DELETES = [
    ("remove", "Remove them from the copy"),
    ("mark", "Mark them in _deleted_at"),
    ("keep", "Keep them"),
]
CHANGES = [("compare", "Compare both sides"), ("log", "Follow the log")]
LOG_NAMES = ("publication", "slot")

Catalog = dict[str, list[str]]  # table names by schema


def can_replicate(connection: Connection) -> bool:
    return drafts.find_source_key(connection) == "table"


def quote_name(name: str) -> str:
    """Quote a schema's or a table's name if it would otherwise be read as a wildcard, or as two names."""
    return '"{}"'.format(name.replace('"', '""')) if re.search(r'[".*?`]|^\s|\s$', name) else name


def format_pattern(catalog: Catalog, schema: str, name: str) -> str:
    """Return the entry of `except` that matches only this table."""
    return f"{quote_name(schema)}.{quote_name(name)}" if len(catalog) > 1 else quote_name(name)


def suggest_schemas(found: dict[str, Any]) -> list[str]:
    """Return the connection's own schema if it has tables, and otherwise the first that has."""
    return [found["own"]] if found["own"] in found["tables"] else list(found["tables"])[:1]


def list_exceptions(schema: str, patterns: list[str]) -> list[str]:
    """Return the patterns that apply to a schema. One that names no schema applies to all."""
    return [one for one in patterns if not (named := parse_pattern(one).schema) or named.matches(schema)]


def select_tables(catalog: Catalog, schema: str, patterns: list[str]) -> list[str]:
    """Return the tables of a schema that none of the patterns leaves out."""
    left_out = PatternIndex(patterns)
    return [name for name in catalog[schema] if not left_out.find(schema, name)]


def check_selection(catalog: Catalog, schemas: list[str], patterns: list[str]) -> None:
    """Raise Invalid unless the schemas exist, and the patterns are well formed and leave some table."""
    if not catalog:
        raise Invalid("This connection has no table that it may read.")
    if not 0 < len(schemas) <= MAX_SCHEMAS:
        raise Invalid(f"Choose at least one schema, and at most {MAX_SCHEMAS}.")
    if missing := [one for one in schemas if one not in catalog]:
        raise Invalid(f"There is no schema {missing[0]} with tables that the connection may read.")
    if len(patterns) > MAX_TABLES:
        raise Invalid(f"Leave out at most {MAX_TABLES:,} names. A wildcard such as *_tmp stands for many.")
    try:
        empty = [one for one in schemas if not select_tables(catalog, one, patterns)]
    except ValueError as error:
        raise Invalid(str(error)) from None
    if empty and len(schemas) > 1:
        raise Invalid(f"Every table of {empty[0]} is left out. Keep at least one, or leave out the schema.")
    if empty:
        raise Invalid("Every table is left out. Keep at least one.")


class ReplicateForm(WorkflowForm):
    """Where a database is replicated to, and when."""

    schema = forms.CharField(
        required=False,
        max_length=63,
        help_text="It is created if it is missing. Empty for the connection's own.",
    )
    # A form's own `prefix` has another meaning.
    table_prefix = forms.CharField(
        label="Prefix", required=False, max_length=30, help_text="Put before each table's name."
    )
    deletes = forms.ChoiceField(label="Rows deleted at the source", choices=DELETES)
    changes = forms.ChoiceField(
        label="To find changes",
        choices=CHANGES,
        help_text="Following the log stays seconds behind, and needs replication rights.",
    )
    publication = forms.CharField(
        required=False, help_text="Only if the database's owner has made one for this."
    )
    slot = forms.CharField(
        label="Replication slot", required=False, help_text="Likewise. Otherwise Towpath makes its own."
    )

    def __init__(self, member: Member, draft: drafts.Draft, *, may_overwrite: bool) -> None:
        """With `may_overwrite`, the definition lets the first run change tables that the target has."""
        super().__init__(member, draft, suggested={"deletes": "remove", "changes": "compare"})
        scheme = self.usable[draft.connection].scheme
        self.has_log, self.has_slots = scheme in LOG_SYSTEMS, scheme == "postgresql"
        if self.has_log:
            self.fields["schedule"].choices = [(key, one[0]) for key, one in SCHEDULES.items()]  # type: ignore[attr-defined]
        # What was typed for another source has no field on the page to take it back.
        for name in [*([] if self.has_log else ["changes"]), *([] if self.has_slots else LOG_NAMES)]:
            del self.fields[name]
        self.data = {"schema": self._suggest_schema(self["connection"].value()) or "", **self.data}
        self.may_overwrite = may_overwrite

    @property
    def suggested_schemas(self) -> str:
        """Each target's suggested schema as JSON, for the page's script."""
        return json.dumps({name: self._suggest_schema(name) for name in self.other_targets})

    def explain_unusable(self, connection: Connection) -> str:
        if connection.name == self.draft.connection:
            return "It is the source."
        if connection.scheme not in TARGET_SYSTEMS:
            return "Only PostgreSQL, MySQL, SQLite and DuckDB can hold a replica."
        return self._explain_apart(connection)

    def clean(self) -> None:
        super().clean()
        if self.cleaned_data.get("schema") and self._suggest_schema(self["connection"].value()) is None:
            self.add_error("schema", "A SQLite database has no schemas. Leave this empty, and use a prefix.")
        elif self._is_file_name(self["connection"].value(), self.cleaned_data.get("schema", "")):
            self.add_error(
                "schema", "DuckDB cannot use a schema that is named like its file. Choose another."
            )
        self.follows_log = self.cleaned_data.get("changes") == "log"
        names = {name: self.cleaned_data.get(name) for name in LOG_NAMES if self.follows_log}
        self.log_names = _omit_empty(names)
        for name, value in self.log_names.items():
            try:
                LogSettings.model_validate({name: value})
            except ValidationError as error:
                self.add_error(name, error.errors()[0]["msg"].removeprefix("Value error, "))
        if "slot" in self.log_names and len(self.draft.schemas) > 1:
            self.add_error(
                "slot", "Each schema needs a slot of its own. Leave this empty, or choose one schema."
            )

    def review(self) -> dict[str, Any]:
        member, draft, into = self.member, self.draft, self.targets[self.cleaned_data["connection"]]
        origin = self.usable[draft.connection]
        source = rpc_previews.list_schemas(
            member=member, connection=origin, wanted=draft.schemas, agent=into.agent
        )
        check_selection(source["tables"], draft.schemas, draft.exceptions)
        places = {one: self._place_copies(one) for one in draft.schemas}
        there = rpc_previews.list_schemas(
            member=member,
            connection=into,
            wanted=[one for one, _ in places.values()],
            agent=self.source_agent,
        )

        def fold(schema: str, name: str) -> str:
            return fold_target(name if schema in ("", there["own"]) else f"{schema}.{name}")

        present = {fold(schema, name) for schema, names in there["tables"].items() for name in names}
        copies: dict[str, str] = {}  # the folded names, by those that are shown
        steps, ids = list[dict[str, Any]](), set[str]()
        chosen = {one: select_tables(source["tables"], one, draft.exceptions) for one in places}
        for source_schema, (schema, prefix) in places.items():
            tables = chosen[source_schema]
            copies |= {
                f"{schema}.{prefix}{one}" if schema else prefix + one: fold(schema, prefix + one)
                for one in tables
            }
            step = self._write_step(source_schema, is_only_schema=list(source["tables"]) == [source["own"]])
            if self.may_overwrite:
                step |= _allow_overwrite([one for one in tables if fold(schema, prefix + one) in present])
            step_id = drafts.make_unique(
                drafts.make_name(source_schema if len(places) > 1 else origin.name), ids
            )
            # No step waits for another, so a failure in one schema stops no other.
            steps.append({"id": step_id, **({"needs": []} if steps else {}), "replicate": step})
        writers, settings, log = targets.find_writers(member, into), self.read_settings(), None
        if self.follows_log:
            names = dict.fromkeys(LOG_NAMES, "") | self.log_names
            log = rpc_previews.check_log(member=member, connection=origin, tables=chosen, **names)
            if not log["can_follow"] and settings["schedule"]:  # Every run would fail.
                settings["schedule"] = self.cleaned_data["schedule"]
        return {
            "definition": drafts.write_document(settings, steps),
            "log": log,
            "new": [name for name, folded in copies.items() if folded not in present],
            "existing": [name for name, folded in copies.items() if folded in present],
            "taken": [
                {"target": name, "mode": "replicate", "writers": writers.get(folded, [])}
                for name, folded in copies.items()
                if folded in present or folded in writers
            ],
            "replaced": [],
            "repeated": [],
            "unreadable": [],
        }

    def _suggest_schema(self, target: str) -> str | None:
        """Return the schema to suggest for a target connection, or None if it has no schemas."""
        scheme = self.targets[target].scheme if target in self.targets else ""
        if scheme == "sqlite" or target == SITE_DATABASE:
            return None
        name = drafts.make_name(self.draft.connection)
        # On MySQL a schema is a database, which few users may create.
        return "" if scheme == "mysql" or self._is_file_name(target, name) else name

    def _is_file_name(self, target: str, schema: str) -> bool:
        """Return whether the schema is named like a DuckDB target's file, which DuckDB finds ambiguous."""
        into = self.targets.get(target)
        return bool(into and into.scheme == "duckdb" and Path(into.path).stem.lower() == schema.lower())

    def _place_copies(self, source_schema: str) -> tuple[str, str]:
        """Return the schema and prefix of a source schema's copies.

        Each of several schemas gets a place of its own, since they may have tables of the same name.
        """
        schema, prefix = self.cleaned_data["schema"], self.cleaned_data["table_prefix"]
        if len(self.draft.schemas) == 1:
            return schema, prefix
        return (f"{schema}_{source_schema}", prefix) if schema else ("", f"{prefix}{source_schema}_")

    def _write_step(self, source_schema: str, *, is_only_schema: bool) -> dict[str, Any]:
        """Return what goes under `replicate` for one schema of the source."""
        source = {
            "connection": self.draft.connection,
            "tables": [] if is_only_schema else [f"{quote_name(source_schema)}.*"],
            "except": list_exceptions(source_schema, self.draft.exceptions),
        }
        schema, prefix = self._place_copies(source_schema)
        target = {"connection": self.cleaned_data["connection"], "schema": schema, "prefix": prefix}
        step: dict[str, Any] = {"from": _omit_empty(source), "to": _omit_empty(target)}
        if (deletes := self.cleaned_data["deletes"]) != "remove":
            step["deletes"] = deletes
        if self.follows_log:
            step |= _omit_empty({"changes": "log", "log": dict(self.log_names)})
        return step


def _allow_overwrite(tables: list[str]) -> dict[str, Any]:
    """Return the keys that let a step overwrite these tables' copies. Naming a few protects all others."""
    if len(tables) > MAX_NAMED_OVERWRITES:
        return {"allow_overwrite": True}
    return _omit_empty({"tables": {quote_name(name): {"allow_overwrite": True} for name in tables}})


def _omit_empty(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}
