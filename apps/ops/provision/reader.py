"""Reads a provisioning file with its secrets. A wrong entry is reported and left out, so the rest is checked.

No message quotes a value, or a key that may be a piece of one: a slip can put a password anywhere.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from apps.core.errors import Invalid
from apps.engine.definition.base import suggest
from apps.engine.definition.document import (
    STRAY_MARKS,
    DefinitionError,
    Document,
    Location,
    Problem,
    read_document,
)
from apps.engine.definition.parser import explain_error, list_keys
from apps.ops.provision import spec
from apps.ops.provision.defaults import Expander
from apps.ops.provision.inputs import Inputs
from apps.ops.provision.problems import Problems

E = TypeVar("E", bound=spec.Entry)

SHAPE = "A provisioning file has `tenants:`, and under it each tenant's slug with its settings."
SLUG = re.compile(r"[a-z0-9][a-z0-9_-]{0,49}")
NAME = re.compile(r"(?!.*://)[^\x00-\x1f\x7f]{1,150}")  # The services have stricter rules for most.
KEYS = {*spec.TenantSpec.model_fields, *spec.SiteSpec.model_fields}
# What was meant to be filled in. As a password, it would replace the right one and fail at night.
PLACEHOLDER = re.compile(
    r"\$\{[A-Za-z_].*\}|\$\([A-Z_][\w-]*\)|\$[A-Z]+(_[A-Z0-9]+)*|\{\{.*\}\}|.*\$\(TENANT\).*"
)
MEMBER_SHAPE = (
    "Give each member one role, as in `members: {ada: admin}`. An email address goes under `users`."
)


@dataclass
class ProvisioningFile:
    document: Document = field(repr=False)
    site: spec.SiteSpec = field(default_factory=spec.SiteSpec)
    workflows: dict[str, dict[Path, str]] = field(default_factory=dict)  # by slug, where they are applied
    skipped: set[Location] = field(default_factory=set)  # the entries that are wrong

    @property
    def tenants(self) -> dict[str, spec.TenantSpec]:
        return self.site.tenants or {}


def read_file(text: str, inputs: Inputs, problems: Problems) -> ProvisioningFile:
    try:
        reader = _Reader(read_document(text.removeprefix("\ufeff"), "provisioning file"), inputs, problems)
        return reader.read()
    except DefinitionError as error:
        for problem in error.problems:
            # An unquoted password that starts with * is taken for the name of an anchor.
            problems.add(problem.line, re.sub(r"anchor `&[^`]*`", "anchor of this name", problem.message))
        return ProvisioningFile(Document())


class _Reader:
    def __init__(self, document: Document, inputs: Inputs, problems: Problems) -> None:
        self.document, self.inputs, self.problems = document, inputs, problems
        self.file = ProvisioningFile(document)
        self.workflows: dict[str, Any] = {}  # what each path holds, since most tenants name the same

    def read(self) -> ProvisioningFile:
        data = self.document.data
        if not data or not isinstance(data, dict):
            raise DefinitionError(Problem(1, f"{'The file is empty. ' * (not data)}{SHAPE}"))
        for key in "defaults", "tenants":
            if not isinstance(data.get(key), dict | None):
                message = SHAPE if key == "tenants" else "`defaults` holds the same keys as a tenant."
                raise DefinitionError(Problem(self.document.find_line((key,)), message))
        if len(data.get("tenants") or ()) > spec.MAX_TENANTS:
            raise DefinitionError(Problem(1, f"A file may have {spec.MAX_TENANTS:,} tenants at most."))
        self._expand_tenants()
        # Keys that start with x- only hold anchors, as in a Compose file.
        keys = {key: value for key, value in data.items() if not key.startswith("x-")}
        self.file.site = self._read_entry(spec.SiteSpec, keys, ()) or spec.SiteSpec()
        for slug, tenant in self.file.tenants.items():
            if tenant.workflows is not None:
                self._read_workflows(slug, tenant.workflows)
        return self.file

    def _expand_tenants(self) -> None:
        if not (written := self.document.data.get("tenants")):
            return
        self.expander = Expander(self.document)
        expanded = {}
        for slug in written:
            if slug in KEYS and not (isinstance(written[slug], dict) and "name" in written[slug]):
                advice = "Correct its indentation or, if it is a tenant, give it a `name`."
                self._report(("tenants", slug), f"`{slug}` stands where a tenant's slug should. {advice}")
            elif SLUG.fullmatch(slug):
                expanded[slug] = self.expander.expand(slug)
            else:
                self._report(
                    ("tenants", slug), "A tenant's slug has up to 50 lower-case letters, digits, - and _."
                )
        # The same mapping, which the document knows the lines of.
        written.clear()
        written.update({slug: tenant for slug, (tenant, _) in expanded.items()})
        for slug, (_, unfilled) in expanded.items():
            for location, message in unfilled:
                self._report(("tenants", slug, *location), message)

    def _read_entry(self, model: type[E], data: Any, location: Location) -> E | None:
        if not isinstance(data := {} if data is None else data, dict):
            example = "url" if "url" in model.model_fields else "key"
            self._report(location, f"This must hold keys and values, such as `{{{example}: value}}`.")
            return None
        data = self._read_secrets(model, data, location)
        for key, member in _list_collections(model).items():
            if isinstance(data.get(key), dict):
                data[key] = self._read_collection(member, data[key], (*location, key))
        is_container = model in (spec.SiteSpec, spec.TenantSpec)
        try:
            entry = model.model_validate(data)
        except ValidationError as error:
            for details in error.errors(include_url=False):
                place, message = explain_error(details, model)
                if details["type"] == "extra_forbidden":
                    message = _explain_unknown_key(model, place, has_value=details["input"] is not None)
                elif place[0] == "members":
                    message = MEMBER_SHAPE
                self._report((*location, *place), message)
            if not is_container:
                return None
            wrong = {details["loc"][0] for details in error.errors(include_url=False)}
            entry = model.model_validate({key: value for key, value in data.items() if key not in wrong})
        return entry if is_container or location not in self.file.skipped else None

    def _read_collection(self, model: Any, data: dict[str, Any], location: Location) -> dict[str, Any]:
        entries = {}
        for name, value in data.items():
            place = (*location, name)
            if not NAME.fullmatch(name) or name != name.strip():
                self._report(place, "This cannot be a name. Write `name: {key: value}`.")
            elif model is not str:
                if entry := self._read_entry(model, value, place):
                    entries[name] = entry
            elif isinstance(value, dict | list | bool | None):
                self._report(place, MEMBER_SHAPE)
            elif place not in self.file.skipped:
                entries[name] = value
        return entries

    def _read_secrets(self, model: type[spec.Entry], data: dict[str, Any], location: Location) -> Any:
        """Return the keys, with each KEY_env and KEY_file replaced by KEY and its value."""
        data = dict(data)
        for name in model.secret_keys:
            keys = [key for key in (name, f"{name}_env", f"{name}_file") if key in data]
            given = {key: value for key in keys if (value := data.pop(key)) is not None}
            if len(given) > 1:
                self._report((*location, keys[-1]), f"Give only one of `{'`, `'.join(given)}`.")
            elif keys == [name] and not given:  # as YAML reads a password that starts with #, ! or &
                self._report((*location, name), f"`{name}` is empty. Put quotes around its value.")
            for key, value in given.items():
                try:
                    if (*location, key) not in self.file.skipped:
                        data[name] = self._read_secret(name, key, value)
                except Invalid as error:
                    self._report((*location, key), str(error))
        return data

    def _read_secret(self, name: str, key: str, value: Any) -> str:
        if isinstance(value, dict | list | bool):
            raise Invalid(f"`{key}` must be text. Put quotes around it.")
        text = str(value)
        if key == f"{name}_env":
            if not re.fullmatch(r"[A-Za-z_][\w-]{0,199}", text, re.ASCII):
                raise Invalid(f"`{key}` takes the name of a variable, such as SHOP_PASSWORD, with no $.")
            text = self.inputs.read_variable(text).rstrip("\r\n")
        elif key == f"{name}_file":
            if not text.isprintable() or not 0 < len(text) <= 500:
                raise Invalid(f"`{key}` takes the path of a file. The text itself goes in `{name}`.")
            text = self.inputs.read_file(text).rstrip("\r\n")
        elif name != "url" and PLACEHOLDER.fullmatch(text):
            raise Invalid(f"A variable in `{key}` is not filled in. Use `{name}_env` or `{name}_file`.")
        if re.search(r"[\x00\ud800-\udfff]", text):
            raise Invalid(f"The value for `{key}` is not UTF-8 text.")
        if name.endswith("password") and "\n" in text:
            raise Invalid(f"The value for `{key}` has several lines. Give only the password.")
        return text

    def _read_workflows(self, slug: str, paths: tuple[str, ...]) -> None:
        texts: dict[Path, str] = {}
        for index, path in enumerate(paths):
            try:
                if path not in self.workflows:
                    self.workflows[path] = self.inputs.read_workflows(path)
            except Invalid as error:
                self._report(("tenants", slug, "workflows", index), str(error))
                continue
            if self.workflows[path] is None:
                return
            texts |= self.workflows[path]
        self.file.workflows[slug] = texts

    def _report(self, location: Location, message: str) -> None:
        slug = str(location[1]) if location[0] == "tenants" and len(location) > 2 else ""
        self.problems.add(self.document.find_line(location), message, slug)
        self.file.skipped.update(location[:length] for length in range(1, len(location) + 1))


def _list_collections(model: type[spec.Entry]) -> dict[str, Any]:
    """Return a model's mappings of named entries, with the model of those entries."""
    if model is spec.SiteSpec:
        described = {"workflow_types": spec.DescribedSpec, "agents": spec.AgentSpec}
        return {"tenants": spec.TenantSpec, "users": spec.UserSpec, "channels": spec.ChannelSpec, **described}
    if model is spec.TenantSpec:
        connection = spec.make_connection_spec()
        return {
            "roles": spec.RoleSpec,
            "members": str,
            "connections": connection,
            "channels": spec.ChannelSpec,
        }
    return {}


def _explain_unknown_key(model: type[spec.Entry], place: Location, *, has_value: bool) -> str:
    key, known = str(place[-1]), list_keys(model, place[:-1])
    if "\u00a0" in key:
        return STRAY_MARKS["\u00a0"]
    if len(place) == 1:
        known += [f"{name}_{source}" for name in model.secret_keys for source in ("env", "file")]
    if has_value and re.fullmatch(r"[A-Za-z_ -]{1,40}", key):
        return f"`{key}` is not a key that can stand here. {suggest(key, known)}"
    return (
        "This line has a key that cannot stand here. Put a space after each colon, and quotes around a value "
        f"that holds a comma. {suggest(key[:40], known)}"
    )
