"""Deciding which steps run next, and recording how nodes and runs end."""
