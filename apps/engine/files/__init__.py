"""Reads files as people save them."""

from apps.engine.files.reader import open_files
from apps.engine.files.source import SourceFile

__all__ = ["SourceFile", "open_files"]
