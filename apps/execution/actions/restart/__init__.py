"""Restart: resume a run that has ended."""
