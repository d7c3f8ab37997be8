"""Gives each tenant the file's `defaults`, and fills in its `$(variables)`."""

import re
from typing import Any

from apps.engine.definition.document import (
    MAX_EXPANDED_CHARACTERS,
    MAX_VALUES,
    DefinitionError,
    Document,
    Location,
    Problem,
)
from apps.engine.definition.variables import VARIABLE, read_values
from apps.ops.provision.spec import make_connection_spec

SOURCE_SUFFIX = re.compile(r"_(env|file)\Z")
# In these, a tenant's null takes away the entry that the defaults give.
COLLECTIONS = ("roles", "members", "connections", "channels")


class Expander:
    """Builds each tenant's own copy of its keys, and records their lines in the document."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.secret_keys = make_connection_spec().secret_keys
        self.values = self.characters = 0
        self.built: list[Any] = []  # kept alive, since the document knows them by their `id`
        self.variables: dict[str, str] = {}
        self.unfilled: list[tuple[Location, str]] = []

    def expand(self, slug: str) -> tuple[Any, list[tuple[Location, str]]]:
        """Return a tenant's keys, and where in them a variable could not be filled in, with the reason."""
        document, place = self.document, ("tenants", slug)
        own, defaults = document.data["tenants"][slug], document.data.get("defaults") or {}
        if not isinstance(own := {} if own is None else own, dict):
            return own, []
        self.unfilled = []
        self.variables = built_in = {"tenant": slug, "TENANT": slug.upper().replace("-", "_")}
        given: dict[str, str] = {}
        for holder, at in (defaults, ("defaults",)), (own, place):
            if isinstance(holder.get("variables"), dict):
                given |= read_values(document, holder["variables"], (*at, "variables"))
        self.variables = built_in | {
            name: self._fill(text, ("variables", name)) for name, text in given.items()
        }
        layers = [(defaults, document.find_line(("defaults",))), (own, document.find_line(place))]
        tenant = self._merge(layers, ())
        if isinstance(tenant.get("variables"), dict | None):
            tenant["variables"] = self.variables
        return tenant, self.unfilled

    def _merge(self, layers: list[tuple[dict[str, Any], int]], location: Location) -> dict[str, Any]:
        """Merge mappings key by key. The last layer wins, and a list is taken whole."""
        is_collection = len(location) == 1 and location[0] in COLLECTIONS
        is_connection_or_channel = len(location) == 2 and location[0] in ("connections", "channels")
        stacks: dict[str, list[tuple[Any, int]]] = {}
        for mapping, outer_line in layers:
            if is_connection_or_channel:  # `password_file` takes the place of the defaults' `password_env`.
                replaced = {SOURCE_SUFFIX.sub("", key) for key in mapping}
                stacks = {
                    key: one for key, one in stacks.items() if SOURCE_SUFFIX.sub("", key) not in replaced
                }
            inherited, seen = set(stacks), set()
            for written, value in mapping.items():
                if (key := self._fill(written, (*location, written))) in seen:
                    self.unfilled.append(
                        ((*location, key), "Another key comes to the same name as this one.")
                    )
                seen.add(key)
                below = stacks.get(key, [])
                if value is None and is_collection and key in inherited:
                    stacks.pop(key, None)
                    continue
                is_merged = isinstance(value, dict) and below and isinstance(below[-1][0], dict)
                stacks[key] = [
                    *(below if is_merged else ()),
                    (value, self.document.get_line(mapping, written, outer_line)),
                ]
        self.built.append(merged := dict[str, Any]())
        for key, stack in stacks.items():
            self.document.set_line(merged, key, stack[-1][1])
            is_secret = is_connection_or_channel and key != "url" and key in self.secret_keys
            is_verbatim = is_secret or (*location, key) == ("variables",)
            merged[key] = stack[-1][0] if is_verbatim else self._copy(stack, (*location, key))
        return merged

    def _copy(self, stack: list[tuple[Any, int]], location: Location) -> Any:
        value, line = stack[-1]
        self._count(values=1)
        if isinstance(value, dict):
            return self._merge(stack, location)
        if not isinstance(value, list):
            return self._fill(value, location) if isinstance(value, str) else value
        self.built.append(items := list[Any]())
        for index, item in enumerate(value):
            self.document.set_line(items, index, item_line := self.document.get_line(value, index, line))
            items.append(self._copy([(item, item_line)], (*location, index)))
        return items

    def _fill(self, text: str, location: Location) -> str:
        def replace(found: re.Match[str]) -> str:
            if found[1]:
                return found[0][1:]
            if found[2] not in self.variables:
                # In a URL, what looks like a variable may be a piece of the password.
                subject = "A variable in this URL" if location[-1] == "url" else f"The variable `{found[2]}`"
                self.unfilled.append((location, f"{subject} has no value. Set it under `variables`."))
                return found[0]
            self._count(characters=len(self.variables[found[2]]))
            return self.variables[found[2]]

        if "$" not in text:
            return text
        self._count(characters=len(text))
        for name in set(re.findall(r"\$\{(\w+)\}", text)):
            if name in self.variables:
                self.unfilled.append((location, f"Write the variable as $({name}), with round brackets."))
            elif location[-1] == "url":  # It would be stored as the password, and fail at night.
                advice = "Use `password_env` or `url_env` for a secret from the environment."
                self.unfilled.append((location, f"${{...}} is not filled in. {advice}"))
        return VARIABLE.sub(replace, text)

    def _count(self, *, values: int = 0, characters: int = 0) -> None:
        self.values += values
        self.characters += characters
        if self.values > MAX_VALUES or self.characters > MAX_EXPANDED_CHARACTERS:
            message = (
                f"With defaults and variables filled in, a file may have {MAX_VALUES:,} values "
                f"and {MAX_EXPANDED_CHARACTERS:,} characters at most. Split it."
            )
            raise DefinitionError(Problem(self.document.find_line(("defaults",)), message))
