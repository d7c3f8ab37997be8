"""Chooses the rows that a copy has not loaded yet, and works out the state that it leaves."""
