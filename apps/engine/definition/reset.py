"""The definitions of the system steps that reset or set watermarks."""

from pydantic import ConfigDict, Field

from apps.engine.definition.base import LedgerWrite, StepSpec, Text
from apps.engine.definition.copy import CopySpec


class ResetSpec(LedgerWrite):
    """Forget watermarks, and perhaps empty tables, in one transaction."""

    prefix: Text
    """Every stream whose name starts with this is forgotten."""
    truncate: tuple[str, ...] = ()
    """The tables to empty, in order."""
    scopes: dict[str, tuple[dict[str, str], ...]] = {}
    """For a table that copies load with a `scope`, the scopes to empty. Its other rows stay."""
    epoch: int = 0
    """The epoch of the last keep choice that the reset cancels. Its watermark may be in another ledger."""
    table: str = ""
    """If given, only the streams that load this table are forgotten."""
    kept: dict[str, int] = {}
    """With `table`, the epochs of the keep choices that the reset cancels, by stream as in `Mark.stream`."""


class WatermarkSpec(StepSpec):
    """Set a copy's watermark by hand. The rows after the value load next."""

    model_config = ConfigDict(serialize_by_alias=True, populate_by_name=True)

    copy_: CopySpec = Field(alias="copy")
    stream: Text
    """As in `Mark.stream`."""
    value: Text
    time_zone: str = ""
    """As in `Window`."""

    @property
    def connections(self) -> set[str]:
        return self.copy_.connections

    @property
    def target_connection(self) -> str | None:
        return self.copy_.target_connection
