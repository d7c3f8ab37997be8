"""Turns a source's rows into the rows to load: chosen, renamed, cast, computed, filtered and stamped."""

from apps.engine.connectors.reader import Reader
from apps.engine.definition.columns import ShapeOptions
from apps.engine.job import Job
from apps.engine.transform.layout import find_duplicate
from apps.engine.transform.reader import WITHHELD, Shaped

__all__ = ["WITHHELD", "Shaped", "find_duplicate", "shape"]


def shape(reader: Reader, spec: ShapeOptions, job: Job, *, cursor: str | None = None) -> Shaped:
    """`cursor` is a source column whose type must be known even if it is not loaded."""
    return Shaped(reader, spec, job, cursor)
