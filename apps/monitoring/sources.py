"""The kinds of source, and the categories that they fall into."""

from dataclasses import dataclass

from apps.engine.catalogue import list_kinds

CATEGORIES = {"database": "Databases", "files": "Files", "other": "Other"}


@dataclass(frozen=True)
class SourceKind:
    title: str
    category: str


# By a connection's scheme. These are the ones that a copy can read.
KINDS = {kind.scheme: SourceKind(kind.title, kind.category) for kind in list_kinds() if kind.sources}
OTHER = SourceKind("", "other")
