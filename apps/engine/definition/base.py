"""What all parts of a definition share."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, StringConstraints

# The name of a workflow, step or connection. It appears in URLs, file names and execution paths.
NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$"
Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN, max_length=100)]
Text = Annotated[str, StringConstraints(min_length=1)]


class Spec(BaseModel):
    """A part of a definition. An unknown key is an error, since a typo would silently change the load."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )
