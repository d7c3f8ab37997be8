"""Writes a copy's rows to a file."""

from apps.engine.formats.write.target import empty_file, load_file

__all__ = ["empty_file", "load_file"]
