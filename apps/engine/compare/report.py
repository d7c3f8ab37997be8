"""What verify found in one table."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Report:
    table: str
    source: str
    rows: int = 0
    missing: int = 0
    extra: int = 0
    different: int = 0
    rejected: int = 0
    changed_since: int = 0
    kept: int = 0
    columns: dict[str, int] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def to_output(self) -> dict[str, Any]:
        is_equal = not (self.missing or self.extra or self.different or self.rejected or self.changed_since)
        return asdict(self) | {"is_equal": is_equal}
