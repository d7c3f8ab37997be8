"""Asks whether to keep or reset watermarks when a step or its connection changes."""

from dataclasses import dataclass, field

from apps.core.errors import Refused
from apps.engine.definition.copy import CopySpec
from apps.workflows.confirmations import fingerprint

KEEP, RESET = ANSWERS = ("keep", "reset")


class Unanswered(Refused):
    def __init__(self, changes: list[str], *, can_keep: bool) -> None:
        self.changes, self.can_keep = changes, can_keep
        self.choices = f"{KEEP} or {RESET}" if can_keep else RESET
        super().__init__(" ".join([*changes, f"Set `watermarks` to {self.choices}."]))

    @property
    def confirmation(self) -> str:
        return ",".join(map(fingerprint, self.changes))


@dataclass
class Question:
    """Collects the changes that one keep-or-reset answer applies to."""

    answer: str
    confirmation: str = ""  # of the `Unanswered` that was shown, if one was
    changes: list[str] = field(default_factory=list)
    can_keep: bool = True

    def add(self, *sentences: str, can_keep: bool = True) -> None:
        self.changes.append(" ".join(filter(None, sentences)))
        self.can_keep &= can_keep

    def require_answer(self) -> None:
        is_shown = not self.confirmation or {*map(fingerprint, self.changes)} <= {
            *self.confirmation.split(",")
        }
        is_possible = self.answer == RESET or (self.answer == KEEP and self.can_keep)
        if self.changes and not (is_shown and is_possible):
            raise Unanswered(self.changes, can_keep=self.can_keep)


def explain_reset(copy: CopySpec, *, can_keep: bool = True) -> str:
    """Explain what a reset does to the rows that the copy has loaded into its target."""
    target = copy.target
    if target.mode == "merge":
        return (
            "Reset rewrites the earlier rows that the step reads again under the same key. Other rows, and "
            "columns that it has stopped filling, stay as they are until you use Truncate and Reset."
        )
    if target.path:
        instead = "remove the file and choose reset"
    elif can_keep:
        instead = "choose keep, and then use Truncate and Reset"
    else:
        instead = "use Truncate and Reset before you save"
    return (
        f"Reset appends every row to {target.connection}: {target.table or target.path}, so those that were "
        f"loaded before would be repeated. To rewrite them instead, {instead}."
    )
