"""Steps that only Towpath writes, such as a reset. They run like any other: under a claim and with locks."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from apps.engine.definition.base import Spec
from apps.engine.definition.placeholders import dump
from apps.engine.definition.step import Step, add_kinds
from apps.engine.definition.workflow import Definition

SystemStep = add_kinds("SystemStep", Step, system=True)


class SystemDefinition(Definition):
    steps: list[SystemStep]  # type: ignore[valid-type]

    def check_references(self) -> None:
        """Skip the check: a system step's placeholders belong to the step that it was made from."""


def dump_system_step(step: str, kind: str, action: Spec) -> dict[str, Any]:
    return {"id": step, kind: dump(action)}


def load_system_steps(system_steps: Sequence[dict[str, Any]]) -> Definition:
    return _load(json.dumps({"name": "system_steps", "steps": system_steps}))


@lru_cache(maxsize=32)
def _load(text: str) -> Definition:
    return SystemDefinition.model_validate(json.loads(text))
