"""Writes a copy's rows to a file."""
