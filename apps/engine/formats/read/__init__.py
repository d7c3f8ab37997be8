"""Reads files as people save them."""

from apps.engine.formats.read.reader import open_files
from apps.engine.formats.read.source import SourceFile

__all__ = ["SourceFile", "open_files"]
