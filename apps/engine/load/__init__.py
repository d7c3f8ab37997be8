"""Loads rows into a table, in the same way for every source and target."""
