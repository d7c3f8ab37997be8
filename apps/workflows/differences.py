"""How two texts of a definition differ."""

from difflib import unified_diff

from apps.workflows.models import Version


def compare(old: str, new: str, old_label: str, new_label: str) -> str:
    return "\n".join(unified_diff(old.splitlines(), new.splitlines(), old_label, new_label, lineterm=""))


def compare_versions(old: Version | None, new: Version) -> str:
    return compare(old.source if old else "", new.source, str(old or "nothing"), str(new))
