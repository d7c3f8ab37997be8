"""The registry of step kinds: what the portal knows about each kind without loading the code that runs it."""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from apps.engine import catalogue
from apps.engine.definition.base import ReadOnly, StepSpec

PACKAGE = "apps.engine.steps.kinds"
MAX_NAME_LENGTH = 15  # what `Node.kind` can store
# The portal gives these kinds to nodes that run no step of the engine.
RESERVED_NAMES = ("group", "loop", "workflow", "handler", "queue", "probe", "external", "verify", "apply_log")


@dataclass(frozen=True)
class Requirement:
    """What a kind of step needs from its connections. It is checked when a workflow is saved."""

    is_met: Callable[[catalogue.Kind], bool]
    advice: str = ""
    ability: str = ""  # the key under which a connection kind's `reasons` may explain the lack


@dataclass(frozen=True)
class StepKind:
    """A kind of step. docs/extending.md has an example.

    `job.endpoints` holds the connections that the spec's `connections` names. To lock tables, return
    `database.identify(name)` for each from `find_tables`. The keys `run`, `query`, `where` and `compute` hold
    SQL, so their placeholders are not filled in: bind `job.parameters` there.
    """

    name: str  # its key in YAML, and the kind of its nodes. Runs store it, so it must never change.
    spec: type[StepSpec]
    # The module that has `run(spec, job)` and, if the step takes locks, `find_tables(spec, job)`.
    module: str
    icon: str = "terminal"
    requires: Requirement | None = None
    escapes_urls: bool = False  # placeholder values in `url` and `path` are percent-encoded
    system: bool = False  # only Towpath writes such steps, and their placeholders are left as they are

    @property
    def attribute(self) -> str:
        """The attribute of a `Step` that holds the spec. Pydantic has taken some names, such as `copy`."""
        return f"{self.name}_" if hasattr(StepSpec, self.name) else self.name


@cache
def load_step_kinds() -> dict[str, StepKind]:
    """Return, by name, the kinds that the modules of `PACKAGE` list in their `KINDS`."""
    kinds: dict[str, StepKind] = {}
    for module in pkgutil.iter_modules(import_module(PACKAGE).__path__, f"{PACKAGE}."):
        for kind in import_module(module.name).KINDS:
            if not re.fullmatch("[a-z][a-z0-9_]*", kind.name) or len(kind.name) > MAX_NAME_LENGTH:
                rule = f"up to {MAX_NAME_LENGTH} lowercase letters, digits and underscores"
                raise ValueError(f"The step kind `{kind.name}` in {module.name} needs a name of {rule}.")
            if kind.name in (*kinds, *RESERVED_NAMES):
                raise ValueError(f"The name of the step kind `{kind.name}` is taken. Choose another.")
            kinds[kind.name] = kind
    return kinds


def list_read_only_kinds() -> list[str]:
    return [name for name, kind in load_step_kinds().items() if issubclass(kind.spec, ReadOnly)]
