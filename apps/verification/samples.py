"""Format a verification's sample rows as text."""

import json
import re
from typing import Any


def format_value(value: str | None) -> str:
    """Quote all but a plain word or number, so that NULL, empty text and spaces can be told apart."""
    if value is None:
        return "NULL"
    is_plain = re.fullmatch(r"[\w.:@+-]+", value) and value != "NULL"
    return value if is_plain else json.dumps(value, ensure_ascii=False)


def format_key(sample: dict[str, Any]) -> str:
    """Return the row's key or, in a table that has none, the whole row."""
    # Such a row is on one side only, and the other side's values are None.
    row = {name: target if source is None else source for name, (source, target) in sample["columns"].items()}
    key = sample["key"] or row
    return ", ".join(f"{name} = {format_value(value)}" for name, value in key.items())


def list_values(sample: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Return each differing column, with the source's value and the target's."""
    if not sample["key"] or sample["problem"] in ("missing", "extra", "kept"):
        return []
    return [
        (name, format_value(ours), format_value(theirs)) for name, (ours, theirs) in sample["columns"].items()
    ]


def format_sample(sample: dict[str, Any]) -> str:
    values = (
        f"{name} is {source} in the source, {target} in the target"
        for name, source, target in list_values(sample)
    )
    return "; ".join([f"{sample['problem'].capitalize()}: {format_key(sample)}", *values])
