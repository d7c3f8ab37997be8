"""The keys that say what to ask of a Singer tap."""

from apps.engine.definition.base import Names, Spec, Text


class StreamOptions(Spec):
    stream: Text | None = None
    """A stream of a Singer tap."""
    fields: Names = ()
    """The stream's fields to ask for. By default, those that the tap selects."""
    parent_streams: Names = ()
    """Other streams that the tap must read to reach this one. Their records are not loaded."""
