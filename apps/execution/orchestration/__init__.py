"""Decide which steps run next, and record how nodes and runs end."""
