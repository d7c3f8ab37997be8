"""What a step is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID, uuid4

from apps.engine.columns import Reject
from apps.engine.endpoints import Endpoint
from apps.engine.monitor import Monitor


@dataclass(frozen=True)
class Job:
    """One attempt at one step."""

    endpoints: Mapping[str, Endpoint]  # by connection name
    claim: UUID = field(default_factory=uuid4)
    monitor: Monitor = field(default_factory=Monitor)
    # Names the tenant, workflow, step and loop item. With the target table, it names the ledger's stream.
    stream: str = ""
    run_id: int = 0
    # Plain values that SQL may name as :bound parameters.
    parameters: Mapping[str, Any] = field(default_factory=dict)
    keep_rejects: Callable[[Sequence[Reject]], None] = lambda rejects: None


@dataclass(frozen=True)
class Result:
    """What a step leaves behind, beside the counts and warnings on its monitor. All of it fits in JSON."""

    outputs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    """Something that a step writes, and so must lock."""

    key: str  # the same for every connection and spelling that leads to the same table
    label: str  # how the step's author knows it, such as warehouse: public.orders
