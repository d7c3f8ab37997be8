"""The filter controls and column headings that a grid renders."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django.http import QueryDict

# For each filter with two ends: the type of its inputs, and the words for its ends.
ENDS = {
    "range": ("number", "At least", "At most"),
    "duration": ("number", "At least, in seconds", "At most, in seconds"),
    "dates": ("date", "From", "To"),
    "times": ("time", "From", "Before"),
}


@dataclass(frozen=True)
class Control:
    """One filter with the values from the URL, whether or not they are valid."""

    name: str
    filter: Any
    prefix: str
    state: QueryDict

    @property
    def key(self) -> str:
        return self.prefix + self.name

    @property
    def names(self) -> list[str]:
        return [f"{self.name}_from", f"{self.name}_to"] if self.filter.kind in ENDS else [self.name]

    @property
    def value(self) -> str:
        return str(self.state.get(self.key, ""))

    @property
    def ends(self) -> list[dict[str, Any]]:
        if self.filter.kind not in ENDS:
            return []
        input_type, *labels = ENDS[self.filter.kind]
        keys = [self.prefix + name for name in self.names]
        return [
            {"key": key, "type": input_type, "label": label, "value": self.state.get(key, "")}
            for key, label in zip(keys, labels, strict=True)
        ]

    @property
    def chosen(self) -> list[tuple[str, str]]:
        values = dict.fromkeys(self.state.getlist(self.key))
        return [(value, self.filter.get_label(value)) for value in values if value]

    @property
    def summary(self) -> str:
        """Describe the filter's value, or return an empty string if it is not set."""
        kind = self.filter.kind
        if kind == "values":
            return ", ".join(label for _, label in self.chosen)
        if kind == "switch":
            return "yes" if self.filter.field.has_changed(None, self.value) else ""
        words = ("from", "before" if kind == "times" else "to")
        unit = " s" if kind == "duration" else ""
        ends = zip(words, self.ends, strict=False)
        return " ".join(f"{word} {end['value']}{unit}" for word, end in ends if end["value"]) or self.value


@dataclass(frozen=True)
class Heading:
    name: str
    label: str
    classes: str
    control: Control | None
    direction: str = ""  # a value of aria-sort
    rank: int | None = None  # only where several columns sort
    sort_url: str = ""
    added_sort_url: str = ""


def toggle_sort(keys: Sequence[str], name: str, *, descending_first: bool) -> tuple[str, list[str]]:
    """Return the sort after a click on a column, and after a Shift-click. A third Shift-click removes it."""
    first, second = (f"-{name}", name) if descending_first else (name, f"-{name}")
    if first in keys:
        return second, [second if key == first else key for key in keys]
    return first, [key for key in keys if key != second] if second in keys else [*keys, first]
