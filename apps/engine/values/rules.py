"""The casting rule that each kind of target column provides."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from apps.engine.columns import Column

POSTGRESQL = "postgresql"


@dataclass(frozen=True)
class Problem:
    code: str
    reason: str  # never quotes the value


class CastError(Exception):
    """One value cannot be held exactly."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.problem = Problem(code, reason)


@dataclass(frozen=True)
class Rule:
    """The stages of a cast, cheapest first: accept, normalize, convert. Each gets only the values left."""

    # Returns which values are already canonical and fit.
    accept: Callable[[pa.StringArray, Column], pa.BooleanArray]
    # Casts one value in Python, given its source and target columns, or raises CastError.
    convert: Callable[[str, Column, Column], str]
    # Returns the canonical text of other common formats, and null for the rest.
    normalize: Callable[[pa.StringArray, Column], pa.StringArray] | None = None
