"""The JSON Schema of a definition, for editors. It takes every shorthand that the parser takes."""

from functools import cache
from typing import Any

from apps.engine.definition.workflow import Definition

Schema = dict[str, Any]
TEXT: Schema = {"type": ["string", "number"]}
# What may stand in the place of a whole part.
SHORT_PARTS: dict[str, Schema] = {
    "CallSpec": {"type": "string"},
    "Destination": {"type": "string"},
    "ListenerSpec": {"const": True},
    "LoopSpec": {"type": ["array", "string"]},
    "Parameter": {"type": ["string", "number", "boolean", "null"]},
}
ONE_FOR_A_LIST = {"needs", "key", "columns", "exclude", "writes", "expect", "tables", "except", "cursor"}
ONE_FOR_A_LIST |= {"flatten", "fields", "parent_streams"}
# The parser reads "5" as a number and `yes` as true, and a file for many tenants may hold a variable there.
NUMBER_AS_TEXT = r"^\s*[-+]?[0-9._]+([eE][-+]?[0-9]+)?\s*$"
SWITCH_AS_TEXT = (
    "^([YyNnTtFf01]|[Yy][Ee][Ss]|[Nn][Oo]|[Oo][Nn]|[Oo][Ff]{2}|[Tt][Rr][Uu][Ee]|[Ff][Aa][Ll][Ss][Ee])$"
)
HAS_VARIABLE: Schema = {"type": "string", "pattern": r"\$\(\w+\)"}


@cache
def make_schema() -> Schema:
    schema = Definition.model_json_schema()
    parts = schema.pop("$defs")
    for name, part in (("", schema), *parts.items()):
        for key, field in part.get("properties", {}).items():
            part["properties"][key] = _widen_field(key, field, is_required=key in part.get("required", ()))
        if name in SHORT_PARTS:
            parts[name] = {"anyOf": [part, SHORT_PARTS[name]]}
    draft = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": draft, **schema, "title": "Towpath workflow", "$defs": parts}


def _widen_field(key: str, field: Schema, *, is_required: bool) -> Schema:
    about = {word: field.pop(word) for word in ("title", "description", "default") if word in field}
    forms = field.get("anyOf", [field])
    if key in ONE_FOR_A_LIST:
        forms = [*forms, *(form["items"] for form in forms if "items" in form)]
    if key in ("column_names", "null_values"):
        forms = [*forms, {"type": "string", "pattern": r"^\{\{[^{}]+\}\}$"}]
    if key == "if":
        forms = [*forms, {"type": ["boolean", "array"]}]
    if key == "method":
        any_case = ("".join(f"[{c}{c.lower()}]" for c in word) for word in forms[0]["enum"])
        forms = [*forms, {"type": "string", "pattern": f"^({'|'.join(any_case)})$"}]
    if not is_required and {"type": "null"} not in forms:
        forms = [*forms, {"type": "null"}]
    return about | _widen({"anyOf": forms})


def _widen(form: Schema) -> Schema:
    form = dict(form)
    for key in ("items", "additionalProperties"):
        if isinstance(form.get(key), dict):
            form[key] = _widen(form[key])
    if "patternProperties" in form:
        form["patternProperties"] = {key: _widen(one) for key, one in form["patternProperties"].items()}
    if "anyOf" in form:
        form["anyOf"] = [_widen(one) for one in form["anyOf"]]
    match form.get("type"):
        case "string":
            form |= TEXT
            return {"anyOf": [form, HAS_VARIABLE]} if form.keys() & {"enum", "pattern"} else form
        case "integer" | "number":
            return {"anyOf": [form, {"type": "string", "pattern": NUMBER_AS_TEXT}, HAS_VARIABLE]}
        case "boolean":
            as_text = {"type": "string", "pattern": SWITCH_AS_TEXT}
            return {"anyOf": [form, {"enum": [0, 1]}, as_text, HAS_VARIABLE]}
    return form
