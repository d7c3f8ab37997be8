"""The kinds of source, and the categories that they fall into."""

from dataclasses import dataclass

CATEGORIES = {"database": "Databases", "files": "Files", "other": "Other"}


@dataclass(frozen=True)
class SourceKind:
    title: str
    category: str


# By a connection's scheme. These are the ones that a copy can read.
KINDS = {
    "postgresql": SourceKind("PostgreSQL", "database"),
    "sqlite": SourceKind("SQLite", "database"),
    "file": SourceKind("Folder", "files"),
}
OTHER = SourceKind("", "other")
