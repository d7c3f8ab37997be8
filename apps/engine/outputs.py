"""The values that a step hands to later steps. They fit in JSON, and no number is rounded."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from apps.engine.columns import Kind
from apps.engine.monitor import Monitor

MAX_OUTPUT_BYTES = 64 * 1024
MAX_DEPTH = 50
# PostgreSQL stores neither of these in JSON.
UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def to_value(text: str | None, kind: Kind) -> Any:
    """Convert an integer or a boolean to its JSON type. Any other value stays canonical text."""
    if text is None:
        return None
    return int(text) if kind is Kind.INTEGER else text == "t" if kind is Kind.BOOLEAN else text


def parse_json(text: str | bytes, mask: Callable[[str], str]) -> Any:
    """Parse JSON and mask every string, or raise ValueError. A number that a float would round stays text."""

    def read_number(number: str) -> float | str:
        return float(number) if Decimal(repr(float(number))) == Decimal(number) else number

    def clean(value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(value, dict):
            return {clean(key, depth): clean(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [clean(item, depth + 1) for item in value]
        if isinstance(value, int | float) and mask(str(value)) != str(value):
            return mask(str(value))
        return mask(value) if isinstance(value, str) else value

    try:
        return clean(json.loads(text, parse_float=read_number, parse_constant=str), 0)
    except (RecursionError, ArithmeticError):
        raise ValueError("The JSON is nested too deeply, or holds a number out of range.") from None


def limit_outputs(outputs: dict[str, Any], monitor: Monitor) -> dict[str, Any]:
    """Drop the outputs that cannot be stored whole, so that a later step fails rather than read a part."""
    kept, room = {}, MAX_OUTPUT_BYTES
    left_out = []
    for name, value in outputs.items():
        text = json.dumps({name: value}, ensure_ascii=False)
        size = len(text.encode(errors="replace"))
        if size > room or UNSTORABLE.search(text) or "\\u0000" in text.replace("\\\\", ""):
            left_out.append(name[:100])
        else:
            kept[name], room = value, room - size
    if left_out:
        monitor.log(
            f"Not kept as outputs, which hold {MAX_OUTPUT_BYTES // 1024} KB and no NUL character: "
            f"{', '.join(left_out[:20])}."
        )
    return kept
