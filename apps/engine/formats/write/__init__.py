"""Writes a copy's rows to a file."""

from apps.engine.formats.write.target import load_file

__all__ = ["load_file"]
