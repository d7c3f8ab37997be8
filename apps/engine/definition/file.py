"""The definition of a file step."""

from typing import Literal, Self

from pydantic import model_validator

from apps.engine.definition.arrival import ArrivalOptions
from apps.engine.definition.base import Name, Spec, StepSpec, Text


class Destination(Spec):
    connection: Name | None = None
    """Without it, the connection that the files are in."""
    path: Text
    """The new name, or a folder if it ends with a slash."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_path(cls, data: object) -> object:
        return {"path": data} if isinstance(data, str) else data


class FileSpec(ArrivalOptions, StepSpec):
    """Copy, move, rename or delete files as they are, without reading their rows."""

    operation: Literal["copy", "move", "rename", "delete"]
    connection: Name
    """Where the files are."""
    path: Text
    """A file, or a wildcard such as in/*.csv."""
    to: Destination | None = None
    """Where they go. A bare text is a path in the same connection."""
    overwrite: bool = False
    """Replace a different file that is already there, rather than fail."""
    missing_ok: bool = False
    """Succeed when no file matches."""

    @model_validator(mode="after")
    def _has_its_destination(self) -> Self:
        if self.operation == "delete" and self.to:
            raise ValueError("A delete takes no `to`. To keep the files, use `operation: move`.")
        if self.operation != "delete" and not self.to:
            raise ValueError(f"A {self.operation} needs `to`: a new name, or a folder such as done/.")
        if self.operation == "rename" and len(self.connections) > 1:
            raise ValueError("A rename stays in one connection. Use `operation: move`.")
        return self

    @property
    def destination_connection(self) -> str:
        return (self.to and self.to.connection) or self.connection

    @property
    def connections(self) -> set[str]:
        return {self.connection, self.destination_connection}
