"""What each kind of target column provides so that values can be cast to it."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from apps.engine.columns import Column

POSTGRESQL = "postgresql"


@dataclass(frozen=True)
class Problem:
    code: str
    reason: str  # never quotes the value


class Misfit(Exception):
    """One value cannot be held exactly."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.problem = Problem(code, reason)


@dataclass(frozen=True)
class Rule:
    """Three ways to settle a value, from the cheapest. Each sees only what those before it left."""

    # Which values are canonical and fit as they stand.
    accept: Callable[[pa.StringArray, Column], pa.BooleanArray]
    # The last word on one value, given its source and target. It raises Misfit.
    convert: Callable[[str, Column, Column], str]
    # The canonical text of other common spellings, and null for the rest.
    tidy: Callable[[pa.StringArray, Column], pa.StringArray] | None = None
