"""The definitions of task and command steps, which name what the site installed."""

from pydantic import Field, JsonValue

from apps.engine.definition.base import Name, Names, StepSpec

# The task with which an import marks what it could not convert. No site can install it.
MARKER_TASK = "needs-a-person"


class ProgramSpec(StepSpec):
    name: Name
    """The name under which the site installed it."""
    arguments: dict[str, JsonValue] = Field({}, max_length=100)
    """Values by name. The site decides which there are."""
    connection: Name | None = None
    """The connection whose credentials it is given."""
    writes: Names = ()
    """The tables or files in that connection that it changes. They are locked while it runs."""


class TaskSpec(ProgramSpec):
    """Call a Python function that the site installed."""


class CommandSpec(ProgramSpec):
    """Run a program that the site registered."""
