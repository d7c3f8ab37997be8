"""Restarting a run that has ended."""
