"""The definition of a check step."""

from typing import Literal

from apps.engine.definition.base import Name, ReadOnly, Text


class CheckSpec(ReadOnly):
    """Run a query that must return no rows."""

    connection: Name
    """The database to ask."""
    query: Text
    """One SELECT that finds what is wrong. `:name` stands for the value of a parameter."""
    severity: Literal["fail", "warn"] = "fail"
    """Whether rows fail the step, or only end it as Warning."""
    message: str = ""
    """What such rows mean, for whoever reads the failure."""
