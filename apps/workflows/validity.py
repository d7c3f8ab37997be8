"""Access to a saved definition that may no longer be valid, as when the site has lost a plug-in."""

from typing import TYPE_CHECKING, Protocol

from apps.core.errors import Refused

if TYPE_CHECKING:
    from apps.engine.definition.workflow import Definition


class HasDefinition(Protocol):
    @property
    def definition(self) -> "Definition": ...


def get_valid_definition(owner: HasDefinition | None) -> "Definition | None":
    """Return the definition of a version, workflow, run or node, or None if it is missing or invalid."""
    try:
        return owner.definition if owner else None
    except Refused:
        return None
