"""The definition of an undo step."""

from apps.engine.definition.base import LedgerWrite, Text

SYSTEMS = ("postgresql", "sqlite")
RELOAD_INSTEAD = "So this run cannot be undone. To correct its rows, fix the source and load them again."
MAX_RUNS = 100


class UndoSpec(LedgerWrite):
    """Undo what one run copied into one connection, in one transaction."""

    prefix: Text
    """What the names of the workflow's streams start with."""
    run: int
    loads: int = 1
    """How many loads the target must have kept, at least."""
    only_check: bool = False
    """Do it all, then roll back."""
    is_last: bool = False
    """With this connection, the whole run is undone."""
