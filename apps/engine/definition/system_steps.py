"""Steps that only Towpath writes, such as a reset. They run like any other: under a claim and with locks."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, ClassVar

from apps.engine.definition.alter import AlterSpec
from apps.engine.definition.base import Spec
from apps.engine.definition.placeholders import dump
from apps.engine.definition.reset import ResetSpec, WatermarkSpec
from apps.engine.definition.step import Step
from apps.engine.definition.undo import UndoSpec
from apps.engine.definition.workflow import Definition


class Chore(Step):
    KINDS: ClassVar[dict[str, str]] = Step.KINDS | {
        "reset": "reset",
        "watermark": "watermark",
        "alter": "alter",
        "undo": "undo",
    }

    reset: ResetSpec | None = None
    watermark: WatermarkSpec | None = None
    alter: AlterSpec | None = None
    undo: UndoSpec | None = None


class Chores(Definition):
    steps: list[Chore]  # type: ignore[assignment]

    def check_references(self) -> None:
        """A chore's placeholders belong to the step that it was made from."""


def dump_chore(step: str, kind: str, action: Spec) -> dict[str, Any]:
    return {"id": step, kind: dump(action)}


def load_chores(chores: Sequence[dict[str, Any]]) -> Definition:
    return _load(json.dumps({"name": "chores", "steps": chores}))


@lru_cache(maxsize=32)
def _load(text: str) -> Definition:
    return Chores.model_validate(json.loads(text))
