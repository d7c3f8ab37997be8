"""Produces diffs between texts of a definition."""

from collections.abc import Sequence
from difflib import unified_diff

from apps.workflows.models import Version


def compare(old: str, new: str, old_label: str, new_label: str) -> str:
    return "\n".join(unified_diff(old.splitlines(), new.splitlines(), old_label, new_label, lineterm=""))


def list_changes(versions: Sequence[Version]) -> list[tuple[Version, str]]:
    """Pair each version with its diff from the one before. `versions` are consecutive, newest first."""
    if not versions:
        return []
    before = versions[-1].workflow.saved_versions.filter(number__lt=versions[-1].number).first()
    return [
        (new, compare(old.source if old else "", new.source, str(old or "nothing"), str(new)))
        for new, old in zip(versions, [*versions[1:], before], strict=True)
    ]
