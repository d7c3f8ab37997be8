"""Finds the rows in which a target table differs from its source."""
