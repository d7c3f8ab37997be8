"""Parses numbers, dates and booleans as people write them into text that a cast accepts."""
