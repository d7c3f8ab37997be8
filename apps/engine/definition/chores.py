"""Steps that only Towpath writes, such as a reset. They run like any other: under a claim and with locks."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, ClassVar

from apps.engine.definition.base import Spec
from apps.engine.definition.reset import ResetSpec, WatermarkSpec
from apps.engine.definition.workflow import Definition, Step


class Chore(Step):
    KINDS: ClassVar[dict[str, str]] = Step.KINDS | {"reset": "reset", "watermark": "watermark"}

    reset: ResetSpec | None = None
    watermark: WatermarkSpec | None = None


class Chores(Definition):
    steps: list[Chore]  # type: ignore[assignment]


def dump_chore(step: str, kind: str, action: Spec) -> dict[str, Any]:
    return {"id": step, kind: action.model_dump(mode="json", by_alias=True, exclude_unset=True)}


def load_chores(chores: Sequence[dict[str, Any]]) -> Definition:
    return _load(json.dumps({"name": "chores", "steps": chores}))


@lru_cache(maxsize=32)
def _load(text: str) -> Definition:
    return Chores.model_validate(json.loads(text))
