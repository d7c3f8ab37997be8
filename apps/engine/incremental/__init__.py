"""Selects the rows that a copy has not loaded yet, and computes the state for its next run."""
